"""An output depends on another sample, or on a later position. Only the probe looks for this."""

from ..rule import Rule

RULE = Rule(
    "information-leak",
    "A model that can see its targets, or the rest of its batch, gets a low training loss and fails "
    "in use. The gradient of an output is zero at every input on which it does not depend, so a "
    "gradient that is not zero proves the dependence.",
)
