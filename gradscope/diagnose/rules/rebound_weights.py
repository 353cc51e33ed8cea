"""A projection or a similar change puts a constant in a trained tensor's place, and its optimizer goes on stepping."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import HOOKED
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.rules.not_optimized import TOPIC
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.ops import Trait, of_call
from gradscope.record.facts import Cut
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.source.files import called_name, targets_of
from gradscope.source.flow import drops_value, follow, last_word
from gradscope.source.syntax import text

_ONLY_DETACHES = Excuse("dismissed", "the line only detaches the tensor, which is a way to keep it fixed")
_HARDENS = Excuse("note", "the line rounds the tensor, which may be meant to end its training")


def _detect(evidence: Evidence) -> Iterator[Suspicion[Cut]]:
    """A line that runs again on its own result expects the tensor to go on changing."""
    record = evidence.record
    in_losses = {index for call in record.calls for index in call.cuts}
    reported: set[ParameterId] = set()
    for index, cut in enumerate(record.cuts):
        is_of_leaves = cut.kind in ("grad-mode", "detach", "data") and not cut.from_history
        if not (is_of_leaves and cut.fed_back and index in in_losses):
            continue
        abandoned = {source for source in cut.sources - reported if _is_abandoned_at(evidence, source, cut)}
        if abandoned:
            reported |= abandoned
            excuses = excuses_that_hold(
                (_ONLY_DETACHES, _only_detaches(evidence, cut)), (_HARDENS, of_call(cut.op).has(Trait.FLAT))
            )
            yield Suspicion(cut, evidence.span(cut.stack), abandoned, iteration=cut.iteration, excuses=excuses)


def _is_abandoned_at(evidence: Evidence, index: ParameterId, cut: Cut) -> bool:
    parameter = evidence.record.parameters[index]
    return parameter.trainable and 0 < parameter.last_filled < cut.order < parameter.last_stepped


def _only_detaches(evidence: Evidence, cut: Cut) -> bool:
    """Whether the statement that makes a cut computes nothing from it."""
    source = evidence.source
    node = source.node_at(evidence.span(cut.stack))
    if node is None or cut.kind == "grad-mode":
        return node is None or of_call(cut.op).has(Trait.DETACHES) or cut.op == "clone"
    parent = source.parent(node)
    call = source.parent(parent) if isinstance(parent, ast.Attribute) else None
    if isinstance(call, ast.Call) and called_name(call) == "clone":
        parent = source.parent(call)
    return isinstance(parent, (ast.stmt, ast.IfExp, ast.Tuple, ast.ListComp, ast.DictComp))


def _rebinding(evidence: Evidence, cut: Cut, name: str) -> tuple[Span | None, str]:
    """The statement that gives the constant the trained tensor's name, and how it spells that name."""
    for step in follow(evidence.source, evidence.stack(cut.stack).frames, drops_value).steps:
        for target in targets_of(evidence.source.statement_at(step.span)):
            if last_word(text(target)) == last_word(name):
                return step.span, text(target)
    return evidence.span(cut.stack), name


def _describe(evidence: Evidence, verdict: Verdict[Cut]) -> Finding:
    cut, owners, first = verdict.details, evidence.owners(verdict.parameters), min(verdict.parameters)
    optimizer = evidence.record.parameters[first].optimizers[-1]
    name, optimizer_name = evidence.parameter_name(first), evidence.optimizer_name(optimizer)
    span, target = _rebinding(evidence, cut, name)
    label = f"this makes a new tensor that does not require grad, and `{optimizer_name}` keeps the old one"
    step = evidence.record.optimizers[optimizer].stepped
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} no longer trained:"
        f" a constant has taken {verb(owners, 'its', 'their')} place in the loss",
        evidence.site(cut.stack, label, "cut", None, span),
        some(evidence.site(step, "this step does not change the new one", "stepped")),
        gather(owners[:3], target, optimizer_name),
        f"change it in place under torch.no_grad(), as in `{target}.copy_(...)`, instead of assigning to `{target}`",
    )


RULES = (
    Rule(
        "not-optimized",
        "rebound-to-constant",
        "a trained tensor that is replaced by a constant",
        TOPIC,
        _detect,
        _describe,
        excuses=(HOOKED,),
        rests_on_absence=True,
        blinded_by=("backward-calls",),
        follows_from=("misplaced",),
        applies=lambda evidence: bool(evidence.stepping_optimizers),
    ),
)
