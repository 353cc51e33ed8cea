"""A backward call cannot start: the output is no scalar, the gradient does not fit it, or it is no tensor."""

from __future__ import annotations

import math

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named, shape_text
from gradscope.findings import Finding, Highlight
from gradscope.ops import node_stem
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import Graph
from gradscope.remedies import Remedy
from gradscope.remedies.paths import ScalarSeed


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if not failure.rejected:
        return None
    seeds = failure.seeds or (None,) * len(failure.operands)
    for given in (*failure.operands, *filter(None, seeds), *failure.inputs):
        if given.type != "Tensor":
            return _not_a_tensor(evidence, failure, given)
    for root, seed in zip(failure.operands, seeds, strict=False):
        if seed is not None and (seed.shape != root.shape or ("complex" in seed.dtype) != ("complex" in root.dtype)):
            return _misfit(evidence, failure, root, seed)
        if seed is None and root.requires_grad and (math.prod(root.shape) != 1 or "complex" in root.dtype):
            return _not_a_scalar(evidence, failure, root)
    return None


def _not_a_tensor(evidence: Evidence, failure: Failure, given: TensorFacts) -> Finding:
    name, kind = evidence.tensor_name(given, failure.stack), given.type
    if (whole := name.rpartition(".")[0]) and whole in evidence.names_at(failure.stack):
        name, kind = whole, "module"  # torch has already taken a Sequential apart
    shown, name = named(name, "an argument"), name or "model"
    advice = (
        f"backward starts from a tensor. To drive a second model from a captured gradient, run it on the same input "
        f"and start from its output: `{name}(inputs).backward(gradient)`"
    )
    if given in failure.inputs:
        advice = f"pass tensors as the inputs, such as list({name}.parameters())"
    elif given not in failure.operands:
        advice = "pass the gradient as a tensor with the output's shape, or multiply the loss by the number"
    return Finding(
        "backward-seed",
        "error",
        f"{shown} is a {kind}, where backward needs a tensor",
        evidence.site(failure.stack, "only tensors have a graph", "needed"),
        names=gather(evidence.names_at(failure.stack), evidence.tensor_names(given)),
        remedy=advice,
    )


def _misfit(evidence: Evidence, failure: Failure, root: TensorFacts, seed: TensorFacts) -> Finding:
    output, gradient = evidence.tensor_name(root, failure.stack), evidence.tensor_name(seed, failure.stack)
    return Finding(
        "backward-seed",
        "error",
        f"the gradient {named(gradient, 'given')} has shape {shape_text(seed.shape)},"
        f" and {named(output, 'the output')} has {shape_text(root.shape)}",
        evidence.site(failure.stack, "the two must have the same shape", "needed"),
        some(
            evidence.site(seed.made, f"the gradient, {shape_text(seed.shape)}, is made here", "made"),
            evidence.site(root.made, f"the output, {shape_text(root.shape)}, is made here", "made"),
        ),
        gather(gradient, output, evidence.names_at(failure.stack)),
        _advise_for_seed(root, seed, output, gradient),
    )


def _advise_for_seed(root: TensorFacts, seed: TensorFacts, output: str, gradient: str) -> Remedy | str:
    output = output or "output"
    if seed.shape == root.shape:
        return f"give the gradient the output's dtype: `{gradient or 'gradient'}.to({output}.dtype)`"
    if math.prod(seed.shape) == math.prod(root.shape):
        if not root.shape:
            return ScalarSeed(gradient)
        return f"give the gradient the output's shape: `{gradient or 'gradient'}.view_as({output})`"
    if math.prod(root.shape) == 1:
        return "remove the gradient argument, which a single number does not need; apply any weights before reducing"
    return f"pass a gradient that is shaped like the output, such as torch.ones_like({output})"


def _not_a_scalar(evidence: Evidence, failure: Failure, root: TensorFacts) -> Finding:
    name, graph = evidence.tensor_name(root, failure.stack), evidence.graph(failure.backward)
    what, shape = named(name, "the output"), shape_text(root.shape)
    title = f"{what} has shape {shape}, so backward has no single number to start from"
    label, advice = f"the result here has shape {shape}", "reduce it to one number with .mean() or .sum()"
    stack, excerpt, is_broadcast = root.made, None, False
    is_complex = math.prod(root.shape) == 1
    if graph and graph.nodes and not is_complex:
        origin, is_broadcast = _origin(graph)
        stack = graph.nodes[origin].stack
        excerpt = evidence.excerpt(failure.backward, Highlight(origin, "origin", f"shape {shape}"))
    if is_complex:
        title, label = f"{what} is complex", "the result here is complex"
        advice = "make the loss real, with .abs() or .real"
    elif is_broadcast:
        label = f"a single number is broadcast to {shape} here"
        advice = "make the other operand a single number, or apply it before the loss is reduced"
    elif failure.op == "grad":
        advice = f"pass grad_outputs=torch.ones_like({name or 'output'}), or differentiate its .sum()"
    needed = evidence.site(failure.stack, "backward needs a single real number here", "needed")
    cause = evidence.site(stack, label, "made")
    names = gather(name, evidence.names_at(stack)[::-1][:4], evidence.flow(stack).names())
    sites = some(needed if cause else None)
    return Finding("backward-seed", "error", title, cause or needed, sites, names, advice, excerpt=excerpt)


def _origin(graph: Graph) -> tuple[int, bool]:
    """The node at which the loss took its shape, and whether it was broadcast from a scalar there."""
    index = graph.roots[0]
    while True:
        node = graph.nodes[index]
        wide = [child for child in node.inputs if not graphs.is_scalar(graph.nodes[child])]
        if not wide:
            return index, bool(node.inputs)
        alike = [child for child in wide if graph.nodes[child].shape == node.shape and graph.nodes[child].order]
        if not alike or node_stem(node.op) not in ("Add", "Sub", "Mul", "Div", "Neg"):
            return index, False
        index = alike[0]
