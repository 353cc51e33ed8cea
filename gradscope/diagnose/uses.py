"""Whether anything made use of a gradient."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradscope.diagnose.evidence import Evidence
from gradscope.ops import SHARES_MEMORY, of_call
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.source.files import called_name


def keeps_reference(evidence: Evidence, stack: StackId) -> bool:
    """Whether the code that fetched `.grad` here may hold on to it, and did not just compute with it."""
    source = evidence.source
    node: ast.AST | None = source.node_at(evidence.span(stack))
    if node is None or evidence.stack(stack).library:
        return not evidence.stack(stack).library.startswith("torch.")
    parent = source.parent(node)
    while isinstance(parent, ast.Attribute) and of_call(parent.attr).has(SHARES_MEMORY):
        node = call if isinstance(call := source.parent(parent), ast.Call) and call.func is parent else parent
        parent = source.parent(node)
    if isinstance(parent, ast.Call):
        return not (ast.unparse(parent.func).startswith("torch.") or called_name(parent).endswith("_"))
    consumers = (ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Compare, ast.AugAssign, ast.FormattedValue)
    return not isinstance(parent, consumers) and not isinstance(node, ast.AugAssign)


def is_use(evidence: Evidence, event: Event) -> bool:
    if event.kind == "fetch":
        return keeps_reference(evidence, event.stack)
    within = evidence.stack(event.stack).within
    return event.kind == "step" or "scaler" in within or (event.kind == "read" and "clipping" not in within)


def runs_closure_by_hand(evidence: Evidence, backward: StackId) -> bool:
    """Whether a backward call outside any step is made by the line of a closure that a step calls too."""
    stack = evidence.stack(backward)
    if stack.span is None or "optimizer" in stack.within:
        return False
    others = (evidence.stack(call.first.stack) for call in evidence.record.calls)
    return any("optimizer" in other.within and other.span == stack.span for other in others)


def any_use(evidence: Evidence, events: Iterable[Event]) -> bool:
    return any(is_use(evidence, event) for event in events)
