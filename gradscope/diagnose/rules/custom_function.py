"""A custom `autograd.Function` takes or returns other values than autograd needs, or cannot be differentiated twice."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence, listed, named, shape_text
from gradscope.findings import Finding, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure, FunctionFacts
from gradscope.record.graph import Node, Shape
from gradscope.record.places import Span
from gradscope.remedies import Remedy
from gradscope.remedies.paths import DropOnceDifferentiable
from gradscope.remedies.results import ReturnNone
from gradscope.source.files import FUNCTIONS, Function, called_name, span_of
from gradscope.source.syntax import calls_in
from gradscope.torch_errors import FailureKind, classify


@dataclass(frozen=True)
class _Fault:
    predicate: str  # the title, after the Function's name
    span: Span | None
    label: str
    advice: Remedy | str
    names: tuple[str, ...] = ()


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if classify(failure) is FailureKind.ONCE_DIFFERENTIABLE:
        return _differentiated_twice(evidence, failure)
    function = failure.function
    if function is None or (function.forward is None and function.backward is None):
        return None
    forward = _definition(evidence, function.forward)
    fault = _fault(evidence, failure, function, forward)
    graph = evidence.graph(failure.backward)
    applied, excerpt = failure.stack, None
    if graph and failure.node is not None:
        applied = graph.nodes[failure.node].stack
        excerpt = evidence.excerpt(failure.backward, Highlight(failure.node, "failing", function.name))

    sites: list[Site] = []
    if forward and function.forward and function.outputs:
        signature = f"{counted(len(function.inputs), 'argument')} and returns {counted(function.outputs, 'tensor')}"
        sites.append(Site(span_of(forward, function.forward), f"forward takes {signature}", "made"))
    cause = evidence.site(applied, fault.label, "used")
    if fault.span is not None:
        cause = Site(fault.span, fault.label, "backward")
        sites += some(evidence.site(applied, "applied here", "used"))
    return Finding(
        "custom-function",
        "error",
        f"`{function.name}` {fault.predicate}",
        cause,
        tuple(site for site in sites if site.span != fault.span),
        gather(function.name, fault.names),
        fault.advice,
        excerpt=excerpt,
    )


def _fault(evidence: Evidence, failure: Failure, function: FunctionFacts, forward: Function | None) -> _Fault:
    said = first_sentence(failure.message)
    if failure.backward is None:
        advice = (
            "write forward and backward as static methods, save only tensors with save_for_backward,"
            " and call it through .apply(...)"
        )
        return _Fault(f"cannot be applied: {said}", None, "called here", advice)
    backward = _definition(evidence, function.backward)
    if function.backward is None or backward is None:
        owner = evidence.source.enclosing(forward, ast.ClassDef)
        span = span_of(owner, function.forward) if owner and function.forward else function.forward
        return _Fault("has no backward", span, "defined here", "add a static method backward(ctx, grad_output)")
    header = span_of(backward, function.backward)
    if function.returned is None:
        return _fault_in_call(evidence, failure, function, header)
    # The first argument of forward is the context, unless the Function has a setup_context.
    arguments = [argument.arg for argument in forward.args.args] if forward else []
    if len(arguments) == len(function.inputs) + 1:
        arguments = arguments[1:]
    elif len(arguments) != len(function.inputs) or (arguments and arguments[0] == backward.args.args[0].arg):
        arguments = []
    return _fault_in_result(function, backward, header, arguments, said)


def _fault_in_call(evidence: Evidence, failure: Failure, function: FunctionFacts, header: Span) -> _Fault:
    """For a backward that did not return."""
    least, most = function.takes
    if function.outputs < least or (most is not None and function.outputs > most):
        return _Fault(
            f"returns {counted(function.outputs, 'tensor')}, and its backward takes {counted(least, 'gradient')}",
            header,
            f"this must take ctx and {counted(function.outputs, 'gradient')}",
            "give backward one gradient argument for each output of forward, and use each in the result",
        )
    return _Fault(
        f"fails in its backward: {first_sentence(failure.message)}",
        evidence.span(failure.raised_at) or header,
        f"{failure.error} is raised here",
        "check this line against what backward is given: one gradient for each output, shaped like it,"
        " and in ctx.saved_tensors a tuple of what forward saved",
        tuple(evidence.names_at(failure.raised_at)),
    )


def _fault_in_result(
    function: FunctionFacts, backward: Function, header: Span, arguments: list[str], said: str
) -> _Fault:
    """For a backward whose result torch refused."""
    returned, wanted = function.returned or (), function.inputs
    span, parts = _returned_expressions(backward, header)
    if len(returned) < len(wanted) or any(surplus is not None for surplus in returned[len(wanted) :]):
        order = f" ({', '.join(arguments)})" if arguments else ""
        remedy: Remedy | str = (
            f"return one value for each argument of forward{order}, with None for those that need no gradient"
        )
        omitted = wanted[len(returned) :]
        if omitted and len(parts) == len(returned) and all(shape is None for shape in omitted):
            remedy = ReturnNone(function.name, len(omitted))
        return _Fault(
            f"takes {counted(len(wanted), 'argument')}, and its backward returns {counted(len(returned), 'gradient')}",
            span,
            f"this must return {counted(len(wanted), 'value')}",
            remedy,
            tuple(arguments),
        )
    for position, (given, shape) in enumerate(zip(returned, wanted, strict=False)):
        argument = arguments[position] if arguments else ""
        part = parts[position] if position < len(parts) else None
        names = (argument, part.id) if isinstance(part, ast.Name) else (argument,)
        what = named(argument, f"argument {position + 1}")
        if isinstance(given, str):
            predicate = f"returns a {given} as the gradient of {what}"
            return _Fault(predicate, span, "returned here", "return a tensor, or None", names)
        if given is not None and shape is not None and not _can_sum_to(given, shape):
            return _Fault(
                f"returns a gradient of shape {shape_text(given)} for {what}, which has shape {shape_text(shape)}",
                span_of(part, header) if part else span,
                f"this has shape {shape_text(given)}",
                "return the gradients in the order of forward's arguments, each in its argument's shape:"
                f" here {shape_text(shape)}",
                names,
            )
    advice = "return None for each argument of forward that is not a tensor, and a tensor like the argument otherwise"
    return _Fault(f"returns a gradient that torch refuses: {said}", span, "returned here", advice, tuple(arguments))


def _returned_expressions(backward: Function, header: Span) -> tuple[Span, list[ast.expr]]:
    """The last return statement of a function, and the items that it returns."""
    returns = [node for node in ast.walk(backward) if isinstance(node, ast.Return) and node.value is not None]
    if not returns:
        return header, []
    last = max(returns, key=lambda node: node.lineno)
    assert last.value is not None
    return span_of(last, header), last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]


def _can_sum_to(shape: Shape, target: Shape) -> bool:
    """Whether a gradient is only a broadcast of its input's shape, which torch sums by itself."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) >= len(target) and all(wanted in (given, 1) for given, wanted in pairs)


