"""Triton, whose kernels can write only to the tensors that they are given."""

from __future__ import annotations

from typing import Any

from ..patches import loaded


def launchers() -> list[tuple[type, str]]:
    """The methods that `kernel[grid](...)` calls, for plain, autotuned and interpreted kernels."""
    base: Any = loaded("triton.runtime.jit:KernelInterface")
    kinds = [base] if base else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [(kind, "run") for kind in dict.fromkeys(kinds) if "run" in vars(kind)]
