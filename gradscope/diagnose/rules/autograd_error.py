"""An error from autograd that has no code of its own."""

from __future__ import annotations

import ast

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence, named
from gradscope.findings import Finding, GraphExcerpt, Highlight, Inference, Site
from gradscope.record.facts import Failure
from gradscope.record.graph import Graph, Node
from gradscope.record.places import Span
from gradscope.remedies.optimizers import ReplaceResizedParameter
from gradscope.source.files import called_name, span_of, targets_of
from gradscope.source.syntax import calls_in, is_true
from gradscope.torch_errors import FailureKind, classify, detail

_NOT_ABOUT_AUTOGRAD = (FailureKind.OTHER, FailureKind.NONE_USED, FailureKind.INFERENCE_TENSOR)


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph, kind = evidence.graph(failure.backward), classify(failure)
    if graph is None or failure.node is None:
        if kind in _NOT_ABOUT_AUTOGRAD or not (failure.operands or graph):
            return None
        return _refused_call(evidence, failure)
    node, finding = graph.nodes[failure.node], None
    if kind is FailureKind.NO_SECOND_DERIVATIVE:
        finding = _no_second_derivative(evidence, failure, graph, node)
    elif kind is FailureKind.GRADIENT_SHAPE:
        finding = _resized_parameter(evidence, failure, graph, node)
    elif kind is FailureKind.HOOK_RESULT:
        finding = _bad_hook(evidence, failure, node)
    return finding or _failed_node(evidence, failure, node)


def _excerpt(evidence: Evidence, failure: Failure) -> GraphExcerpt | None:
    assert failure.node is not None
    return evidence.excerpt(failure.backward, Highlight(failure.node, "failing", failure.error))


def _refused_call(evidence: Evidence, failure: Failure) -> Finding:
    made = next((operand.made for operand in failure.operands if operand.made is not None), None)
    advice: str = Inference(
        "gradscope does not know the cause of this error; torch's full message says what the call needs"
    )
    if failure.op.startswith("requires_grad") and failure.operands:
        advice = _advise_for_flag(evidence, failure)
    return Finding(
        "autograd-error",
        "error",
        f"autograd refuses this call: {first_sentence(failure.message)}",
        evidence.site(failure.stack, "raised here", "used"),
        some(evidence.site(made, "its tensor is made here", "made")),
        gather(evidence.names_at(failure.stack)),
        advice,
    )


def _advise_for_flag(evidence: Evidence, failure: Failure) -> str:
    """For a refused change of `requires_grad`."""
    tensor = failure.operands[0]
    if tensor.leaf:
        return f"convert it with .float() first, since {tensor.dtype} has no gradient; indices and labels need none"
    statement = evidence.source.statement_at(evidence.span(failure.stack))
    if is_true(getattr(statement, "value", None)):
        return "remove this line, since a computed tensor requires grad already; to read its .grad, call retain_grad()"
    name = evidence.tensor_name(tensor, failure.stack) or "x"
    return f"write `{name} = {name}.detach()` instead, since only a leaf's requires_grad can change"


def _no_second_derivative(evidence: Evidence, failure: Failure, graph: Graph, node: Node) -> Finding | None:
    """The finding for a backward formula that has no derivative, at the latest operation that the formula is for."""
    wanted = detail(failure).replace("_", "")
    candidates = [other for other in graph.nodes if ops.node_stem(other.op).lower() == wanted]
    first = max(candidates, key=lambda other: other.order, default=None)
    if first is None:
        return None
    op = ops.node_name(first.op)
    advice = "write it with elementary operations, which can be differentiated any number of times"
    if "attention" in op:
        advice = "run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    elif "cudnn" in op:
        advice = "run it under torch.backends.cudnn.flags(enabled=False)"
    return Finding(
        "autograd-error",
        "error",
        f"torch has no second derivative for `{op}`",
        evidence.site(first.stack, "this is differentiated twice", "made"),
        some(
            evidence.site(node.stack, "once here, with create_graph=True", "backward"),
            evidence.site(failure.stack, "and again here", "needed"),
        ),
        gather(evidence.names_at(first.stack)),
        advice,
        excerpt=_excerpt(evidence, failure),
    )


