"""`autograd.grad` is asked about a tensor that the output does not depend on."""

from __future__ import annotations

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.findings import Annotation, Finding
from gradscope.record.facts import Failure
from gradscope.remedies import Remedy

_WRONG_FIX = "allow_unused=True would return None and hide this; use it only where an input is idle on purpose"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph = evidence.graph(failure.backward)
    missing = [one for one in failure.inputs if one.requires_grad and not one.reached]
    if graph is None or not missing or failure.node is not None or failure.rejected:
        return None
    tensor = missing[0]
    leaves = {one.parameter for one in missing if one.leaf and one.parameter is not None}
    whole = all(one.leaf for one in missing) and all(evidence.record.parameters[one].declared for one in leaves)
    names = evidence.owners(leaves) if whole else [evidence.tensor_name(one, failure.stack) for one in missing]
    names = [name or evidence.source.text(evidence.span(tensor.made)) or "an input" for name in names]
    who, name = listed(names), names[0]
    asked = evidence.site(failure.stack, f"the gradient of {who} is asked for here", "needed")

    behind = leaves | set(tensor.sources)
    found = cuts.observed(evidence, {mark for node in graph.nodes for mark in node.cuts})
    found = [cut for cut in found + cuts.inferred(evidence, failure.stack) if cut.sources & behind]
    cut = cuts.likeliest(evidence, [cut for cut in found if cut.mark.kind != "frozen"])
    parameter = evidence.record.parameters[tensor.parameter] if tensor.leaf and tensor.parameter is not None else None
    extra: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    sites = ()
    if not tensor.leaf and tensor.base_reached:
        why, cause = (
            "it is a new tensor, made beside the one that was used",
            evidence.site(tensor.made, f"`{name}` is made here, and the output never uses it", "made"),
        )
        advice: Remedy | str = (
            "take the gradient of the tensor that the forward pass used, and slice or reshape that;"
            " or compute the output from this one"
        )
        extra = tuple(evidence.names_at(tensor.made))
    elif cut is not None:
        account = cuts.account_of(evidence, cut)
        why, cause, advice, extra = f"{account.what} cuts the path", account.cause, account.advice, account.names
        sites, notes = account.sites, account.notes  # type: ignore[assignment]
    elif parameter is not None and parameter.used is None:
        late = parameter.born_order > min((node.order for node in graph.nodes if node.order), default=0)
        why = "it began to require grad after the forward pass" if late else "the forward pass never uses it"
        cause = evidence.site(
            parameter.born, "requires grad only from here on" if late else "made here, and never used", "born"
        )
        advice = (
            f"call requires_grad_() on `{name}` before the output is computed, and compute it from that very tensor"
            if late
            else f"use {who} in the forward pass, or remove it, or leave it out of the inputs"
        )
    else:
        stack = parameter.used if parameter else tensor.made
        why, cause = (
            "what is computed from it does not reach the output",
            evidence.site(stack, "this result does not lead to the output", "used"),
        )
        advice = f"compute the output from {who}, or leave it out of the inputs"
        extra = tuple(evidence.names_at(stack))
    return Finding(
        "unused-input",
        "error",
        f"{who} {verb(names, 'has', 'have')} no path to the output: {why}",
        cause or asked,
        (*sites, *some(asked if cause else None)),
        gather(names[:3], evidence.tensor_names(tensor)[:2], extra),
        advice,
        (*notes, _WRONG_FIX),
        excerpt=evidence.excerpt(
            failure.backward, Annotation("unused", f"{name}: no path", cause.span if cause else None)
        ),
    )
