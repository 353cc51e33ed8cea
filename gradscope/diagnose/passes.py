"""Questions about the code around a forward pass: which call runs the model, in which loop, and on what."""

from __future__ import annotations

import ast

from gradscope.diagnose.evidence import Evidence
from gradscope.record.places import Span, StackId
from gradscope.source.files import LOOPS, is_dotted, span_of, variables_in
from gradscope.source.syntax import assigned, contains, receiver, text


def depth_of_model_call(evidence: Evidence, stack: StackId) -> int:
    """The index of the last frame that is outside any module; -1 if the stack has none of the user's frames."""
    frames = evidence.stack(stack).frames
    outside = [depth for depth in range(len(frames)) if not evidence.is_in_module_call(stack, depth)]
    return outside[-1] if outside else len(frames) - 1


def model_call(evidence: Evidence, stack: StackId) -> Span | None:
    frames = evidence.stack(stack).frames
    return frames[depth_of_model_call(evidence, stack)] if frames else None


def called_model(evidence: Evidence, span: Span | None) -> str:
    """`model` for `model(x)` and for `model.forward(x)`."""
    call = evidence.source.node_at(span)
    if not isinstance(call, ast.Call) or not is_dotted(call.func):
        return ""
    return text(call.func).removesuffix(".forward")


def switched_model(evidence: Evidence, span: Span | None) -> str:
    """`model` for `model.eval()`."""
    call = evidence.source.node_at(span)
    owner = receiver(call)
    is_switch = isinstance(call, ast.Call) and text(call.func).endswith((".eval", ".train"))
    return text(owner) if owner is not None and is_switch and is_dotted(owner) else ""


def shared_depth(evidence: Evidence, first: StackId, second: StackId) -> int:
    """The index of the frame in which two call stacks part."""
    pairs = list(zip(evidence.stack(first).frames, evidence.stack(second).frames, strict=False))
    return next((depth for depth, (one, other) in enumerate(pairs) if one != other), len(pairs))


def statement_apart(evidence: Evidence, span: Span, other: Span | None) -> Span | None:
    """The largest statement of a function that holds one place and not the other. It does not leave an `if`."""
    source = evidence.source
    node, avoided = source.node_at(span), source.node_at(other)
    found = None
    for statement in source.around(node) if node is not None else ():
        if contains(statement, avoided):
            break
        if not isinstance(statement, ast.If):
            found = statement
    return None if found is None else span_of(found, span)


def repeats_on_one_input(evidence: Evidence, stack: StackId) -> bool:
    """Whether a loop that does no training runs the model again and again on the same values."""
    source = evidence.source
    frames = evidence.stack(stack).frames[: depth_of_model_call(evidence, stack) + 1]
    training = {
        source.node_at(span) for call in evidence.record.calls for span in evidence.stack(call.first.stack).frames
    }
    for call in filter(None, map(source.node_at, frames)):
        loop = next((outer for outer in source.within_function(call) if isinstance(outer, LOOPS)), None)
        if loop is None or any(node in training for node in ast.walk(loop)):
            continue
        if not _takes_new_values(call) and set(assigned(loop)).isdisjoint(_roots(call)):
            return True
    return False


def has_same_arguments(evidence: Evidence, first: StackId, second: StackId) -> bool:
    """Whether a model's inputs also go, in the same pass of a loop, to another call or to a function that makes it."""
    source, depth = evidence.source, depth_of_model_call(evidence, first)
    one = source.node_at(model_call(evidence, first))
    other = source.node_at(next(iter(evidence.stack(second).frames[depth : depth + 1]), None))
    if not isinstance(one, ast.Call) or not isinstance(other, ast.Call) or one is other:
        return False
    if source.scope_of(one) is not source.scope_of(other) or source.loops_around(one) != source.loops_around(other):
        return False
    if not one.args or not set(map(_bare, one.args)) <= set(map(_bare, other.args)):
        return False
    start, end = sorted((one.lineno, other.lineno))
    between = (node for node in ast.walk(source.scope_of(one)) if isinstance(node, ast.Assign))
    rebound = {name for node in between if start < node.lineno < end for name in assigned(node)}
    return rebound.isdisjoint(_roots(one))


def _bare(argument: ast.expr) -> str:
    return text(argument).removesuffix(".detach()").removesuffix(".data")


def _roots(call: ast.AST) -> set[str]:
    """Every name that a call reads, with the object that each dotted name starts from."""
    return {*variables_in(call), *(node.id for node in ast.walk(call) if isinstance(node, ast.Name))}


def _takes_new_values(call: ast.AST) -> bool:
    """Whether an argument comes from a function, such as `next(batches)`."""
    inner = (node for node in ast.walk(call) if isinstance(node, ast.Call) and node is not call)
    return any(
        isinstance(node.func, ast.Name) or not is_dotted(node.func) or "rand" in text(node.func) for node in inner
    )
