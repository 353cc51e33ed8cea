"""The script fails because the loss has no `grad_fn`, or because a `.grad` that it uses is None."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradscope.diagnose import cuts
from gradscope.diagnose.blame import CutInLoss, describe_cut
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.starvation import cuts_before
from gradscope.findings import Annotation, Finding, GraphExcerpt, Site
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.places import StackId
from gradscope.remedies.paths import ConnectedZero
from gradscope.source.files import is_dotted
from gradscope.torch_errors import FailureKind, classify

_WRONG_FIX = "setting requires_grad = True on the loss would silence the error, and nothing would learn"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.op == "grad" and failure.backward is None and failure.operands:
        return _missing_gradient(evidence, failure)
    if failure.op == "missing backward":
        return _not_a_tensor(evidence, failure)
    if failure.backward is None and failure.op not in ("register_hook", "retain_grad"):
        return None
    if classify(failure) is not FailureKind.DOES_NOT_REQUIRE_GRAD:
        return None
    for operand in failure.operands:
        if operand.type == "Tensor" and not operand.requires_grad:
            return _loss_without_grad_fn(evidence, failure, operand)
    return _input_without_grad(evidence, failure)


def _loss_without_grad_fn(evidence: Evidence, failure: Failure, loss: TensorFacts) -> Finding:
    name = evidence.tensor_name(loss, failure.stack)
    what = named(name, "the loss")
    needed = evidence.site(failure.stack, f"{what} has no grad_fn here", "needed")
    if loss.inference:
        return _in_inference_mode(evidence, failure, loss, what, needed)
    observed = cuts.observed(evidence, loss.cuts)
    if update := _update_by_hand(evidence, observed, failure):
        return _replaced_by_update(evidence, update, what, needed)
    path = cuts.likeliest(evidence, observed + cuts.inferred(evidence, failure.stack))
    if path is None:
        return _constant_derivative(evidence, failure, loss, needed) or _never_tracked(evidence, failure, loss, needed)
    account = cuts.account_of(evidence, path)
    because = f"{account.what} cuts the graph"
    if path.cut.kind == "frozen":
        because = "everything it depends on is frozen"
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no grad_fn: {because}",
        account.cause or needed,
        account.sites + some(account.cause and needed),
        gather(account.names, name),
        account.remedy,
        (*account.notes, _WRONG_FIX),
        excerpt=_until_the_cut(evidence, path, account.annotation),
    )


def _in_inference_mode(
    evidence: Evidence, failure: Failure, loss: TensorFacts, what: str, needed: Site | None
) -> Finding:
    """Explain a loss that was computed under inference mode, which torch.enable_grad() does not undo."""
    made = failure.stack if loss.made is None else loss.made
    switch = cuts.switch_around(evidence, made, ("inference_mode",))
    cause = evidence.site(None, "inference mode is switched on here", "switched", None, switch)
    remedy = "compute this outside torch.inference_mode(); under torch.no_grad(), torch.enable_grad() works"
    if switch is None:
        outermost = next(iter(evidence.stack(made).frames), None)
        cause = evidence.site(made, "the code below this call runs under inference mode", "switched", None, outermost)
        remedy = (
            "tell the library that makes this call to use torch.no_grad() instead of inference mode:"
            " in Lightning, Trainer(inference_mode=False)"
        )
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no grad_fn: it is computed under inference_mode",
        cause or needed,
        some(cause and needed),
        gather(evidence.tensor_names(loss)[:2], "inference_mode", evidence.names_at(failure.stack)),
        remedy,
        ("torch.enable_grad() has no effect under inference mode",),
    )


def _not_a_tensor(evidence: Evidence, failure: Failure) -> Finding | None:
    path = cuts.likeliest(evidence, cuts.inferred(evidence, failure.stack))
    if path is None:
        return None
    account = cuts.account_of(evidence, path)
    name = next(iter(evidence.names_at(failure.stack)), "").removesuffix(".backward")
    return Finding(
        "graph-cut",
        "error",
        f"{named(name, 'the loss')} is no longer a tensor: {account.what} cuts the graph",
        account.cause,
        account.sites + some(evidence.site(failure.stack, "only a tensor has .backward()", "needed")),
        gather(name, account.names),
        account.remedy,
        account.notes,
        excerpt=_until_the_cut(evidence, path, account.annotation),
    )


def _update_by_hand(evidence: Evidence, observed: list[CutPath], failure: Failure) -> CutPath | None:
    """The update, if the loss comes from its own earlier gradient and from a cut copy of the weights."""
    behind = [evidence.record.graphs[path.cut.graph] for path in observed if path.cut.graph is not None]
    earlier = cuts.observed(evidence, {cut for graph in behind for node in graph.nodes for cut in node.cuts})
    for gradient in observed + earlier:
        if gradient.cut.kind == "gradient" and gradient.cut.stack == failure.stack:
            later = (path for path in observed if path.cut.order > gradient.cut.order)
            updates = (path for path in later if path.sources & gradient.sources)
            return min(updates, key=lambda path: path.cut.order, default=None)
    return None


def _replaced_by_update(evidence: Evidence, update: CutPath, what: str, needed: Site | None) -> Finding:
    name = evidence.owners(update.sources)[0]
    return Finding(
        "graph-cut",
        "error",
        f"{what} has no grad_fn: the update replaced `{name}` with a tensor that does not require grad",
        evidence.site(update.cut.stack, f"this creates a new tensor, which replaces `{name}`", "cut") or needed,
        some(needed),
        gather(name, evidence.names_at(update.cut.stack)),
        f"update it in place under torch.no_grad(), as in `{name} -= step`, and clear its .grad;"
        " or call requires_grad_() on the new tensor",
        (_WRONG_FIX,),
    )


def _until_the_cut(evidence: Evidence, path: CutPath, annotation: Annotation) -> GraphExcerpt | None:
    """The graph that the loss was cut off from, since it has none of its own to show."""
    if path.cut.graph is None:
        return None
    graph = evidence.record.graphs[path.cut.graph]
    end = replace(annotation, kind="end", node=graph.roots[0], source="")
    return GraphExcerpt(graph, path.cut.iteration, annotations=(end,))


def _constant_derivative(
    evidence: Evidence, failure: Failure, loss: TensorFacts, needed: Site | None
) -> Finding | None:
    used = evidence.names_at(loss.made) + evidence.names_at(failure.stack)
    for call in evidence.record.calls:
        if not call.first.create_graph:
            continue
        if name := next((name for name in evidence.flow(call.first.stack).names() if name in used), ""):
            return Finding(
                "graph-cut",
                "error",
                f"`{name}` has no grad_fn: this derivative is a constant",
                evidence.site(call.first.stack, "the output is linear in this input", "cut"),
                some(needed),
                gather(name, used),
                "its own derivative is zero: use zeros where it does not require grad, or make the function nonlinear",
            )
    return None


def _never_tracked(evidence: Evidence, failure: Failure, loss: TensorFacts, needed: Site | None) -> Finding:
    what = named(evidence.tensor_name(loss, failure.stack), "the loss")
    made = evidence.site(loss.made, f"{what} is computed here from tensors that do not require grad", "made")
    finding = Finding(
        "graph-cut",
        "error",
        f"{what} has no grad_fn: nothing that it was seen to depend on requires grad",
        made or needed,
        some(made and needed),
        gather(evidence.tensor_names(loss)[:2], evidence.names_at(loss.made)),
        "call requires_grad_() on what you differentiate with respect to, before it is used,"
        " and compute the loss from it",
        ("no cut was seen on the way to it", _WRONG_FIX),
    )
    worked_before = any(call.first.stack == failure.stack and call.parameters for call in evidence.record.calls)
    if not worked_before:
        return finding
    title = f"{what} has no grad_fn in iteration {failure.iteration}: this time it is a constant"
    return replace(finding, title=title, remedy=ConnectedZero(_tensor_with_graph(evidence, loss.made)))


def _tensor_with_graph(evidence: Evidence, stack: StackId | None) -> str:
    """The last variable before a line whose assignment built part of an earlier loss's graph."""
    source = evidence.source
    statement = source.statement_at(evidence.span(stack))
    if statement is None:
        return ""
    stacks = {node.stack for _, graph in evidence.kept_graphs for node in graph.nodes if node.order}
    building = {source.statement_at(span) for made in stacks for span in evidence.stack(made).frames}
    for outer in source.around(statement):
        block = source.block_of(outer)
        for earlier in reversed(block[: block.index(outer)]):
            if earlier in building and isinstance(earlier, ast.Assign) and is_dotted(earlier.targets[0]):
                return ast.unparse(earlier.targets[0])
    return ""


