"""Fixes for an op that makes a number that is not finite: a stable form of it, or a guard at its edge."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from ...code import syntax
from ...code.syntax import is_inplace_name
from ...fixes.edits.editing import (
    Candidate,
    Changes,
    Document,
    Documents,
    cst,
    keyword,
    method_name,
    with_keyword,
)
from ...report import Finding

_STABLE = (
    ("log(softmax(x, d))", "{x}.log_softmax({d})"),
    ("log(sigmoid(x))", "{F}.logsigmoid({x})"),
    ("log(1 - sigmoid(x))", "{F}.logsigmoid(-{x})"),
    ("log(1 + exp(x))", "{F}.softplus({x})"),
    ("log(exp(x) + 1)", "{F}.softplus({x})"),
    ("log1p(exp(x))", "{F}.softplus({x})"),
    ("1 / (1 + exp(-x))", "{x}.sigmoid()"),
    ("exp(x) / (1 + exp(x))", "{x}.sigmoid()"),
    ("log(exp(x) / sum(exp(x), d, k))", "{x}.log_softmax({d})"),
    ("exp(x) / sum(exp(x), d, k)", "{x}.softmax({d})"),
    ("exp(x) / sum(exp(x))", "{x}.flatten().softmax(0).view_as({x})"),
    ("log(sum(exp(x)))", "{x}.flatten().logsumexp(0)"),
    ("log(sum(exp(x), d))", "{x}.logsumexp({d})"),
    ("log(sum(exp(x), d, k))", "{x}.logsumexp({d}, {k})"),
    ("log(cumsum(exp(x), d))", "{x}.logcumsumexp({d})"),
    ("log(exp(x) + exp(y))", "{x}.logaddexp({y})"),
)
"""Formulas, and the ops of torch that compute them without overflow. Single letters are variables."""
_CLAMPS = {
    **dict.fromkeys(("sqrt", "pow", "rsqrt", "log", "log2", "log10"), "clamp_min(1e-12)"),
    **dict.fromkeys(("acos", "asin", "atanh", "arccos", "arcsin"), "clamp(-1 + 1e-6, 1 - 1e-6)"),
}
AT_EDGE = "edge"
"""The `op` of a finding's facts, if the inputs lie at the edge of the op's domain, or within rounding."""


def stable_form(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if document is None or not finding.situation:
        return
    statement = document.statement(node)
    block = [s for s in document.parent(statement).body if isinstance(s, cst.SimpleStatementLine)]
    if statement not in block:
        return
    for pattern, stable in _STABLE:
        for later in block[block.index(statement) :]:
            formula = _Formulas(document, block[: block.index(later)])
            for part in document.nodes((cst.Call, cst.BinaryOperation), later):
                found = formula.match(pattern, part)
                is_involved = statement in formula.used or part in (node, *document.ancestors(node))
                if found is not None and is_involved and finding.situation in _words(pattern):
                    code = stable.format(F=document.name_of("torch.nn.functional"), **found)
                    changes = document.replace(part, code) | formula.without_unused(part)
                    name = re.findall(r"(\w+)\(", stable.replace(".view_as", ""))[-1]
                    maths = "it is the same formula, computed without overflow"
                    yield document.candidate(f"use `{name}`", changes, maths=maths)
                    return


def _words(pattern: str) -> set[str]:
    return {*re.findall(r"\w+", pattern), *(("div", "truediv") if "/" in pattern else ())}


class _Formulas:
    """Matches expressions, through the variables that earlier statements of their block assign once."""

    def __init__(self, document: Document, earlier: list[Any]) -> None:
        self._document, self._values = document, dict[str, Any]()
        self.used: list[Any] = []
        """The statements that the latest match went through."""
        for statement in earlier:
            effects, first = document.effects(statement), statement.body[0]
            changed = effects.binds | effects.writes
            self._values = {
                name: line
                for name, line in self._values.items()
                if changed.isdisjoint({name, *document.effects(line).reads})
            }
            is_plain = isinstance(first, cst.Assign) and len(statement.body) == 1
            target = first.targets[0].target if is_plain else None
            if isinstance(target, cst.Name) and target.value not in effects.reads:
                self._values[target.value] = statement

    def match(self, pattern: str, node: cst.CSTNode) -> dict[str, str] | None:
        self.used, found = [], dict[str, str]()
        return found if self._matches(_parsed(pattern), self._of(node), found) else None

    def _of(self, node: cst.CSTNode) -> ast.expr:
        return _parsed(self._document.code(node))

    def _matches(self, pattern: ast.expr, node: ast.expr, found: dict[str, str]) -> bool:
        if isinstance(pattern, ast.Name):
            is_atom = not isinstance(node, (ast.BinOp, ast.IfExp, ast.Compare, ast.UnaryOp))
            code = ast.unparse(node) if is_atom or pattern.id in "dk" else f"({ast.unparse(node)})"
            return found.setdefault(pattern.id, code) == code
        if isinstance(node, ast.Name) and node.id in self._values:
            self.used.append(line := self._values[node.id])
            return self._matches(pattern, self._of(line.body[0].value), found)
        if isinstance(pattern, ast.Constant):
            return getattr(node, "value", None) == pattern.value
        kinds = [(type(n), syntax.callee(n), type(getattr(n, "op", None))) for n in (pattern, node)]
        wanted, given = self._operands(pattern), self._operands(node)
        is_alike = kinds[0] == kinds[1] and len(wanted) == len(given)
        return is_alike and all(
            self._matches(*pair, found) for pair in zip(wanted, given, strict=True)
        )

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        """`x.sum(dim=1)` and `torch.sum(x, 1)` have the same."""
        if not isinstance(node, ast.Call):
            return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        owner = getattr(node.func, "value", None)
        is_method = owner and not self._document.is_module(cst.parse_expression(ast.unparse(owner)))
        named = sorted(node.keywords, key=lambda one: one.arg == "keepdim")
        return [*([owner] if owner and is_method else []), *node.args, *(k.value for k in named)]

    def without_unused(self, replaced: cst.CSTNode) -> Changes:
        """Remove the assignments that only the replaced formula read."""
        document, changes = self._document, dict[Any, object]()
        scope = document.enclosing(replaced, cst.FunctionDef)
        inside = {
            name for part in (replaced, *self.used) for name in document.nodes(cst.Name, part)
        }
        others = {name.value for name in document.nodes(cst.Name, scope) if name not in inside}
        if scope is not None and not any(document.effects(s).binds & others for s in self.used):
            for statement in self.used:
                changes |= document.remove(statement)
        return changes


def _parsed(code: str) -> ast.expr:
    return ast.parse(f"({code})", mode="eval").body


def log_of_logits(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """A loss that takes log-probabilities is given the plain logarithm of negative scores."""
    document, node = documents.open_site(finding.culprit)
    if finding.situation != "log" or finding.facts.op == AT_EDGE or document is None:
        return
    argument = document.parent(node)
    is_for_loss = (
        isinstance(argument, cst.Arg) and method_name(document.parent(argument)) == "nll_loss"
    )
    if is_for_loss and (scores := document.subject(node)):
        changes = document.replace(node, f"{document.operand(scores)}.log_softmax(1)")
        maths = "the scores become log-probabilities"
        yield document.candidate("use `log_softmax`", changes, maths=maths)


def clamp_the_input(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    clamp, subject = _CLAMPS.get(finding.situation), document and document.subject(node)
    if clamp and subject and finding.facts.op == AT_EDGE:
        if is_inplace_name(method_name(node)):  # it must not write to a copy
            clamp = clamp.replace("(", "_(", 1)
        maths = "inputs at the edge move inside it, and get no gradient"
        title = f"clamp the input of `{finding.situation}`"
        yield document.candidate(title, document.call_on(subject, clamp), maths=maths)


def guard_the_divisor(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For zero over zero, where no divisor is negative."""
    document, node = documents.open_site(finding.culprit)
    is_quotient = isinstance(getattr(node, "operator", None), (cst.Divide, cst.DivideAssign))
    if is_quotient and finding.facts.op == AT_EDGE:
        divisor = node.value if isinstance(node, cst.AugAssign) else node.right
        changes = document.call_on(divisor, "clamp_min(1e-8)")
        maths = "zero over zero becomes zero"
        yield document.candidate("keep the divisor above zero", changes, maths=maths)


