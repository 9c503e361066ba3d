"""Lightning, under both of its import names."""

from __future__ import annotations

from ..report import Site

PACKAGES = ("lightning", "pytorch_lightning")
TRAINS = "fit"
TRAINER_RESTARTS = (
    "Lightning starts the run again with a new optimizer, whose state is lost unless you give "
    "`fit` a `ckpt_path`."
)
INFERENCE_MODE = (
    "Lightning's `validate`, `test` and `predict` run in inference mode unless the `Trainer` is "
    "given `inference_mode=False`."
)


def has_called(site: Site | None) -> bool:
    """Whether the code at a site was called by Lightning."""
    return site is not None and any(frame.package in PACKAGES for frame in site.frames)
