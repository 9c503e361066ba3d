"""What is known of the run that failed, for the steps of all its fixes."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence

from ...code import syntax
from ...code.source import Sources, Unit, unit_name
from ...errors import is_out_of_memory
from ...recovery.last_good import LastGood
from ...replay import failed_graph
from ...replay.frames import FrameState, frames_of_error, roots_of_failed_pass
from ...replay.workspace import CellRun
from ...report import Finding, Site
from ..edits.editing import Candidate
from ..edits.versions import Versions, carried
from .failed_pass import FailedPass
from .position import Level, Position
from .recomputation import Finished


class FailedRun:
    """Holds the failed frames and graph, so it must not outlive the search for fixes."""

    def __init__(
        self,
        frames: Sequence[FrameState],
        failure: Site | None,
        backward: FailedPass,
        sources: Sources,
    ) -> None:
        self.failure, self.backward, self.sources = failure, backward, sources
        self.position = Position(frames, sources, failure.frames if failure else ())
        self.error_type: type = type(None)
        self.saved_bytes = 0
        """What the graph of a failed backward pass still holds."""
        self.last_good: LastGood | None = None
        """For a run that met a NaN, the state to which the steps go back first."""
        self.is_past_nan = False
        """It met a NaN, but has ended with finite weights, which the steps must not overwrite."""

    @classmethod
    def of_error(
        cls,
        error: BaseException | None,
        failure: Site | None,
        reached: Mapping[int, bool],
        sources: Sources,
    ) -> FailedRun:
        """Without the `error`, its frames are gone."""
        backward = FailedPass(roots_of_failed_pass(error) if error else [], reached)
        run = cls(frames_of_error(error) if error else [], failure, backward, sources)
        run.error_type = type(error)
        run.saved_bytes = (
            failed_graph.size_of(error) if backward.roots or is_out_of_memory(error) else 0
        )
        return run

    @classmethod
    def of_bad_step(cls, last_good: LastGood, sources: Sources) -> FailedRun:
        run = cls(last_good.frames, last_good.site(sources), FailedPass([], {}), sources)
        run.last_good, run.position.has_run_on = last_good, last_good.has_run_on
        run.error_type = type(None) if last_good.has_run_on else FloatingPointError
        return run

    @property
    def drops_results(self) -> bool:
        """Whether the steps start by dropping the graphs of all that the iteration had computed."""
        is_freed = self.saved_bytes >= failed_graph.WORTH_FREEING and not self.backward.roots
        return is_freed or self.last_good is not None

    @property
    def has_used_graph(self) -> bool:
        """Whether it stood at a backward pass, and not in the forward pass."""
        return bool(self.backward.roots) or self.last_good is not None

    def close(self) -> None:
        self.position.close()
        self.backward.close()

    @property
    def stood(self) -> str:
        """Where the run stood, in a sentence."""
        if self.failure is None:
            return ""
        frame, counts = self.failure.frames[0], self.failure.iteration
        where = f"line {frame.line} of {unit_name(frame)}"
        verb = "met the NaN" if self.last_good else "stopped"
        return f"The run {verb} at {where}{f' ({counts})' if counts else ''}."


class EditedRun:
    """The failed run, as it reads with the edits of one candidate."""

    def __init__(self, candidate: Candidate, finding: Finding, versions: Versions) -> None:
        self._candidate, self._versions = candidate, versions
        sites = filter(None, (finding.culprit, finding.origin))
        self._marked = {frame.place for site in sites for frame in site.frames[:-1]}

    def unit(self, unit: Unit) -> Unit:
        """A frame may run an earlier version of the cell that is edited."""
        for old, new in self._candidate.units:
            if unit == old or (unit.cell and self._versions.latest(unit) == old):
                return carried(old, new, unit) or unit
        return unit

    def finished(self, level: Level, sources: Sources) -> list[Finished]:
        """Oldest first. For the cell itself, with those of the cells before it."""
        found: list[Finished] = []
        for cell in () if level.frame.is_function else self._versions.current[:-1]:
            found += self._of_cell(cell, sources)
        current = set(level.new.iteration)
        old, new = level.old, level.new
        return [*found, *self._aligned(old.unit, old.finished, new.unit, new.finished, current)]

    def _of_cell(self, cell: CellRun, sources: Sources) -> Iterator[Finished]:
        old, new = cell.tree_that_ran(sources), self.unit(cell.unit)
        if old is None or new.tree is None or cell.unit.tree is None or cell.interrupted:
            return
        unrun = len(cell.unit.tree.body) - len(old.body) + cell.failed
        ran = old.body[: len(old.body) - cell.failed]
        statements = new.tree.body[: max(len(new.tree.body) - unrun, 0)]
        if new == cell.unit:
            yield from (Finished(new, s, is_involved=self._is_marked(new, s)) for s in statements)
        else:
            yield from self._aligned(cell.unit, ran, new, statements, set())

    def _aligned(
        self,
        old_unit: Unit,
        before: Sequence[ast.stmt],
        unit: Unit,
        statements: Sequence[ast.stmt],
        current: set[ast.stmt],
    ) -> Iterator[Finished]:
        twins = {ast.dump(statement): statement for statement in before}
        texts = set(map(ast.dump, statements))
        replaced = [statement for text, statement in twins.items() if text not in texts]
        for statement in statements:
            twin = twins.get(ast.dump(statement))
            is_covered = unit.line(statement.lineno).strip() in self._candidate.covered
            if twin is None and is_covered:
                continue  # the fix's own lines stand in for it
            yield Finished(
                unit,
                statement,
                is_current=statement in current,
                is_edited=twin is None,
                is_inserted=twin is None and not any(_is_version(statement, s) for s in replaced),
                is_involved=twin is not None and self._is_marked(old_unit, twin),
            )

    def _is_marked(self, unit: Unit, statement: ast.stmt) -> bool:
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        return any((unit.cell, unit.file, line) in self._marked for line in lines)


def _is_version(new: ast.stmt, old: ast.stmt) -> bool:
    """Whether an edit may have made one statement of the other."""
    return not set(syntax.names_in(new)).isdisjoint(syntax.names_in(old))