def _definition(evidence: Evidence, span: Span | None) -> Function | None:
    """The function whose code object begins at a line, which is that of its first decorator."""
    if span is None:
        return None
    for node in ast.walk(evidence.source.tree(span.file)):
        if isinstance(node, FUNCTIONS) and min(part.lineno for part in (node, *node.decorator_list)) == span.line:
            return node
    return None


def _differentiated_twice(evidence: Evidence, failure: Failure) -> Finding:
    """The finding for `@once_differentiable`. The node that raises does not know its Function, so the source must."""
    graph = evidence.graph(failure.backward)
    first_call, excerpt = None, None
    if graph and failure.node is not None:
        first_call = graph.nodes[failure.node].stack
        excerpt = evidence.excerpt(failure.backward, Highlight(failure.node, "failing", "once_differentiable"))
    applied = _applied_functions(evidence, failure)
    marked = next((found for found in _marked_backwards(evidence) if found[0] in applied), None)
    remedy: Remedy | str
    if marked is not None:
        name, backward, span = marked
        cause: Site | None = Site(span, "this rules out a second derivative", "backward")
        remedy = DropOnceDifferentiable(name)
        if calls_in(backward, "numpy", "item", "tolist", "detach"):
            remedy = "rewrite this backward in torch operations that keep the graph, then remove @once_differentiable"
    else:
        name = next(iter(applied)) if len(applied) == 1 else ""
        cause = evidence.site(applied[name].stack, "it is applied here", "used") if name else None
        candidates = f" ({listed(applied)})" if len(applied) > 1 else ""
        remedy = f"replace the library's custom Function{candidates} with plain torch operations for this loss"
    first = evidence.site(first_call, "differentiated once here, with create_graph=True", "backward")
    return Finding(
        "custom-function",
        "error",
        f"{named(name, 'a custom Function')} is marked @once_differentiable, and is differentiated twice",
        cause or first,
        some(first if cause else None, evidence.site(failure.stack, "and again here", "needed")),
        gather(name, "once_differentiable"),
        remedy,
        excerpt=excerpt,
    )


def _applied_functions(evidence: Evidence, failure: Failure) -> dict[str, Node]:
    """A node of each custom Function in the recorded graphs. torch's own nodes have names that end in a number."""
    calls = [failure.backward, *(call for call in evidence.kept_calls if call.create_graph)]
    nodes = (node for graph in filter(None, map(evidence.graph, calls)) for node in graph.nodes)
    return {ops.node_stem(node.op): node for node in nodes if node.op.endswith("Backward")}


def _marked_backwards(evidence: Evidence) -> Iterator[tuple[str, Function, Span]]:
    """The class name, the method and the decorator of each use of `@once_differentiable` in the source."""
    for file in evidence.source.files():
        for method in ast.walk(evidence.source.tree(file)):
            owner = evidence.source.parent(method)
            if not (isinstance(method, FUNCTIONS) and isinstance(owner, ast.ClassDef)):
                continue
            for decorator in method.decorator_list:
                if called_name(decorator) == "once_differentiable":
                    yield owner.name, method, span_of(decorator, Span(file, 1, 1, function=method.name))
