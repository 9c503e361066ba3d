"""A checkpointed function did something else when backward ran it again."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterator

from ...code import syntax
from ...fixes.edits.editing import Candidate, Documents, cst, expression
from ...fixes.policy import FixPolicy
from ...record.context import RunContext
from ...record.observers.saved_hooks import Divergence, Region, SavedHooksObserver
from ...render.words import listed
from ...report import Facts, Finding, Site
from .. import needs_for
from ..builder import Explanation, FindingBuilder, Missing
from ..rule import Rule

_DRAW = re.compile(r"(?<!torch)(?:\brandom|\brng|\.rand\w*)\b[\w.]*\(")
_UNIFORM = re.compile(r"(?:\w+\.)?random\.(?:random|rand)\(\)")
_HEADLINE = "a checkpointed function behaved differently when backward ran it again"
_WHY = (
    "Checkpointing runs the function a second time during backward. It does not restore Python's "
    "or numpy's random state, your variables or caches for that run."
)
_ADVICE = {
    "draw": "Draw with torch, or draw outside and pass the result in.",
    "late-binding": "Bind the variable when the function is made, with a default argument: `{name}={name}`.",
    "": "What may change between the two runs must be read outside, and passed in.",
}


def explain(context: RunContext) -> list[Finding]:
    hooks = context.observed(SavedHooksObserver)
    region = hooks.failed if hooks else None
    origin = context.site(region.event if region else None)
    culprit, text = _divergence(context, region) if region else (None, "")
    if context.message and context.message.situation == "selective":
        culprit, text = context.failure, "this runs an op that the first run did not"
    order = context.running_order
    needs = needs_for.paths_to(context, *context.failed_nodes[:1], *order[:1], *order[-1:])
    backward = context.recorder and context.site(context.recorder.timeline.backward)
    needed = backward if culprit is context.failure else context.failure
    finding = _finding(context, origin, needed or None, culprit, text, "")
    return [dataclasses.replace(finding, needs=needs)]


def detect(context: RunContext) -> list[Finding]:
    found = {}
    for one in context.incidents(Divergence):
        text = "used other parameters the second time"
        if (
            one.first.numbers != one.second.numbers
            and one.first.parameters == one.second.parameters
        ):
            text = f"was given {', '.join(one.first.numbers)} at first, then {', '.join(one.second.numbers)}"
        origin, needed, culprit = map(context.site, (one.region, one.needed, one.first.event))
        note = "The shapes agree, so torch raised nothing, and the gradients may be wrong."
        found[culprit and culprit.frames[-1].place] = _finding(
            context, origin, needed, culprit, text, note
        )
    return list(found.values())


def _finding(
    context: RunContext,
    origin: Site | None,
    needed: Site | None,
    culprit: Site | None,
    text: str,
    note: str,
) -> Finding:
    builder = FindingBuilder(context)
    first = builder.event("made", "checkpoint", "first run here, saving nothing", origin)
    again = builder.event("needed", "run again", "backward runs it again", needed)
    differs = builder.event("differs", "differs", text, culprit, primary=True)
    builder.link(first, again)
    builder.link(again, differs, broken=True)
    late = _late_bound(context, culprit)
    situation = "draw" if culprit and _DRAW.search(culprit.user_frame.source) else ""
    situation = "late-binding" if late else situation
    why = f"It reads `{late[0]}` when it runs, and by then the loop has moved on." if late else _WHY
    return builder.finish(
        Explanation(_HEADLINE, why, _ADVICE[situation].format(name=late and late[0])),
        situation,
        Missing("The line that differs is not known.", "The checkpoint call is not known."),
        culprit=culprit,
        origin=origin,
        notes=[note],
        facts=Facts(names=late),
    )


def _late_bound(context: RunContext, site: Site | None) -> tuple[str, ...]:
    """The variables of a loop that a function made inside it reads, on the way to a site."""
    for frame in (frame for frame in (site.frames if site else ()) if not frame.library):
        tree = context.sources.unit_of(frame).tree
        for loop in (n for n in (ast.walk(tree) if tree else ()) if isinstance(n, syntax.Loop)):
            made = (n for n in syntax.walk_scope(loop) if isinstance(n, syntax.SCOPES))
            for function in (n for n in made if syntax.covers(n, frame.line)):
                if frame.function.endswith(getattr(function, "name", "<lambda>")):
                    own = {a.arg for a in ast.walk(function) if isinstance(a, ast.arg)}
                    own |= set(syntax.names_in(function, ast.Store))
                    names = set(syntax.names_in(function)) & syntax.bound_by(loop) - own
                    if names:
                        return tuple(sorted(names))
    return ()


def _divergence(context: RunContext, region: Region) -> tuple[Site | None, str]:
    """The first difference between the two runs."""
    depth = len(region.event.stack)
    for before, after in itertools.zip_longest(region.forward, region.recomputed):
        if before and after:
            inner = max(len(before.event.stack) - depth, 1)
            same = before.event.op == after.event.op and (
                len(before.event.stack) == depth
                or before.event.key[:inner] == after.event.key[:inner]
            )
            if same and before.shapes == after.shapes:
                continue
            if same:
                return context.site(
                    before.event
                ), f"gave {before.shapes} at first, then {after.shapes}"
        sites = [context.site(step.event) for step in (before, after) if step]
        return _branch(
            context, region, [site for site in sites if site]
        ), "the two runs part ways here"
    return None, ""


def _branch(context: RunContext, region: Region, sites: list[Site]) -> Site | None:
    """The innermost `if` or loop with one of the two ops in a part that the other is not in."""
    arms = [_arms(context, region, site) for site in sites]
    for site, mine, theirs in zip(
        sites, arms, [*arms[1:], *arms[:1]] if len(arms) > 1 else [{}], strict=False
    ):
        for arm, (depth, statement) in mine.items():
            if arm not in theirs:
                frame = site.frames[depth]
                if (test := _decider(statement)) is None:
                    return None
                at = context.sources.frame_at(context.sources.unit_of(frame), test, frame.function)
                return Site((*site.frames[:depth], at))
    return None


def _decider(statement: ast.If | syntax.Loop) -> ast.expr | None:
    """The expression that sent the two runs different ways through an `if` or a loop.

    A loop whose turns can be skipped looks like one that ended early. Only a random draw in one of
    the suspects tells them apart.
    """
    suspects = [statement.test if isinstance(statement, (ast.If, ast.While)) else statement.iter]
    if not isinstance(statement, ast.If):
        suspects += [n.test for n in syntax.walk_scope(statement) if isinstance(n, ast.If)]
    if len(suspects) > 1:
        suspects = [test for test in suspects if _DRAW.search(ast.unparse(test))]
    return suspects[0] if len(suspects) == 1 else None


def _arms(
    context: RunContext, region: Region, site: Site
) -> dict[object, tuple[int, ast.If | syntax.Loop]]:
    """The branches that a site is in, inside the checkpointed function, outermost first."""
    outer = context.site(region.event)
    shared = [
        s
        for s in (outer, context.failure)
        if s
        and site.frames[len(s.frames) - 1 :][:1]
        and site.frames[len(s.frames) - 1].place == s.frames[-1].place
    ]
    found: dict[object, tuple[int, ast.If | syntax.Loop]] = {}
    for depth in range(len(shared[0].frames) if shared else len(site.frames), len(site.frames)):
        frame = site.frames[depth]
        tree = context.sources.unit_of(frame).tree
        if tree:
            for statement in syntax.path_in_scope(tree, frame.line)[1]:
                if (
                    isinstance(statement, ast.If | syntax.Loop)
                    and frame.line >= statement.body[0].lineno
                ):
                    in_body = frame.line <= (statement.body[-1].end_lineno or 0)
                    found[frame.place[:2], statement.lineno, in_body] = depth, statement
    return found


def bind_early(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_user_line(finding.origin)
    if finding.situation != "late-binding" or not getattr(node, "args", None):
        return
    given, loop = node.args[0].value, document.enclosing(node, (cst.For, cst.While))
    definitions = document.nodes(cst.FunctionDef, loop) if loop else []
    for function in [given, *(d for d in definitions if d.name.deep_equals(given))]:
        if isinstance(function, (cst.Lambda, cst.FunctionDef)):
            names, old = finding.facts.names, function.params
            sample = expression(f"lambda {', '.join(f'{n}={n}' for n in names)}: 0")
            bound = cst.ensure_type(sample, cst.Lambda).params.params
            field = "kwonly_params" if isinstance(old.star_arg, cst.Param) else "params"
            changes = {old: old.with_changes(**{field: [*getattr(old, field), *bound]})}
            maths = "backward now runs the code that the forward pass ran"
            yield document.candidate(
                f"bind {listed(names)} when the function is made", changes, maths=maths
            )


def draw_with_torch(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    calls = document.nodes(cst.Call, node) if finding.situation == "draw" and document else []
    if draws := [call for call in calls if _UNIFORM.fullmatch(document.code(call))]:
        changes = {call: expression(f"{document.torch}.rand(()).item()") for call in draws}
        yield document.candidate(
            "draw with torch", changes, maths="the random numbers will be different"
        )


RULE = Rule(
    "checkpoint-mismatch",
    "Checkpointing saves memory by running a function again during backward. "
    "The second run must do exactly what the first one did.",
    (
        ("", r"torch\.utils\.checkpoint: (?:Recomputed|A different|trying to)"),
        ("", r"An error happened while unpacking tensors; dumping logs"),
        ("selective", r"encountered during backward,? but not found in storage"),
    ),
    explain,
    detect,
    observers=(SavedHooksObserver,),
    once=True,
    fixing=FixPolicy((bind_early, draw_with_torch)),
)
