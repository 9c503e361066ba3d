"""An output depends on another sample, or on a later position. Only the probe looks for this."""

from ..rule import Rule

RULE = Rule(
    "information-leak",
    "A model that can see its targets, or the rest of its batch, gets a low training loss and fails "
    "in use. If an output changes when only another sample or a later position has changed, that "
    "proves the dependence.",
)
