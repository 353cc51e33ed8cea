"""Updates of the user's own that compute new weights, and never write them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.phrases import listed, verb
from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.source.files import called_name, variables_in

STEPS_TO_MOVE = 5


def in_optimizers(evidence: Evidence) -> Iterator[Finding]:
    """An optimizer of the user's own computes with the weights, and never writes to them."""
    record = evidence.record
    for index, optimizer in enumerate(record.optimizers):
        held = {at for at, one in enumerate(record.parameters) if index in one.optimizers and one.had_nonzero_grad}
        if optimizer.steps < STEPS_TO_MOVE or any(
            record.parameters[at].moved or record.parameters[at].instances > 1 for at in held
        ):
            continue
        inside = (mark for mark in record.cuts if "optimizer" in evidence.stack(mark.stack).within)
        mark = next((one for one in inside if one.sources & held and not evidence.stack(one.stack).library), None)
        if mark is not None:
            name, owners = evidence.optimizer_name(index), evidence.owners(held)
            yield Finding(
                "not-optimized",
                "warning",
                f"{counted(optimizer.steps, 'step')} of `{name}` changed nothing in {listed(owners)}",
                evidence.site(mark.stack, "this makes a new tensor, and leaves the parameter as it was", "stepped"),
                names=gather(name, owners[:3], evidence.names_at(mark.stack), optimizer.kind),
                remedy="update each parameter in place, as in `p.sub_(update)`",
                parameters=tuple(sorted(held)),
            )


def in_loops(evidence: Evidence) -> Iterator[Finding]:
    """`for p in parameters: p = p - step` reads each gradient, and moves nothing."""
    parameters = evidence.record.parameters
    still = {at for at, one in enumerate(parameters) if one.gradients > 1 and one.instances == 1 and not one.moved}
    readers: dict[StackId, set[ParameterId]] = {}
    for history in evidence.record.histories:
        for event in history.events:
            if event.kind == "read":
                readers.setdefault(event.stack, set()).update(still.intersection(history.counts))
    told: set[ParameterId] = set()
    for stack, read in readers.items():
        if read - told and (name := _rebound_for_nothing(evidence, stack)):
            told |= read
            owners = evidence.owners(read)
            yield Finding(
                "not-optimized",
                "warning",
                f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the update only rebinds `{name}`",
                evidence.site(stack, "this makes a new tensor, and leaves the parameter as it was", "stepped"),
                names=gather(name, owners[:3]),
                remedy=f"update each parameter in place under torch.no_grad(), as in `{name} -= step`",
                parameters=tuple(sorted(read)),
            )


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
    mentions = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id == name)
    later = (source.parent(node) for node in mentions if (node.lineno, node.col_offset) > end)
    return name if all(getattr(use, "attr", "").startswith(("grad", "requires_grad")) for use in later) else ""


def _is_sum(node: ast.expr) -> bool:
    return isinstance(getattr(node, "op", None), (ast.Add, ast.Sub)) or called_name(node) in ("add", "sub")
