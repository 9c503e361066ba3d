"""Every case: the kind, the blamed lines, true pictures and an untouched session."""

import pytest

from ipy_autograd import last_report

from . import sweep, true_pictures
from .kernel import place_of
from .notebooks import all_cases

CASES = all_cases()
ONE_OF_EACH_KIND = {case.kind: case for case in CASES if not case.needs}


def parameters(cases):
    return [
        pytest.param(c, id=c.name, marks=[pytest.mark.frameworks] * bool(c.needs)) for c in cases
    ]


@pytest.mark.parametrize("case", parameters(CASES))
def test_in_process(case, is_sampled):
    def untrue_pictures(shell):
        history = shell.history_manager.input_hist_raw
        if case.kind not in sweep.QUIET:
            return true_pictures.problems(last_report(), shell.user_ns, case.cells, history)
        return []

    plain = sweep.play(case.cells)
    assert bool(plain.error) == case.raises
    ways = list(sweep.ways_to_run(case).items())
    for way, cells in ways if is_sampled(CASES.index(case), 4) else ways[:1]:
        run = sweep.play(cells, {"try_fixes": False}, look=untrue_pictures)
        assert sweep.judge(case, way, plain, run) == ("right", ""), run.printed
        assert run.seen == []
        if case.kind not in sweep.QUIET:
            (finding,) = run.report["findings"]
            assert finding["why"] and 2 <= len(finding["chain"]["nodes"]) <= 12


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", [c for c in CASES if not c.needs], ids=lambda case: case.name)
def test_no_wrong_line_when_each_cell_takes_a_minute(case):
    verdict, reason = sweep.check_case(case, fixes=False, device=None, slow=True)
    assert verdict in ("right", "unknown"), reason


@pytest.mark.parametrize("case", parameters(ONE_OF_EACH_KIND.values()))
def test_on_a_kernel(kernel, case):
    checked = not case.raises
    numbers = [kernel.ok(cell).number for cell in case.cells[:-1]]
    reply = kernel.run("%%autograd_check\n" * checked + case.cells[-1])
    assert reply.status == ("error" if case.raises else "ok")
    if case.kind in sweep.QUIET:
        assert len(reply.panels) == (case.kind == "clean")
        assert not reply.panels or not kernel.report()["findings"]
        return
    (finding,) = kernel.report()["findings"]
    assert finding["kind"] == case.kind and " ".join(finding["headline"].split()) in reply.text
    assert "<svg" in reply.panels[-1]["text/html"]
    numbers.append(reply.number)
    last = len(numbers) - 1
    wanted = {
        (numbers[cell], line + (checked and cell == last)) for cell, line in case.marks["culprit"]
    }
    assert place_of(finding["culprit"]) in wanted, reply.text
