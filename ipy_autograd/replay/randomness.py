"""The global random generators. Imports none of them: this runs at the start of every cell."""

from __future__ import annotations

import array
import contextlib
import pickle
import random
import sys
from typing import Any, NamedTuple

from ..patches import loaded

_IS_MAC = sys.platform == "darwin"


class RandomState(NamedTuple):
    """The state of the global generators."""

    python: tuple[Any, ...] | None
    numpy: object
    cpu: Any
    """The state of torch's generator: bytes, or the tensor that torch gave."""
    devices: tuple[tuple[str, int, bytes], ...]

    @classmethod
    def capture(cls) -> RandomState:
        version, words, gauss = random.getstate()
        numpy = loaded("numpy.random")
        state = numpy.get_state(legacy=False) if numpy else None
        of_torch = cls.of_torch() if loaded("torch") else cls(None, None, None, ())
        cpu = (
            None if of_torch.cpu is None else _to_bytes(of_torch.cpu)
        )  # a cell keeps no tensor alive
        return cls((version, array.array("I", words), gauss), state, cpu, of_torch.devices)

    @classmethod
    def of_torch(cls) -> RandomState:
        """Only torch's generators, which takes a few microseconds. The watch does it at every step."""
        torch = sys.modules["torch"]
        has_devices = torch.cuda.is_initialized() or torch.xpu.is_initialized() or _IS_MAC
        devices = _of_devices(torch) if has_devices else ()
        return tuple.__new__(cls, (None, None, torch.default_generator.get_state(), devices))

    def equals(self, other: RandomState) -> bool:
        """For two states that `capture` gave."""
        return pickle.dumps(self.numpy) == pickle.dumps(other.numpy) and (
            self._replace(numpy=None) == other._replace(numpy=None)
        )

    def restore(self) -> None:
        if self.python is not None:
            version, words, gauss = self.python
            random.setstate((version, tuple(words), gauss))
        if self.numpy is not None:
            loaded("numpy.random").set_state(self.numpy)
        if self.cpu is not None:
            torch = loaded("torch")
            torch.set_rng_state(_to_tensor(self.cpu) if type(self.cpu) is bytes else self.cpu)
            for kind, index, state in self.devices:
                where = () if kind == "mps" else (index,)
                backend = getattr(torch, kind)
                # Setting the state makes cuDNN seed its RNN dropout anew, so avoid it if possible.
                if _to_bytes(backend.get_rng_state(*where)) != state:
                    backend.set_rng_state(_to_tensor(state), *where)


def _of_devices(torch: Any) -> tuple[tuple[str, int, bytes], ...]:
    devices = []
    for kind in ("cuda", "xpu"):
        if (backend := getattr(torch, kind)).is_initialized():
            with contextlib.suppress(RuntimeError):  # after a device-side assert
                states = enumerate(backend.get_rng_state_all())
                devices += [(kind, index, _to_bytes(state)) for index, state in states]
    if _IS_MAC and torch.backends.mps.is_available():
        devices.append(("mps", 0, _to_bytes(torch.mps.get_rng_state())))
    return tuple(devices)


def _to_bytes(state: Any) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> object:
    torch = loaded("torch")
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
