"""The loss, one of its terms or some parameters are cut off from the gradient."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose import cuts, terms
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named, verb
from gradscope.diagnose.rules import flat_paths
from gradscope.diagnose.starvation import cuts_before, without_gradient
from gradscope.findings import Annotation, Finding, GraphExcerpt, Severity, Site
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import Backward

_WRONG_FIX = "setting requires_grad = True on the loss would silence the error, and nothing would learn"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.op == "grad" and failure.backward is None and failure.operands:
        return _missing_gradient(evidence, failure)
    if failure.op == "missing backward":
        return _not_a_tensor(evidence, failure)
    if failure.backward is None and failure.op not in ("register_hook", "retain_grad"):
        return None
    if "require" not in failure.message:
        return None
    root = next((one for one in failure.operands if one.type == "Tensor" and not one.requires_grad), None)
    if root is None:
        return _input_without_grad(evidence, failure)
    name = evidence.tensor_name(root, failure.stack)
    what = named(name, "the loss")
    needed = evidence.site(failure.stack, f"{what} has no history here", "needed")
    observed = cuts.observed(evidence, root.cuts)
    if update := _update_by_hand(evidence, observed, failure):
        return _replaced_by_update(evidence, update, what, needed)
    cut = cuts.likeliest(evidence, observed + cuts.inferred(evidence, failure.stack))
    if cut is None:
        return _never_tracked(evidence, failure, root, what, needed)
    account = cuts.account_of(evidence, cut)
    because = "everything it depends on is frozen" if cut.mark.kind == "frozen" else f"{account.what} dropped it"
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no history: {because}",
        account.cause or needed,
        account.sites + some(needed if account.cause else None),
        gather(account.names, name),
        account.advice,
        (*account.notes, _WRONG_FIX),
        excerpt=_until_the_cut(evidence, cut, account.aside),
    )


def _not_a_tensor(evidence: Evidence, failure: Failure) -> Finding | None:
    cut = cuts.likeliest(evidence, cuts.inferred(evidence, failure.stack))
    if cut is None:
        return None
    account, names = cuts.account_of(evidence, cut), evidence.names_at(failure.stack)
    name = names[0].removesuffix(".backward") if names else ""
    return Finding(
        "graph-cut",
        "error",
        f"{named(name, 'the loss')} is no longer a tensor: {account.what} dropped its history",
        account.cause,
        account.sites + some(evidence.site(failure.stack, "only a tensor has .backward()", "needed")),
        gather(name, account.names),
        account.advice,
        account.notes,
        excerpt=_until_the_cut(evidence, cut, account.aside),
    )


def _update_by_hand(evidence: Evidence, observed: list[CutPath], failure: Failure) -> CutPath | None:
    """The loss is computed from its own earlier gradient, and from a cut copy of what that gradient was taken of."""
    behind = (evidence.record.graphs[cut.mark.graph] for cut in observed if cut.mark.graph is not None)
    earlier = cuts.observed(evidence, {mark for graph in behind for node in graph.nodes for mark in node.cuts})
    own = next(
        (cut for cut in observed + earlier if (cut.mark.kind, cut.mark.stack) == ("gradient", failure.stack)), None
    )
    if own is None:
        return None
    updates = (cut for cut in observed if cut.mark.order > own.mark.order and cut.sources & own.sources)
    return min(updates, key=lambda cut: cut.mark.order, default=None)


def _replaced_by_update(evidence: Evidence, cut: CutPath, what: str, needed: Site | None) -> Finding:
    name = evidence.owners(cut.sources)[0]
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no history: the update replaced `{name}` with a tensor that does not require grad",
        evidence.site(cut.mark.stack, f"this makes a new tensor, which takes the place of `{name}`", "cut") or needed,
        some(needed),
        gather(name, evidence.names_at(cut.mark.stack)),
        f"update it in place under torch.no_grad(), as in `{name} -= step`, and clear its .grad;"
        " or call requires_grad_() on the new tensor",
        (_WRONG_FIX,),
    )


def _until_the_cut(evidence: Evidence, cut: CutPath, aside: Annotation) -> GraphExcerpt | None:
    """The loss has no graph, so the picture is of the one that it lost."""
    if cut.mark.graph is None:
        return None
    graph = evidence.record.graphs[cut.mark.graph]
    return GraphExcerpt(
        graph, cut.mark.iteration, annotations=(replace(aside, kind="end", node=graph.roots[0], source=""),)
    )


def find(evidence: Evidence) -> Iterator[Finding]:
    told = set()
    for cut, call, parameters in cuts_before(evidence, without_gradient(evidence)):
        if not cuts.is_reentrant(evidence, cut):
            told.add(id(cut.mark))
            owners = evidence.owners(parameters)
            title = f"{listed(owners)} {verb(owners, 'gets', 'get')} no gradient"
            frozen_on_purpose = cut.mark.evaluating or all(evidence.record.parameters[one].loaded for one in parameters)
            finding = _silent(evidence, cut, call, None, title, "note" if frozen_on_purpose else "warning")
            note = "if that is meant, freeze it with requires_grad_(False), or leave it out of the optimizer"
            names = gather(finding.names[:5], owners[:3], finding.names)
            yield replace(finding, names=names, parameters=tuple(sorted(parameters)), notes=(*finding.notes, note))
    for cut, call, node in terms.dead_terms(evidence):
        if id(cut.mark) not in told and not cuts.is_reentrant(evidence, cut):
            told.add(id(cut.mark))
            yield _silent(evidence, cut, call, node, "a term of the loss is a constant and trains nothing", "warning")
    for call in evidence.kept_calls:
        if graph := evidence.graph(call):
            yield from flat_paths.find(evidence, call, graph)
    if frozen := _all_frozen(evidence):
        yield frozen


def _all_frozen(evidence: Evidence) -> Finding | None:
    """Backward runs, since something else requires grad, and no optimizer ever has a gradient to apply."""
    record = evidence.record
    stepping = [index for index, one in enumerate(record.optimizers) if one.steps]
    held = {index for index, one in enumerate(record.parameters) if set(one.optimizers) & set(stepping)}
    idle = all(record.optimizers[index].empty_steps == record.optimizers[index].steps > 1 for index in stepping)
    if not (record.calls and held and idle) or any(record.parameters[one].trainable for one in held):
        return None
    owners, name = evidence.owners(held), evidence.optimizer_name(stepping[0])
    frozen = next((mark.stack for mark in record.cuts if mark.kind == "frozen" and mark.sources & held), None)
    cause = evidence.site(frozen, f"{listed(owners)} frozen here", "cut")
    stepped = evidence.site(record.optimizers[stepping[0]].stepped, "this step has no gradient to apply", "stepped")
    return Finding(
        "graph-cut",
        "warning",
        f"everything in `{name}` is frozen, so nothing learns",
        cause or stepped,
        some(stepped if cause else None),
        gather(owners[:3], name, evidence.names_at(frozen)),
        "call requires_grad_(True) on the modules that should learn; `module.requires_grad = True` has no effect",
        parameters=tuple(sorted(held)),
    )


def _silent(
    evidence: Evidence, cut: CutPath, call: Backward, node: int | None, title: str, severity: Severity
) -> Finding:
    graph = evidence.graph(call)
    if graph and node is None:
        mark = next(index for index, one in enumerate(evidence.record.cuts) if one is cut.mark)
        entries = [index for index, one in enumerate(graph.nodes) if mark in one.cuts]
        node = min(entries, key=lambda index: graph.nodes[index].order, default=None)
    account = cuts.account_of(evidence, cut, node)
    stack = graph.nodes[node].stack if graph and node is not None else None
    joined = evidence.site(stack, "it enters the loss here, as a constant", "entered")
    if joined and account.cause and (joined.file, joined.line) == (account.cause.file, account.cause.line):
        joined = None
    return Finding(
        "graph-cut",
        severity,
        f"{title}: {account.what} drops its history",
        account.cause,
        account.sites + some(joined),
        gather(account.names[:6], evidence.names_at(stack)[::-1], account.names),
        account.advice,
        account.notes,
        count=cut.mark.count,
        iteration=call.iteration,
        excerpt=evidence.excerpt(call, account.aside),
    )


def _never_tracked(evidence: Evidence, failure: Failure, root: TensorFacts, what: str, needed: Site | None) -> Finding:
    used = evidence.names_at(root.made) + evidence.names_at(failure.stack)
    for call in evidence.record.calls:
        slopes = evidence.flow(call.first.stack).names() if call.first.create_graph else ()
        if name := next((one for one in slopes if one in used), ""):
            return Finding(
                "graph-cut",
                "error",
                f"`{name}` has no history: this derivative is a constant",
                evidence.site(call.first.stack, "the output is linear in what it is differentiated by", "cut"),
                some(needed),
                gather(name, used),
                "its own derivative is zero: use zeros where it does not require grad, or make the function nonlinear",
            )
    made = evidence.site(root.made, f"{what} is computed here from tensors that require no grad", "made")
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no history: nothing that it was seen to depend on requires grad",
        made or needed,
        some(needed if made else None),
        gather(evidence.tensor_names(root)[:2], evidence.names_at(root.made)),
        "call requires_grad_() on what you differentiate with respect to, before it is used,"
        " and compute the loss from it",
        ("no cut was seen on the way to it", _WRONG_FIX),
    )


def _input_without_grad(evidence: Evidence, failure: Failure) -> Finding | None:
    tensor = next((one for one in failure.inputs if not one.requires_grad), None)
    if tensor is None:
        return None
    name = evidence.tensor_name(tensor, failure.stack)
    cut = cuts.likeliest(evidence, cuts.observed(evidence, tensor.cuts))
    asked = evidence.site(failure.stack, "its gradient is asked for here", "needed")
    frozen = cut is not None and cut.mark.kind == "frozen"
    made = cut.mark.stack if cut and frozen else tensor.made
    cause = evidence.site(made, "frozen here" if frozen else "made here, without requires_grad", "made")
    return Finding(
        "graph-cut",
        "error",
        f"{named(name, 'an input')} does not require grad, so it is in no graph",
        cause or asked,
        some(asked if cause else None),
        gather(name, evidence.tensor_names(tensor)),
        "leave frozen parameters out of the inputs"
        if frozen
        else f"call {name or 'x'}.requires_grad_() before the forward pass uses it",
    )


def _missing_gradient(evidence: Evidence, failure: Failure) -> Finding | None:
    """The script computed with a `.grad` that was None."""
    tensor = failure.operands[0]
    name = evidence.tensor_name(tensor, failure.stack)
    used = evidence.site(failure.stack, "its .grad is None here", "used")
    if not tensor.leaf:
        title, stack = f"{named(name)} is not a leaf, so backward leaves no .grad on it", tensor.made
        label = "this operation makes it a computed tensor"
        advice = (
            "update weights in place under torch.no_grad(), and call requires_grad_() last when making one;"
            " for a computed tensor use retain_grad()"
        )
    elif not tensor.requires_grad:
        title, stack = f"{named(name)} does not require grad, so it has no .grad", tensor.made
        label = "made here, without requires_grad"
        advice = "call requires_grad_() on it before the forward pass; update weights in place, so that they keep it"
    else:
        found = next(cuts_before(evidence, set() if tensor.parameter is None else {tensor.parameter}), None)
        if found is None:
            return None
        finding = _silent(evidence, found[0], found[1], None, f"{named(name)} has no .grad", "error")
        return replace(finding, sites=finding.sites + some(used), names=gather(name, finding.names))
    cause = evidence.site(stack, label, "made")
    names = gather(name, evidence.tensor_names(tensor), evidence.names_at(stack))
    return Finding("graph-cut", "error", title, cause or used, some(used if cause else None), names, advice)
