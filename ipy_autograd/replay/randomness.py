"""The global random generators. Imports none of them: this runs at the start of every cell."""

from __future__ import annotations

import array
import contextlib
import random
import sys
from dataclasses import dataclass
from typing import Any

from ..patches import loaded


@dataclass(frozen=True)
class RandomState:
    """The state of the global generators."""

    python: tuple[Any, ...] | None
    numpy: object
    cpu: bytes | None
    devices: tuple[tuple[str, int, bytes], ...]

    @classmethod
    def capture(cls) -> RandomState:
        version, words, gauss = random.getstate()
        numpy = loaded("numpy.random")
        state = numpy.get_state(legacy=False) if numpy else None
        of_torch = cls.of_torch() if loaded("torch") else cls(None, None, None, ())
        return cls((version, array.array("I", words), gauss), state, of_torch.cpu, of_torch.devices)

    @classmethod
    def of_torch(cls) -> RandomState:
        """Only torch's generators, which takes a few microseconds."""
        torch, devices = sys.modules["torch"], []
        for kind in ("cuda", "xpu"):
            backend = getattr(torch, kind, None)
            if backend is not None and backend.is_initialized():
                with contextlib.suppress(RuntimeError):  # after a device-side assert
                    states = enumerate(backend.get_rng_state_all())
                    devices += [(kind, index, _to_bytes(state)) for index, state in states]
        if torch.backends.mps.is_available():
            devices.append(("mps", 0, _to_bytes(torch.mps.get_rng_state())))
        return cls(None, None, _to_bytes(torch.get_rng_state()), tuple(devices))

    def restore(self) -> None:
        if self.python is not None:
            version, words, gauss = self.python
            random.setstate((version, tuple(words), gauss))
        if self.numpy is not None:
            loaded("numpy.random").set_state(self.numpy)
        if self.cpu is not None:
            torch = loaded("torch")
            torch.set_rng_state(_to_tensor(self.cpu))
            for kind, index, state in self.devices:
                where = () if kind == "mps" else (index,)
                backend = getattr(torch, kind)
                # Setting the state makes cuDNN seed its RNN dropout anew, so avoid it if possible.
                if _to_bytes(backend.get_rng_state(*where)) != state:
                    backend.set_rng_state(_to_tensor(state), *where)


def _to_bytes(state: Any) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> object:
    torch = loaded("torch")
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
