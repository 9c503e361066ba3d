import builtins
import json
import re
from pathlib import Path

import pytest
import torch  # noqa: F401  # without it, no error is taken for autograd's

import ipy_autograd
from ipy_autograd.rules import by_kind, classify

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


def test_nothing_outside_the_rules_names_a_kind():
    package = Path(ipy_autograd.__file__).parent
    for path in set(package.rglob("*.py")) - set(package.glob("rules/**/*.py")):
        assert not [kind for kind in by_kind() if kind in path.read_text(encoding="utf-8")], path


def test_no_two_rules_claim_one_message_without_telling_it_apart():
    for entry in MESSAGES:
        claims = [
            rule
            for rule in by_kind().values()
            if any(pattern and re.search(pattern, entry["message"]) for _, pattern in rule.messages)
        ]
        assert len(claims) <= 1 or all(rule.confirm for rule in claims), entry
