"""Lightning, under both of its import names."""

PACKAGES = ("lightning", "pytorch_lightning")
TRAINER_RESTARTS = (
    "Lightning starts the run again with a new optimizer, whose state is lost unless you give "
    "`fit` a `ckpt_path`."
)
