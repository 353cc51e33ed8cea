"""A custom `autograd.Function` takes or returns something other than what autograd needs."""

from __future__ import annotations

import ast

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence, named, shape_text
from gradscope.findings import Finding, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure, FunctionFacts
from gradscope.record.graph import Shape
from gradscope.record.places import Span
from gradscope.source.files import FUNCTIONS, Function, span_of


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    function = failure.function
    if function is None or (function.forward is None and function.backward is None):
        return None
    forward, backward = _definition(evidence, function.forward), _definition(evidence, function.backward)
    arguments = [one.arg for one in forward.args.args if one.arg not in ("ctx", "self")] if forward else []
    title, span, label, advice, names = _fault(evidence, failure, function, backward, arguments)
    graph = evidence.graph(failure.backward)
    applied = graph.nodes[failure.node].stack if graph and failure.node is not None else failure.stack
    header = span_of(forward, function.forward) if forward and function.forward else None
    signature = (
        f"forward takes {counted(len(function.inputs), 'argument')} and returns {counted(function.outputs, 'tensor')}"
    )
    return Finding(
        "custom-function",
        "error",
        f"`{function.name}` {title}",
        Site(span, label, "backward") if span else evidence.site(applied, label, "used"),
        some(
            Site(header, signature, "made") if header and function.outputs and header != span else None,
            evidence.site(applied, "applied here", "used") if span else None,
        ),
        gather(function.name, names),
        advice,
        excerpt=None
        if failure.node is None
        else evidence.excerpt(failure.backward, Highlight(failure.node, "failing", function.name)),
    )


def _fault(
    evidence: Evidence, failure: Failure, function: FunctionFacts, backward: Function | None, arguments: list[str]
) -> tuple[str, Span | None, str, str, list[str]]:
    """The title, the line at fault, its label, the advice and the names."""
    if failure.backward is None:
        advice = (
            "write forward and backward as static methods, save only tensors with save_for_backward,"
            " and call it through .apply(...)"
        )
        return f"cannot be applied: {first_sentence(failure.message)}", None, "called here", advice, []
    if function.backward is None or backward is None:
        owner = evidence.source.enclosing(_definition(evidence, function.forward), ast.ClassDef)
        span = span_of(owner, function.forward) if owner and function.forward else function.forward
        return "has no backward", span, "defined here", "add a static method backward(ctx, grad_output)", []
    header = span_of(backward, function.backward)
    least, most = function.takes
    if function.returned is None and not least <= function.outputs <= (function.outputs if most is None else most):
        title = f"returns {counted(function.outputs, 'tensor')}, and its backward takes {counted(least, 'gradient')}"
        advice = "give backward one gradient argument for each output of forward, and use each in the result"
        return title, header, f"this must take ctx and {counted(function.outputs, 'gradient')}", advice, []
    if function.returned is None:
        span = evidence.span(failure.raised_at) or header
        advice = (
            "backward gets one gradient for each output, shaped like it,"
            " and ctx.saved_tensors is a tuple of what forward saved"
        )
        return (
            f"fails in its backward: {first_sentence(failure.message)}",
            span,
            f"{failure.error} is raised here",
            advice,
            evidence.names_at(failure.raised_at),
        )

    last = [node for node in ast.walk(backward) if isinstance(node, ast.Return)][-1:]
    span = span_of(last[0], header) if last else header
    value = last[0].value if last else None
    parts = value.elts if isinstance(value, ast.Tuple) else [value] if value else []
    returned, wanted = function.returned, function.inputs
    if len(returned) < len(wanted) or any(one is not None for one in returned[len(wanted) :]):
        title = (
            f"takes {counted(len(wanted), 'argument')}, and its backward returns {counted(len(returned), 'gradient')}"
        )
        order = f" ({', '.join(arguments)})" if len(arguments) == len(wanted) else ""
        advice = f"return one value for each argument of forward{order}, with None for those that need no gradient"
        return title, span, f"this must return {counted(len(wanted), 'value')}", advice, arguments
    for at, (got, shape) in enumerate(zip(returned, wanted, strict=False)):
        argument = arguments[at] if at < len(arguments) else ""
        names = [argument, *(ast.unparse(one) for one in parts[at : at + 1] if isinstance(one, ast.Name))]
        what = named(argument, f"argument {at + 1}")
        if isinstance(got, str):
            return (
                f"returns a {got} as the gradient of {what}",
                span,
                "returned here",
                "return a tensor, or None",
                names,
            )
        if got is not None and shape is not None and not _can_sum_to(got, shape):
            title = f"returns a gradient of shape {shape_text(got)} for {what}, which has shape {shape_text(shape)}"
            advice = (
                "return the gradients in the order of forward's arguments, each in its argument's shape:"
                f" here {shape_text(shape)}"
            )
            return (
                title,
                span_of(parts[at], header) if at < len(parts) else span,
                f"this has shape {shape_text(got)}",
                advice,
                names,
            )
    advice = (
        "return None for every argument of forward that is not a tensor, and a tensor like the argument for the others"
    )
    return (
        f"returns a gradient that torch refuses: {first_sentence(failure.message)}",
        span,
        "returned here",
        advice,
        arguments,
    )


def _can_sum_to(shape: Shape, target: Shape) -> bool:
    """torch sums a gradient that is only a broadcast of its input's shape."""
    return len(shape) >= len(target) and all(b in (a, 1) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _definition(evidence: Evidence, span: Span | None) -> Function | None:
    """A code object's first line is that of its first decorator."""
    for node in ast.walk(evidence.source.tree(span.file)) if span else ():
        if (
            span
            and isinstance(node, FUNCTIONS)
            and min(one.lineno for one in (node, *node.decorator_list)) == span.line
        ):
            return node
    return None
