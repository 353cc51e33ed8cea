"""`autograd.grad` is asked about a tensor that the output does not depend on."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.findings import Annotation, Finding, Site
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import Graph, ParameterId
from gradscope.remedies import Remedy

_WRONG_FIX = "allow_unused=True would return None and hide this; use it only where an input is unused on purpose"


@dataclass(frozen=True)
class _Reason:
    why: str
    cause: Site | None
    remedy: Remedy | str
    names: tuple[str, ...] = ()
    sites: tuple[Site, ...] = ()
    notes: tuple[str, ...] = ()


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph = evidence.graph(failure.backward)
    missing = [tensor for tensor in failure.inputs if tensor.requires_grad and not tensor.reached]
    if graph is None or not missing or failure.node is not None or failure.rejected:
        return None
    tensor = missing[0]
    leaves = {other.parameter for other in missing if other.leaf and other.parameter is not None}
    names = _names(evidence, failure, missing, leaves)
    reason = (
        _made_on_the_side(evidence, tensor, names[0])
        or _cut_off(evidence, failure, graph, leaves | set(tensor.sources))
        or _not_in_output(evidence, graph, tensor, names)
    )
    asked = evidence.site(failure.stack, f"the gradient of {listed(names)} is asked for here", "needed")
    annotation = Annotation("unused", f"{names[0]}: no path", reason.cause.span if reason.cause else None)
    return Finding(
        "unused-input",
        "error",
        f"{listed(names)} {verb(names, 'has', 'have')} no path to the output: {reason.why}",
        reason.cause or asked,
        (*reason.sites, *some(asked if reason.cause else None)),
        gather(names[:3], evidence.tensor_names(tensor)[:2], reason.names),
        reason.remedy,
        (*reason.notes, _WRONG_FIX),
        excerpt=evidence.excerpt(failure.backward, annotation),
    )


def _names(evidence: Evidence, failure: Failure, missing: list[TensorFacts], leaves: set[ParameterId]) -> list[str]:
    """Modules where all the missing inputs are parameters, and else variables or expressions."""
    are_parameters = all(evidence.record.parameters[leaf].declared for leaf in leaves)
    if leaves and are_parameters and all(tensor.leaf for tensor in missing):
        return evidence.owners(leaves)
    names = []
    for tensor in missing:
        name, span = evidence.spoken_name(tensor.names, failure.stack)
        expression = evidence.source.text(evidence.span(tensor.made))
        is_made_in_call = span is not None and evidence.place(span) == evidence.place(tensor.made)
        if expression and expression.startswith(name) and is_made_in_call and not tensor.leaf:
            names.append(expression)  # `name` is only the base of this view
        else:
            names.append(evidence.tensor_name(tensor, failure.stack) or expression or "an input")
    return names


def _made_on_the_side(evidence: Evidence, tensor: TensorFacts, name: str) -> _Reason | None:
    """The input is computed from a tensor that the output does use, as a slice of it is."""
    if tensor.leaf or not tensor.base_reached:
        return None
    return _Reason(
        "it is a new tensor, computed from the one that was used",
        evidence.site(tensor.made, f"`{name}` is made here, and the output never uses it", "made"),
        "take the gradient of the tensor that the forward pass used, and slice or reshape that gradient;"
        " or compute the output from this one",
        tuple(evidence.names_at(tensor.made)),
    )


def _cut_off(evidence: Evidence, failure: Failure, graph: Graph, sources: set[ParameterId]) -> _Reason | None:
    """The input's value reaches the output, but without its graph."""
    paths = cuts.observed(evidence, {cut for node in graph.nodes for cut in node.cuts})
    paths += cuts.inferred(evidence, failure.stack)
    path = cuts.likeliest(evidence, [path for path in paths if path.sources & sources and path.cut.kind != "frozen"])
    if path is None:
        return None
    account = cuts.account_of(evidence, path)
    why = f"{account.what} cuts the path"
    return _Reason(why, account.cause, account.remedy, account.names, account.sites, account.notes)


def _not_in_output(evidence: Evidence, graph: Graph, tensor: TensorFacts, names: list[str]) -> _Reason:
    who, stack = listed(names), tensor.made
    if tensor.leaf and tensor.parameter is not None:
        parameter = evidence.record.parameters[tensor.parameter]
        stack = parameter.used
        first_operation = min((node.order for node in graph.nodes if node.order), default=0)
        if stack is None and parameter.born_order > first_operation:
            return _Reason(
                "it began to require grad after the forward pass",
                evidence.site(parameter.born, "requires grad only from here on", "born"),
                f"call requires_grad_() on `{names[0]}` before the output is computed, and compute it from that tensor",
            )
        if stack is None:
            span = evidence.creation_of(tensor.parameter, names[0])
            return _Reason(
                f"the forward pass never uses {verb(names, 'it', 'them')}",
                evidence.site(parameter.born, "made here, and never used", "born", None, span),
                f"leave {who} out of the inputs; if this is not intended, use {who} in the forward pass",
            )
    return _Reason(
        "what is computed from it does not reach the output",
        evidence.site(stack, "this result does not lead to the output", "used"),
        f"compute the output from {who}, or leave {who} out of the inputs",
        tuple(evidence.names_at(stack)),
    )
