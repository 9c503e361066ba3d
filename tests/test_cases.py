"""Every case, through a real kernel: the kind, the blamed lines, and an untouched session."""

import pytest

from . import golden
from .kernel import place_of
from .notebooks import all_cases

QUIET = ("clean", "not-autograd")
CASES = [
    pytest.param(
        case, way, id=f"{case.name}-{way}", marks=[pytest.mark.frameworks] * bool(case.needs)
    )
    for case in all_cases()
    for way in (("hook", "magic") if case.raises else ("magic",))
]


@pytest.mark.parametrize(("case", "way"), CASES)
def test_case(kernel, case, way):
    magic = way == "magic"
    kernel.ok("%config AutogradCheck.try_fixes = False\n%config AutogradCheck.time_budget = 100")
    numbers = [kernel.ok(cell).number for cell in case.cells[:-1]]
    reply = kernel.run("%%autograd_check\n" * magic + case.cells[-1])
    numbers.append(reply.number)
    assert reply.status == ("error" if case.raises else "ok")
    report = kernel.report() if reply.panels else None
    golden.compare_report(f"{case.name}.{way}", report)
    if case.kind in QUIET:
        assert len(reply.panels) == (case.kind == "clean")
        assert all("no faults found" in panel["text/plain"] for panel in reply.panels)
        return
    finding, *others = report["findings"]
    assert not others, reply.text
    assert finding["kind"] == case.kind
    assert " ".join(finding["headline"].split()) in reply.text
    assert finding["why"] and 2 <= len(finding["chain"]["nodes"]) <= 12
    assert "<svg" in reply.panels[-1]["text/html"]
    for role, marks in case.marks.items():
        if marks:
            last = len(numbers) - 1
            wanted = {(numbers[cell], line + (magic and cell == last)) for cell, line in marks}
            assert finding[role] and place_of(finding[role]) in wanted, reply.text
    assert kernel.untrue_pictures(case.cells) == []
