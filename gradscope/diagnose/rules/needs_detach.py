"""A tensor with a graph goes where only plain values can, or an inference tensor enters a graph."""

from __future__ import annotations

import ast
import re

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.stale_advice import HOOKED_WEIGHTS
from gradscope.findings import Finding, Inference, Site
from gradscope.record.facts import Failure, TensorFacts
from gradscope.remedies import Remedy
from gradscope.remedies.old_graphs import DetachStored
from gradscope.remedies.values import DetachUsed, NoGradForInference
from gradscope.source.files import called_name
from gradscope.source.flow import drops_value, follow
from gradscope.source.readers import Readers
from gradscope.source.syntax import is_in_place_call, receiver, text
from gradscope.torch_errors import FailureKind, classify

LONGEST_NAME = 40
_CONSUMERS = {
    "numpy": "NumPy",
    "__array__": "NumPy",
    "__deepcopy__": "deepcopy",
    "__reduce_ex__": "pickling",
    "torch.multiprocessing.reductions.reduce_tensor": "sending to another process",
}
_CUT_NOTE = "if this value is meant to reach a loss, detaching cuts its gradient: keep the computation in torch"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    inference = next((operand for operand in failure.operands if operand.inference), None)
    if inference is not None and classify(failure) is FailureKind.INFERENCE_TENSOR:
        return _inference_tensor(evidence, failure, inference)
    tensor = next((operand for operand in failure.operands if operand.requires_grad), None)
    if failure.op not in _CONSUMERS or tensor is None:
        return None
    return _refused(evidence, failure, tensor, _CONSUMERS[failure.op])


def _refused(evidence: Evidence, failure: Failure, tensor: TensorFacts, consumer: str) -> Finding:
    spellings = [readable(name.text) for name in tensor.names]
    spelled, span = evidence.spoken_name(tensor.names, failure.stack)
    holders = [spelling for spelling in spellings if re.search(r"[.\[]", spelling)]
    is_direct = span is not None and spelled in spellings and spelled not in holders
    store = None
    if holders and not (tensor.leaf or is_direct):
        store = evidence.store(tensor.made, holders)
    name = store.target if store else spelled or _converted_expression(evidence, failure)
    names = gather(name, spellings[:4], evidence.flow(tensor.made).names(), evidence.names_at(failure.stack))

    cause, refused = evidence.site(failure.stack, f"{consumer} refuses it here", "used"), None
    remedy: Remedy | str
    notes: tuple[str, ...] = ()
    if consumer == "NumPy" and _leads_to_backward(evidence, failure):
        remedy = "compute this with torch's own functions: the result is part of a loss, so .detach() would cut it off"
        notes = (Inference("that it reaches the backward call is inferred from the source"),)
    elif store is not None:
        label = f"stored in `{name}` here, with its graph"
        cause, refused = evidence.site(tensor.made, label, "stored", None, store.span), cause
        is_number = (
            not tensor.shape and consumer == "NumPy" and Readers(evidence.source).accept_numbers(store.statement)
        )
        remedy = DetachStored(name, "number" if is_number else "tensor", aliases=names)
        if is_in_place_call(getattr(store.statement, "value", None)):
            remedy = DetachStored(name, "average", aliases=names)
    elif consumer == "deepcopy" and not is_direct:
        remedy = _advise_for_copied_module(evidence, tensor, name)
    else:
        remedy, notes = DetachUsed(name, "numpy()" if consumer == "NumPy" else "clone()"), (_CUT_NOTE,)

    made = evidence.site(tensor.made, "it is computed here", "made")
    if tensor.leaf or made is None or cause is None or made.line == cause.line:
        made = None
    title = f"{named(name)} {'requires grad' if tensor.leaf else 'has a grad_fn'}, so {consumer} cannot take it"
    return Finding("needs-detach", "error", title, cause, some(made, refused), names, remedy, notes)


def _converted_expression(evidence: Evidence, failure: Failure) -> str:
    """The code of a tensor that has no name: `model(x)` in `model(x).numpy()`."""
    call = evidence.source.node_at(evidence.span(failure.stack))
    value = receiver(call) if called_name(call) == "numpy" else None
    if value is None and isinstance(call, ast.Call) and len(call.args) == 1:
        value = call.args[0]
    if not isinstance(value, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)) or len(text(value)) > LONGEST_NAME:
        return ""
    return text(value)


def _leads_to_backward(evidence: Evidence, failure: Failure) -> bool:
    """Whether the source takes the refused value on to a call of `.backward()`."""
    carriers = follow(evidence.source, evidence.stack(failure.stack).frames, drops_value).carriers
    return any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in carriers)


def _advise_for_copied_module(evidence: Evidence, tensor: TensorFacts, name: str) -> str:
    library = evidence.stack(tensor.made).library
    advice = "build a second model, and load this one's state_dict() into it"
    if library in HOOKED_WEIGHTS:
        return f"{advice}; or use {HOOKED_WEIGHTS[library]}, since {library} keeps a computed weight on the module"
    return f"{advice}; or replace {named(name, 'that tensor')} with a detached tensor before copying"


def _inference_tensor(evidence: Evidence, failure: Failure, tensor: TensorFacts) -> Finding:
    origin = tensor.base_made if tensor.base_made is not None else tensor.made
    spellings = [readable(name.text) for name in tensor.names]
    steps = follow(evidence.source, evidence.stack(origin).frames, drops_value).steps
    store = next((step for step in steps if step.kind != "bind"), None)
    name = store.target if store else evidence.tensor_name(tensor, failure.stack)
    switch = None if origin is None else cuts.switch_around(evidence, origin)
    made = evidence.site(origin, f"{named(name, 'it')} is made here, in inference mode", "made")
    switched = Site(switch, "inference mode is switched on here", "switched") if switch else None
    used = evidence.site(failure.stack, "training uses it here", "used")
    cause = (made if store else switched) or made or used
    remedy: Remedy | str = NoGradForInference(name)
    if switch is None:
        remedy = (
            f"library code switches inference mode on, so use a .clone() of {named(name, 'the tensor')} in training,"
            " or turn the mode off in that library: in Lightning, Trainer(inference_mode=False)"
        )
    return Finding(
        "needs-detach",
        "error",
        f"{named(name)} was made in inference mode, so autograd cannot use it",
        cause,
        tuple(site for site in some(switched, made, used) if site is not cause),
        gather(name, spellings[:5], [step.target for step in steps]),
        remedy,
    )
