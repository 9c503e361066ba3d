import builtins
import json
from pathlib import Path

import pytest

from ipy_autograd.messages import classify

MESSAGES = json.loads((Path(__file__).parent / "messages.json").read_text())


@pytest.mark.parametrize(
    "entry", MESSAGES, ids=[f"{i}-{e['kind']}" for i, e in enumerate(MESSAGES)]
)
def test_each_message_has_its_kind(entry):
    found = classify(getattr(builtins, entry["exception"], RuntimeError)(entry["message"]))
    assert (found.kind if found else "not-autograd") == entry["kind"]


def test_facts():
    found = classify(RuntimeError(MESSAGES[11]["message"]))
    assert (found.versions, found.shape, found.function) == ((1, 2), (3, 2), "AsStrided")


@pytest.mark.parametrize(
    "error", [None, RuntimeError(), RuntimeError(3), KeyError(MESSAGES[0]["message"])]
)
def test_odd_errors_are_not_ours(error):
    assert classify(error) is None


def test_every_situation_has_its_words():
    from ipy_autograd.diagnose import api_misuse, bad_custom_backward
    from ipy_autograd.messages import _PATTERNS
    from ipy_autograd.render.words import LESSONS

    for kind, situation, _ in _PATTERNS:
        assert kind in LESSONS
        for module in (api_misuse, bad_custom_backward):
            assert kind != module.KIND or situation in module._EXPLANATIONS
