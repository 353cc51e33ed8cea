"""A write that autograd cannot record: to a leaf that requires grad, or to a view that it cannot rebase."""

from __future__ import annotations

import ast

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.respelling import is_read_later, out_of_place
from gradscope.findings import Finding
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.remedies import Remedy
from gradscope.remedies.writes import CloneSaved, CloneView, DropInplace, WriteWithoutGrad
from gradscope.source.flow import last_word
from gradscope.source.syntax import written_by
from gradscope.torch_errors import FailureKind, classify, detail, view_was_written_earlier

_DATA_NOTE = "writing through .data would also silence the error, and hide later faults from torch's checks"
_HOOK_NODE = "BackwardHookFunction"
_TO_VIEWS = (FailureKind.NO_GRAD_VIEW_WRITTEN, FailureKind.FUNCTION_VIEW_WRITTEN, FailureKind.MULTIPLE_VIEWS_WRITTEN)


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.backward is not None:
        return None
    kind = classify(failure)
    if kind is FailureKind.OUT_ARGUMENT:
        return _with_out_argument(evidence, failure)
    suspects = [operand for operand in failure.operands if operand.requires_grad]
    if not suspects:
        return None
    if kind is FailureKind.RESIZED:
        return _resized(evidence, failure)
    if kind is FailureKind.LEAF_WRITTEN:
        tensor = next((tensor for tensor in suspects if tensor.parameter is not None), None)
        if tensor is not None and tensor.parameter is not None:
            return _to_leaf(evidence, failure, tensor, tensor.parameter)
    if kind in _TO_VIEWS:
        return _to_view(evidence, failure, next((tensor for tensor in suspects if tensor.view), suspects[0]))
    return None


def _name(evidence: Evidence, tensor: TensorFacts, stack: StackId) -> str:
    return evidence.tensor_name(tensor, stack) or next(iter(evidence.names_at(stack)), "")


def _to_leaf(evidence: Evidence, failure: Failure, tensor: TensorFacts, parameter: ParameterId) -> Finding:
    name, leaf_name = _name(evidence, tensor, failure.stack), evidence.parameter_name(parameter)
    title = f"{named(name, 'the target')} is a leaf that requires grad"
    viewed = None
    if tensor.view:
        title = f"{named(name if name != leaf_name else '', 'the target')} is a view of the leaf `{leaf_name}`"
        viewed = evidence.site(tensor.made, "the view is taken here", "made")
    created = evidence.site(evidence.record.parameters[parameter].born, f"`{leaf_name}` becomes a leaf here", "born")
    return Finding(
        "illegal-inplace",
        "error",
        f"{title}, and is written in place",
        evidence.site(failure.stack, "written in place here, with grad mode on", "written"),
        some(created, viewed),
        gather(name, evidence.tensor_names(tensor)[:4], evidence.names_at(failure.stack)),
        _advise_for_leaf(evidence, failure, tensor, parameter, name),
        (_DATA_NOTE,),
    )


def _advise_for_leaf(
    evidence: Evidence, failure: Failure, tensor: TensorFacts, parameter: ParameterId, name: str
) -> Remedy | str:
    """A write that sets a weight belongs under no_grad. One that is a step of the model must make a new tensor."""
    leaf, leaf_name = evidence.record.parameters[parameter], evidence.parameter_name(parameter)
    is_weight = leaf.declared or evidence.statuses[parameter].got_gradient
    if is_weight and not _is_step_of_model(evidence, failure, tensor, leaf_name):
        writes_computed = any(operand.requires_grad and not operand.leaf for operand in failure.operands[1:])
        if leaf.gradients or not writes_computed:
            return WriteWithoutGrad(leaf_name)
        return (
            f"to train through this value, compute a new tensor from `{leaf_name}`, and pass it to the module with"
            " torch.func.functional_call; only to set the weight, write under torch.no_grad()"
        )
    if failure.op != "__setitem__":
        return out_of_place(evidence, failure.stack, name)
    if leaf.optimizers or is_weight:
        return f"write into a .clone() of `{leaf_name}`, or under torch.no_grad() if this sets its values"
    return f"create `{leaf_name}` without requires_grad: it gets a grad_fn from what is written into it"


