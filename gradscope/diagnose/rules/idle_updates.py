"""Updates of the user's own that compute new weights, and never write them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.excuses import MOVED
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.rules.lost_updates import HALF_TYPES
from gradscope.diagnose.rules.not_optimized import TOPIC
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict
from gradscope.findings import Finding, Inference
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.source.files import called_name, variables_in

STEPS_TO_MOVE = 5
_NEW_TENSOR = "this creates a new tensor, and leaves the parameter as it was"


@dataclass(frozen=True)
class IdleUpdate:
    stack: StackId
    name: str  # of the optimizer, or of the variable that the update rebinds


def _detect_in_optimizers(evidence: Evidence) -> Iterator[Suspicion[IdleUpdate]]:
    """Optimizers of the user's own that compute with the weights, and never write to any of them."""
    record = evidence.record
    for index, optimizer in enumerate(record.optimizers):
        held = {at for at in evidence.held_by(index) if record.parameters[at].had_nonzero_grad}
        if any(not record.parameters[at].unmoved or record.parameters[at].instances > 1 for at in held):
            continue
        if any(record.parameters[at].dtype in HALF_TYPES for at in held):
            continue  # it may write, and have its steps rounded away
        for cut in record.cuts:
            stack = evidence.stack(cut.stack)
            if "optimizer" in stack.within and cut.sources & held and not stack.library:
                update = IdleUpdate(cut.stack, evidence.optimizer_name(index))
                yield Suspicion(update, stack.span, held, optimizer.steps, optimizer.steps)
                break


def _describe_in_optimizer(evidence: Evidence, verdict: Verdict[IdleUpdate]) -> Finding:
    update, owners = verdict.details, evidence.owners(verdict.parameters)
    optimizer = evidence.record.optimizers[evidence.record.parameters[min(verdict.parameters)].optimizers[0]]
    return Finding(
        verdict.code,
        verdict.severity,
        f"{counted(verdict.suspicion.seen, 'step')} of `{update.name}` changed nothing in {listed(owners)}",
        evidence.site(update.stack, _NEW_TENSOR, "stepped"),
        names=gather(update.name, owners[:3], evidence.names_at(update.stack), optimizer.kind),
        remedy="update each parameter in place, as in `p.sub_(update)`",
    )


def _detect_in_loops(evidence: Evidence) -> Iterator[Suspicion[IdleUpdate]]:
    """Loops like `for p in parameters: p = p - step`, which read each gradient and move nothing."""
    parameters = evidence.record.parameters
    candidates = evidence.parameters_where(lambda status: status.facts.gradients and status.facts.instances == 1)
    readers: dict[StackId, set[ParameterId]] = {}
    for history in evidence.record.histories:
        for event in history.events:
            if event.kind == "read":
                readers.setdefault(event.stack, set()).update(candidates.intersection(history.counts))
    for stack, read in readers.items():
        if read and (name := _rebound_for_nothing(evidence, stack)):
            seen = max(parameters[index].gradients for index in read)
            yield Suspicion(IdleUpdate(stack, name), evidence.span(stack), read, seen)


def _rebound_for_nothing(evidence: Evidence, stack: StackId) -> str:
    """The variable of the enclosing loop, if this statement steps it by its gradient and nothing uses the result."""
    source = evidence.source
    statement = source.statement_at(evidence.span(stack))
    loop = source.enclosing(statement, ast.For)
    if loop is None or not isinstance(statement, ast.Assign) or not _is_sum(statement.value):
        return ""
    name = ast.unparse(statement.targets[0])
    if name not in variables_in(loop.target) or f"{name}.grad" not in ast.unparse(statement.value):
        return ""
    end = statement.end_lineno or 0, statement.end_col_offset or 0
    for node in ast.walk(loop):
        if isinstance(node, ast.Name) and node.id == name and (node.lineno, node.col_offset) > end:
            attribute = getattr(source.parent(node), "attr", "")
            if not attribute.startswith(("grad", "requires_grad")):
                return ""
    return name


def _is_sum(node: ast.expr) -> bool:
    return isinstance(getattr(node, "op", None), (ast.Add, ast.Sub)) or called_name(node) in ("add", "sub")


def _describe_in_loop(evidence: Evidence, verdict: Verdict[IdleUpdate]) -> Finding:
    update, owners = verdict.details, evidence.owners(verdict.parameters)
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the update only rebinds `{update.name}`",
        evidence.site(update.stack, _NEW_TENSOR, "stepped"),
        names=gather(update.name, owners[:3]),
        remedy=f"update each parameter in place under torch.no_grad(), as in `{update.name} -= step`",
        notes=(Inference(f"that the new `{update.name}` is never used is inferred from the source"),),
    )


RULES = (
    Rule(
        "not-optimized",
        "idle-optimizer",
        "an optimizer whose step writes nothing",
        TOPIC,
        _detect_in_optimizers,
        _describe_in_optimizer,
        unit="step",
        least_seen=STEPS_TO_MOVE,
        rests_on_absence=True,
        follows_from=("nonfinite",),
        applies=lambda evidence: bool(evidence.stepping_optimizers),
    ),
    Rule(
        "not-optimized",
        "idle-loop",
        "an update by hand that only rebinds a variable",
        TOPIC,
        _detect_in_loops,
        _describe_in_loop,
        least_seen=2,
        excuses=(MOVED,),
        rests_on_absence=True,
        follows_from=("idle-optimizer",),
        applies=lambda evidence: bool(evidence.record.histories),
    ),
)
