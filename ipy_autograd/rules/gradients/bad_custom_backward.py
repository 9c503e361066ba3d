"""A custom Function's `backward` returned something that does not fit its `forward`."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

from ...code import syntax
from ...code.source import entries, is_users
from ...fixes.edits.editing import Candidate, Documents, cst, method_name
from ...fixes.policy import FixPolicy
from ...patches import Function, Patches
from ...record.context import RunContext
from ...record.observer import Observer
from ...report import Facts, Finding, Site
from ...torchapi import internals, patch_points
from ...torchapi.internals import Node
from .. import needs_for, pictures
from ..analysis import assignments, gradchecks
from ..builder import Explanation, FindingBuilder, Missing, with_frame
from ..rule import Rule

_EXPLANATIONS = {
    "count": (
        "returns the wrong number of gradients",
        "Return one value for each argument of `forward`, in order: None for those that are not "
        "tensors.",
    ),
    "shape": (
        "returns a gradient that does not fit its input",
        "Give each gradient the shape, dtype and device of the matching argument of `forward`.",
    ),
    "extra": (
        "returns a gradient for an argument that is not a tensor",
        "Return None in that position.",
    ),
    "type": ("returns something that is not a tensor", "Convert it, as `torch.from_numpy` does."),
    "values": ("does not return the derivative of `forward`", ""),
    "missing": ("is not defined", "Define a static method `backward(ctx, *grads)`."),
}
_GENERATED = "GeneratedBackwardFor_"
_MOST_CELLS = 20


class ReturnObserver(Observer):
    """Notes where the latest custom `backward` returned."""

    last_return: tuple[types.CodeType, int] | None = None

    def install(self, patches: Patches, when: Callable[[], bool]) -> None:
        patches.wrap(*patch_points.CUSTOM_BACKWARD, self._run, when)

    def _run(self, apply: Function, *args: object) -> object:
        """A finished frame still says where it returned, so get hold of the user's."""
        frames: list[types.FrameType] = []
        tracer = sys.gettrace()
        has_any_name = bool(operator_of(internals.custom_function(cast(Node, args[0]))))

        def on_call(frame: types.FrameType, event: Any, arg: object) -> Any:
            code = frame.f_code
            is_backward = has_any_name or code.co_name == "backward"
            if is_backward and self.ledger.containment.run(is_users, code):
                frames.append(frame)
                sys.settrace(tracer)
            return tracer and tracer(frame, event, arg)

        sys.settrace(on_call)
        try:
            return apply(*args)
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(tracer)
            if frames:
                self.last_return = frames[0].f_code, frames.pop().f_lasti


def operator_of(function: type | None) -> str:
    """For a Function that `torch.library` has made, the name of its operator; else empty."""
    if function is None or not function.__name__.startswith(_GENERATED):
        return ""
    held = [getattr(function, "forward", None)]
    for value in held:  # the forward of an operator on lists wraps the plain one
        if internals.is_operator_type(type(value)):
            return str(value).removesuffix(".default")
        if inspect.isfunction(value) and len(held) < _MOST_CELLS:
            held += inspect.getclosurevars(value).nonlocals.values()
    return function.__name__.removeprefix(_GENERATED)


def confirm(error: BaseException, situation: str) -> bool:
    frames = (entry.tb_frame for entry in entries(error.__traceback__))
    with internals.unobserved():
        return situation != "values" or bool(gradchecks.of(frames).functions)