def move_off_the_origin(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if finding.situation in ("angle", "atan2") and isinstance(node, cst.Call):
        real = node.args[-1].value if finding.situation == "atan2" else document.subject(node)
        changes = document.replace(real, f"({document.operand(real)} + 1e-8)")
        maths = "the phase of a number near zero moves"
        yield document.candidate("add an epsilon to the real part", changes, maths=maths)


def spread_of_one(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    is_spread = finding.situation in ("std", "var") and method_name(node) == finding.situation
    if is_spread and not (keyword(node, "unbiased") or keyword(node, "correction")):
        changes = document.set_keyword(node, "correction", "0")
        maths = "it divides by n instead of n - 1, so one element has a spread of zero"
        yield document.candidate("pass `correction=0`", changes, maths=maths, needs_trial=True)


def finite_mask(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    """For a softmax over a row that is masked everywhere."""
    document, node = documents.open_site(finding.culprit)
    if finding.situation not in ("softmax", "log_softmax") or document is None:
        return
    changes: Changes = {}
    for call in document.nodes(cst.Call, document.enclosing(node, cst.FunctionDef)):
        is_fill = method_name(call).startswith("masked_fill") and len(call.args) == 2
        if is_fill and re.search(r"-.*\binf\b", document.code(call.args[1].value)):
            scores = document.subject(call)
            is_variable = isinstance(scores, cst.Name)
            dtype = f"{document.code(scores)}.dtype" if is_variable else f"{document.torch}.float16"
            changes |= document.replace(call.args[1].value, f"{document.torch}.finfo({dtype}).min")
    if changes:
        maths = "a row that is masked everywhere gets equal weights"
        yield document.candidate(
            "mask with a finite number", changes, maths=maths, needs_trial=True
        )


def mean_over_no_labels(finding: Finding, documents: Documents) -> Iterator[Candidate]:
    document, node = documents.open_site(finding.culprit)
    if not (finding.facts.names and method_name(node) in ("cross_entropy", "nll_loss")):
        return
    if len([a for a in node.args if not a.keyword]) == 2 and not keyword(node, "weight"):
        total = document.code(with_keyword(node, "reduction", '"sum"'))
        count = f"({document.operand(node.args[1].value)} != {finding.facts.names[0]}).sum()"
        changes = document.replace(node, f"({total} / {count}.clamp_min(1))")
        maths = "a batch without labels has a loss of zero"
        yield document.candidate("divide by at least one label", changes, maths=maths)


FIXERS = (
    stable_form,
    log_of_logits,
    clamp_the_input,
    guard_the_divisor,
    move_off_the_origin,
    spread_of_one,
    finite_mask,
    mean_over_no_labels,
)
