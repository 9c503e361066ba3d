"""`rewind`, which takes a training back to the last state before a NaN."""

from __future__ import annotations


def rewind(*, variables: bool = False, force: bool = False, drop: bool = False) -> str:
    """Put the state that was kept at the last NaN back into the live objects, and say what was done.

    With `variables`, the variables, counters and lists of the training loop go back as well. Weights
    that are finite again are overwritten only with `force`. With `drop`, the copy is only freed.
    It raises a `LookupError` if there is nothing to go back to.
    """
    from .record.recorder import current_recorder
    from .recovery import last_good

    if (recorder := current_recorder()) and recorder.ledger.is_replay:
        raise LookupError("a replay cannot rewind the training")
    if (kept := last_good.kept()) is None:
        raise LookupError(
            "no state is kept. One is kept when the watch or the check meets a NaN that then "
            "spoils the weights"
        )
    if drop:
        last_good.drop()
        return "The last good state has been dropped."
    if kept.state is not None and not (force or kept.is_spoilt):
        raise LookupError(
            "the weights are finite again, and a rewind would overwrite them. To do so all the "
            "same, use `%autograd_rewind --force` or `rewind(force=True)`"
        )
    if kept.state is None and not variables and kept.was_rewound:
        raise LookupError("the training has been rewound already")
    return kept.rewind(variables)