def explain(context: RunContext) -> list[Finding]:
    assert context.message is not None
    message = context.message
    custom = [
        n for n in context.failed_nodes or context.running_order if internals.custom_function(n)
    ]
    if is_check := message.situation == "values":
        check = gradchecks.of(context.frames)
        custom = check.functions
    named = [node for node in custom if node.name() == message.function or not message.function]
    node = named[0] if len({type(node) for node in named}) == 1 else None
    function = internals.custom_function(node)
    origin = context.site(context.event_of(node)) if context.failed_nodes or is_check else None
    last = observer.last_return if (observer := context.observed(ReturnObserver)) else None
    culprit, suspects = return_site(context, function, context.failure, last), list[Site]()
    if is_check and check.other_ops:  # a `detach` beside it, or a kink, would show in the same way
        culprit, suspects = None, [culprit] if culprit else []
    name = f"`{function.__name__}.backward`" if function else "a custom `backward`"
    if operator := operator_of(function):
        name = f"the backward of `{operator}`"
    fault, advice = _EXPLANATIONS[message.situation]
    if is_check and culprit is None:
        name, fault = "the gradient", "differs from the finite differences"
    detail = re.search(r"\(expected .*\)|index .*|position \d+|\(got .*\)", message.text)

    builder = FindingBuilder(context)
    applied = builder.event("made", "applied", "the Function is applied here", origin)
    backward = builder.event("needed", "backward", "its backward is run from here", context.failure)
    returned = builder.event("returned", "returns", "this does not fit `forward`", culprit, True)
    builder.link(applied, backward)
    builder.link(backward, returned, broken=True)
    no_return = None if message.situation == "missing" else "Which `return` ran is not known."
    no_return = "Other ops may be the cause." if suspects else no_return
    missing = Missing(no_return, "The line that applied the Function is not known.")
    why = "Autograd matches what `backward` returns to the arguments of `forward`, one by one"
    why += f": {detail[0].strip('()')}." if detail else "."
    counts = re.search(r"expected (\d+), got (\d+)", message.text)
    return [
        builder.finish(
            Explanation(
                f"{name} {fault}",
                "`gradcheck` has compared the two, in float64." if is_check else why,
                advice,
            ),
            message.situation,
            missing,
            culprit=culprit,
            origin=origin,
            suspects=tuple(suspects),
            facts=Facts(count=int(counts[1]) - int(counts[2]) if counts else 0),
            backward=pictures.backward_graph(context, node, "made", 0 if origin else None),
            needs=needs_for.paths_to(context, node or next(iter(custom), None)),
        )
    ]


def return_site(
    context: RunContext, function: Any, caller: Site | None, last: tuple[types.CodeType, int] | None
) -> Site | None:
    """The `return` of a Function's backward. `last` is where the latest custom backward returned."""
    if operator_of(function):  # its backward is a plain function that was registered
        frames = context.sources.frames(((*last, ()),), exact=False) if last else ()
        return with_frame(caller, frames[0]) if frames else None
    code = getattr(inspect.unwrap(function.backward), "__code__", None) if function else None
    if code is None or "backward" not in {
        name for kind in function.__mro__[:-4] for name in vars(kind)
    }:
        return None
    lines = assignments.in_methods(context, function, ["backward"])
    returns = [
        x for x in lines if isinstance(x.node, ast.Return) and x.function == lines[0].function
    ]
    if len(returns) > 1 and last and last[0] is code:
        returns = [x for x in returns if syntax.covers(x.node, context.sources.line_of(*last))]
    if len(returns) != 1:
        return None
    return with_frame(caller, returns[0].site(context).frames[0])


def pad_the_return(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if isinstance(node, cst.Return) and node.value and finding.facts.count > 0:
        missing = ", None" * finding.facts.count
        values = document.code(node.value)
        if isinstance(node.value, cst.Tuple):
            values = values[1:-1] if node.value.lpar else values
        elif method_name(node.value) == "tuple":
            values = "*" + values
        values = values.rstrip(", ")
        maths = "the arguments that are given None get no gradient"
        options = {"last": values + missing, "first": f"{missing[2:]}, {values}"}
        parts = [document.code(e.value) for e in getattr(node.value, "elements", ())]
        for gap in range(1, len(parts)):
            options[f"middle ({gap + 1})"] = ", ".join([*parts[:gap], missing[2:], *parts[gap:]])
        for place, code in options.items():
            changes = {node: document.parse(f"return {code}").body[0]}
            title = f"return None for the {place.partition(' ')[0]} arguments"
            yield document.candidate(title, changes, maths=maths, needs_trial=place != "last")


RULE = Rule(
    "bad-custom-backward",
    "backward returns one value for each argument of forward, in the same "
    "order: a tensor shaped like that argument, or None.",
    (
        ("count", r"function \S+ returned an incorrect number of gradients"),
        ("shape", r"Function \S+(?<!Backward\d) returned an invalid gradient at index"),
        ("extra", r"function \S+ returned a gradient different than None"),
        ("values", r"Jacobian mismatch for output|^backward not multiplied by grad_output"),
        ("type", r"^expected Variable or None \(got"),
        ("missing", r"must implement (?:either )?the backward .*custom autogr"),
    ),
    explain,
    observers=(ReturnObserver,),
    confirm=confirm,
    fixing=FixPolicy((pad_the_return,)),
)