def _resized_parameter(evidence: Evidence, failure: Failure, graph: Graph, node: Node) -> Finding | None:
    """The finding for a gradient that does not fit a parameter, whose `.data` was given another shape."""
    for child in node.inputs:
        parameter = graph.nodes[child].parameter
        if parameter is None:
            continue
        written = evidence.record.parameters[parameter].updated
        targets = targets_of(evidence.source.statement_at(evidence.span(written)))
        if not any(isinstance(target, ast.Attribute) and target.attr == "data" for target in targets):
            continue
        name = evidence.parameter_name(parameter)
        return Finding(
            "autograd-error",
            "error",
            f"`{name}` is resized through .data, and autograd still expects its old shape",
            evidence.site(written, "this gives it another shape", "written"),
            some(
                evidence.site(node.stack, "it is used here", "used"),
                evidence.site(failure.stack, "and its gradient does not fit here", "needed"),
            ),
            gather(name, evidence.names_at(written)),
            ReplaceResizedParameter(name),
            ("an earlier graph, such as that of the last loss, keeps the node that remembers the old shape alive",),
            excerpt=_excerpt(evidence, failure),
        )
    return None


def _bad_hook(evidence: Evidence, failure: Failure, node: Node) -> Finding:
    hook = detail(failure)
    registrations = _registrations(evidence, hook)
    hooked = evidence.site(node.stack, "the hooked tensor is made here", "made")
    cause = Site(registrations[0], "the hook is registered here", "used") if len(registrations) == 1 else hooked
    name = hook if hook.isidentifier() else ""
    return Finding(
        "autograd-error",
        "error",
        f"{named(name, 'a backward hook')} returns a tensor that cannot replace the gradient",
        cause,
        some(None if cause is hooked else hooked, evidence.site(failure.stack, "the hook ran here", "needed")),
        gather(name, evidence.source.names_in(cause.span if cause else None)),
        "return None from a hook that only looks; a result must have the gradient's shape, dtype and device",
        (f"torch says: {first_sentence(failure.message)}",),
        excerpt=_excerpt(evidence, failure),
    )


def _registrations(evidence: Evidence, hook: str) -> list[Span]:
    """The calls in the source that register a hook of this name."""
    found = []
    for file in evidence.source.files():
        for call in calls_in(evidence.source.tree(file), "register_hook", "register_full_backward_hook"):
            names = ["<lambda>" if isinstance(given, ast.Lambda) else called_name(given) for given in call.args]
            if hook in names:
                found.append(span_of(call, Span(file, call.lineno, call.lineno)))
    return found


def _failed_node(evidence: Evidence, failure: Failure, node: Node) -> Finding:
    forward = evidence.site(node.stack, "the node that failed was made here", "made")
    raised = evidence.site(failure.raised_at, "backward ran this code, which raised", "used")
    needed = evidence.site(failure.stack, "its backward ran here", "needed")
    cause = raised or forward or needed
    advice: str = Inference(
        "the cause is not known: compare torch's message with the shapes, dtypes and devices on the marked line"
    )
    if classify(failure) in (FailureKind.NO_DERIVATIVE, FailureKind.NO_SECOND_DERIVATIVE):
        advice = "torch has no derivative for this: use another operation, or detach the argument if it needs none"
    return Finding(
        "autograd-error",
        "error",
        f"the backward of `{ops.node_name(node.op)}` failed: {first_sentence(failure.message)}",
        cause,
        tuple(site for site in some(forward, needed) if site is not cause),
        gather(evidence.names_at(failure.raised_at), evidence.names_at(node.stack)),
        advice,
        excerpt=_excerpt(evidence, failure),
    )
