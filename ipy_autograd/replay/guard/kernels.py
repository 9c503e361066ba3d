"""Code that writes where no function mode sees it, and what each kind is known to be able to write."""

from __future__ import annotations

import torch

from ...libraries import triton
from ...objects import tensors_near
from ...patches import Function, Patches
from ...torchapi import internals, patch_points
from ..snapshot.tensors import TensorState
from ..watchdog import Watchdog

_GRAPHS = "captured graphs"
"""The obstacle that the user may allow."""


class Kernels:
    """Saves tensors before such code runs."""

    def __init__(self, tensors: TensorState, watchdog: Watchdog) -> None:
        self._tensors, self._watchdog = tensors, watchdog

    def install(self, patches: Patches) -> None:
        for points, around in (
            (patch_points.SCRIPT_CALLS, self._run_script),
            (patch_points.collectives(), self._run_on_arguments),
            (triton.launchers(), self._launch_kernel),
            (patch_points.flex_attention(), self._attend),
            (patch_points.GRAPH_LAUNCHES, self._launch_graph),
            (patch_points.STORAGE_WRITES, self._tensors.write_to_storage),
        ):
            for owner, name in points:
                patches.wrap(owner, name, around, self._watchdog.applies)

    def _protect(self, arguments: object) -> None:
        with internals.unobserved():
            for argument in internals.leaves_of(arguments):
                for tensor in tensors_near(argument, 1):  # it may be a descriptor of a tensor
                    self._tensors.protect(tensor)

    def _run_on_arguments(self, run: Function, *args: object, **kwargs: object) -> object:
        self._protect((args, kwargs))
        return run(*args, **kwargs)

    def _run_script(self, run: Function, owner: object, *args: object, **kwargs: object) -> object:
        """A scripted method may also write to the attributes of its module."""
        if not isinstance(owner, torch.jit.ScriptFunction):
            self._tensors.protect_all()
        self._protect((args, kwargs))
        return run(owner, *args, **kwargs)

    def _launch_kernel(self, run: Function, *args: object, **kwargs: object) -> object:
        """Its first launch compiles it, which takes files and commands. Like an import, that stays."""
        self._protect((args[1:], kwargs))
        with self._watchdog.released():
            return run(*args, **kwargs)

    def _attend(self, attend: Function, *args: object) -> object:
        """It writes nothing, and only dynamo can hand it the tensors that its functions capture."""
        with self._watchdog.released():
            return internals.traced_by_dynamo(attend, args)

    def _launch_graph(self, launch: Function, *args: object, **kwargs: object) -> object:
        """Its kernels may write to tensors that the code does not name."""
        if _GRAPHS not in self._watchdog.allowed:
            self._watchdog.refuse(
                "capture or run a device graph", "whose writes cannot be seen", _GRAPHS
            )
        self._tensors.protect_all()
        return launch(*args, **kwargs)
