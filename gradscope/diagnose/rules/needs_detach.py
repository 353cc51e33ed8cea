"""A tensor with a graph goes where only plain values can, or an inference tensor enters a graph."""

from __future__ import annotations

import re

from gradscope.diagnose import cuts
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import named
from gradscope.findings import Finding, Site
from gradscope.record.facts import Failure, TensorFacts
from gradscope.remedies import Remedy
from gradscope.remedies.old_graphs import DetachStored
from gradscope.remedies.values import DetachUsed, NoGradForInference
from gradscope.source.flow import drops_value, follow

_CONSUMERS = {
    "numpy": "NumPy",
    "__array__": "NumPy",
    "__deepcopy__": "deepcopy",
    "__reduce_ex__": "pickling",
    "torch.multiprocessing.reductions.reduce_tensor": "sending to another process",
}


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    inference = next((one for one in failure.operands if one.inference), None)
    if inference is not None and "nference" in failure.message:
        return _inference_tensor(evidence, failure, inference)
    tensor = next((one for one in failure.operands if one.requires_grad), None)
    if failure.op not in _CONSUMERS or tensor is None:
        return None
    consumer = _CONSUMERS[failure.op]
    texts = [readable(name.text) for name in tensor.names]
    spelled, span = evidence.spoken_name(tensor.names, failure.stack)
    held = [text for text in texts if re.search(r"[.\[]", text)]
    direct = span is not None and spelled in texts and spelled not in held
    store = None if tensor.leaf or direct or not held else evidence.store(tensor.made, held)
    name = store.target if store else spelled or next(iter(evidence.names_at(failure.stack)), "")
    refused = evidence.site(failure.stack, f"{consumer} refuses it here", "used")
    names = gather(name, texts[:4], evidence.flow(tensor.made).names(), evidence.names_at(failure.stack))
    if store is not None:
        cause = evidence.site(tensor.made, f"stored in `{name}` here, with its graph", "stored", None, store.span)
        is_number = not tensor.shape and consumer == "NumPy"
        remedy: Remedy | str = DetachStored(name, "number" if is_number else "tensor", aliases=names)
    else:
        cause, refused = refused, None
        remedy = DetachUsed(name, "numpy()" if consumer == "NumPy" else "clone()")
        if consumer == "deepcopy" and not direct:
            remedy = f"copy the state_dict() instead, or replace `{name}` with a detached tensor before copying"
    made = evidence.site(tensor.made, "its history is made here", "made")
    return Finding(
        "needs-detach",
        "error",
        f"{named(name)} {'requires grad' if tensor.leaf else 'holds a graph'}, which {consumer} cannot take",
        cause,
        some(made if made and cause and made.line != cause.line and not tensor.leaf else None, refused),
        names,
        remedy,
        ("if this value is meant to reach a loss, detaching cuts its gradient: keep the computation in torch",)
        if not store
        else (),
    )


def _inference_tensor(evidence: Evidence, failure: Failure, tensor: TensorFacts) -> Finding:
    made = tensor.base_made if tensor.base_made is not None else tensor.made
    texts = [readable(name.text) for name in tensor.names]
    steps = follow(evidence.source, evidence.stack(made).frames, drops_value).steps
    store = next((step for step in steps if step.kind != "bind"), None)
    name = store.target if store else evidence.tensor_name(tensor, failure.stack)
    switch = None if made is None else cuts.switch_around(evidence, made)
    born = evidence.site(made, f"{named(name, 'it')} is made here, in inference mode", "made")
    switched = Site(switch, "inference mode is switched on here", "switched") if switch else None
    used = evidence.site(failure.stack, "training uses it here", "used")
    cause = (born if store else switched) or born or used
    return Finding(
        "needs-detach",
        "error",
        f"{named(name)} was made in inference mode, so autograd cannot use it",
        cause,
        tuple(site for site in some(switched, born, used) if site is not cause),
        gather(name, texts[:5], [step.target for step in steps]),
        NoGradForInference(name),
    )