def _input_without_grad(evidence: Evidence, failure: Failure) -> Finding | None:
    tensor = next((tensor for tensor in failure.inputs if not tensor.requires_grad), None)
    if tensor is None:
        return None
    name = evidence.tensor_name(tensor, failure.stack)
    path = cuts.likeliest(evidence, cuts.observed(evidence, tensor.cuts))
    asked = evidence.site(failure.stack, "its gradient is asked for here", "needed")
    if path is not None and path.cut.kind == "frozen":
        cause, remedy = (
            evidence.site(path.cut.stack, "frozen here", "made"),
            "leave frozen parameters out of the inputs",
        )
    else:
        cause = evidence.site(tensor.made, "created here, without requires_grad", "made")
        remedy = f"call {name or 'x'}.requires_grad_() before the forward pass uses it"
    return Finding(
        "graph-cut",
        "error",
        f"{named(name, 'an input')} does not require grad, so it is in no graph",
        cause or asked,
        some(cause and asked),
        gather(name, evidence.tensor_names(tensor)),
        remedy,
    )


def _missing_gradient(evidence: Evidence, failure: Failure) -> Finding | None:
    """Explain a computation with a `.grad` that was None."""
    tensor = failure.operands[0]
    name = evidence.tensor_name(tensor, failure.stack)
    used = evidence.site(failure.stack, "its .grad is None here", "used")
    if not tensor.leaf:
        title = f"{named(name)} is not a leaf tensor, so backward leaves no .grad on it"
        label = "this operation makes it a non-leaf tensor"
        remedy = (
            "update weights in place under torch.no_grad(), and call requires_grad_() last when creating one;"
            " for a computed tensor use retain_grad()"
        )
    elif not tensor.requires_grad:
        title = f"{named(name)} does not require grad, so it has no .grad"
        label = "created here, without requires_grad"
        remedy = "call requires_grad_() on it before the forward pass; update weights in place, so that they keep it"
    else:
        return _cut_off_leaf(evidence, tensor, name, used)
    cause = evidence.site(tensor.made, label, "made")
    names = gather(name, evidence.tensor_names(tensor), evidence.names_at(tensor.made))
    return Finding("graph-cut", "error", title, cause or used, some(cause and used), names, remedy)


def _cut_off_leaf(evidence: Evidence, leaf: TensorFacts, name: str, used: Site | None) -> Finding | None:
    if leaf.parameter is None:
        return None
    for path, call, _ in cuts_before(evidence, {leaf.parameter}):
        finding = describe_cut(evidence, CutInLoss(path, call), f"{named(name)} has no .grad", "error")
        return replace(finding, sites=finding.sites + some(used), names=gather(name, finding.names))
    return None
