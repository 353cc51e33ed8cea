"""Objections to a patch from code that a trial does not run: beyond its limit, or in a branch that it does not take."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.remedies.old_graphs import OldGraphRemedy
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, Decorate, Replace
from gradscope.source.flow import drops_history

# With these the graph is still whole, so the program may yet use it. An old graph that made a call fail is not.
_CODES_OF_WHOLE_GRAPHS = ("graph-growth", "needs-detach")


def objection(context: RepairContext, candidate: Candidate, reached_limit: bool) -> str | None:
    """Why no trial could show that the candidate is safe."""
    return _needs_graph(context, candidate, reached_limit) or _needs_no_graph(context, candidate)


def _needs_graph(context: RepairContext, candidate: Candidate, reached_limit: bool) -> str | None:
    is_freed = any(node.freed_by is not None for node in context.graph.nodes)
    if is_freed or context.finding.code not in _CODES_OF_WHOLE_GRAPHS:
        return None
    if context.statement is None or not isinstance(context.finding.remedy, OldGraphRemedy):
        return None
    for call in context.readers.backward_calls([context.statement, *_without_grad(context, candidate)]):
        statement = context.source.around(call)[0]
        reason = f"the value may be backpropagated through line {statement.lineno}"
        if reached_limit:
            return f"{reason} after the last iteration of the trial; raise --max-iterations to check that"
        if isinstance(call, ast.Call) and statement not in context.backward_statements:
            return f"{reason}, which the trial does not run"
    return None


def _without_grad(context: RepairContext, candidate: Candidate) -> Iterator[ast.stmt]:
    """The statements that the candidate puts under `torch.no_grad()`, and whose results outlive it."""
    for edit in candidate.edits:
        if isinstance(edit, Replace) and "no_grad" in edit.template:
            yield from (node for part in edit.parts for node in ast.walk(part) if isinstance(node, ast.stmt))
        elif isinstance(edit, Decorate) and "no_grad" in (edit.add or ""):
            yield from (node for node in ast.walk(edit.node) if isinstance(node, ast.stmt))


def _needs_no_graph(context: RepairContext, candidate: Candidate) -> str | None:
    """For a candidate that removes a `.detach()` or the like."""
    for edit in candidate.edits:
        if not (isinstance(edit, Replace) and isinstance(edit.node, ast.expr) and edit.template == "$0"):
            continue
        if drops_history(edit.node) and (calls := context.readers.numpy_calls(edit.node)):
            return f"line {context.source.around(calls[0])[0].lineno} calls .numpy() on the value, which would fail"
    return None