def _is_step_of_model(evidence: Evidence, failure: Failure, tensor: TensorFacts, leaf_name: str) -> bool:
    """Whether a running module writes to a local name for a weight and computes on with it, as in `h += x`."""
    stack = evidence.stack(failure.stack)
    if not stack.module or "loading" in stack.within:
        return False
    if stack.library.startswith("torch.nn.modules"):
        return True
    statement = evidence.source.statement_at(stack.span)
    target = written_by(statement) if statement else None
    if statement is None or not isinstance(target, ast.Name):
        return False
    is_alias = tensor.view or target.id != last_word(leaf_name)
    return is_alias and is_read_later(evidence.source, statement, target.id)


def _to_view(evidence: Evidence, failure: Failure, tensor: TensorFacts) -> Finding:
    earlier = tensor.written if view_was_written_earlier(failure) or not failure.in_place else None
    stack = earlier.stack if earlier else failure.stack
    writer, maker = evidence.stack(stack), evidence.stack(tensor.made).module
    by_module = writer.module if writer.library.startswith("torch.nn.modules") else ""
    name = "" if by_module else _name(evidence, tensor, failure.stack)
    subject = f"the input of `{by_module}`" if by_module else named(name, "the target")
    remedy = out_of_place(evidence, stack, name)
    if isinstance(remedy, CloneSaved):
        remedy = CloneView(name)
    notes: tuple[str, ...] = ()
    if tensor.op.startswith(_HOOK_NODE):
        notes = ("register_full_backward_hook wraps a module's inputs and outputs, and forbids writes to them",)
    label = "its memory is written in place here" if earlier else "written in place here"
    return Finding(
        "illegal-inplace",
        "error",
        f"{subject} is {_kind_of_view(failure, tensor, maker)}, and is written in place",
        evidence.site(stack, label, "written"),
        some(
            evidence.site(tensor.made, "the view is made here", "made"),
            evidence.site(failure.stack, "and the view is used here", "used") if earlier else None,
        ),
        gather(name, by_module, evidence.tensor_names(tensor)[:4], maker, evidence.names_at(stack)),
        remedy,
        notes,
    )


def _kind_of_view(failure: Failure, tensor: TensorFacts, module: str) -> str:
    kind = classify(failure)
    if tensor.op.startswith(_HOOK_NODE):
        return f"a view made by the backward hook of {named(module, 'a module')}"
    if kind is FailureKind.NO_GRAD_VIEW_WRITTEN:
        return "a view made with grad mode off"
    if kind is FailureKind.FUNCTION_VIEW_WRITTEN:
        return "a view that a custom Function returned"
    return f"one of several views that {named(detail(failure).lower(), 'one call')} returned"


def _with_out_argument(evidence: Evidence, failure: Failure) -> Finding:
    return Finding(
        "illegal-inplace",
        "error",
        f"`{failure.op}` writes to out= while one of its arguments requires grad",
        evidence.site(failure.stack, "autograd cannot record a call with out=", "written"),
        names=gather(evidence.names_at(failure.stack)),
        remedy=DropInplace("", "out="),
        notes=("if no gradient is wanted here, the call can stay as it is under torch.no_grad()",),
    )


def _resized(evidence: Evidence, failure: Failure) -> Finding:
    name = _name(evidence, failure.operands[0], failure.stack)
    return Finding(
        "illegal-inplace",
        "error",
        f"{named(name)} requires grad, and is resized in place",
        evidence.site(failure.stack, "autograd cannot record a resize", "written"),
        names=gather(name, evidence.names_at(failure.stack)),
        remedy="assign the result of .reshape(...) instead; for another number of elements, slice it or use torch.cat",
    )
