"""Works out whether an operation's result holds probabilities, log-probabilities or logits."""

from __future__ import annotations

from dataclasses import replace

from torch.nn import Parameter

from gradscope import op_families as families
from gradscope.capture.collectors.lineages import HeardCall
from gradscope.capture.leaves.lineage import Scaled
from gradscope.record.loss_inputs import Scale

_PRODUCERS: dict[str, Scale] = {
    "softmax": "probabilities",
    "special_softmax": "probabilities",
    "sigmoid": "probabilities",
    "special_expit": "probabilities",
    "log_softmax": "log-probabilities",
    "special_log_softmax": "log-probabilities",
}
_KEEP_AXES = families.COPIES | families.CLAMPS | families.DROPOUTS
_MOVE_AXES = (
    families.RESHAPES
    | families.TRANSPOSES
    | families.SELECTIONS
    | {
        "broadcast_tensors",
        "gather",
        "masked_select",
        "masked_fill",
        "pad",
        "pack_padded_sequence",
        "pad_packed_sequence",
    }
)
_KEEP_LOGITS = frozenset(
    {"relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "batch_norm", "layer_norm", "sum", "max", "amax"}
    | {"max_pool1d", "max_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d", "pixel_shuffle"}
)
_PRODUCTS = ("mul", "rmul", "imul")
_EMPTY_BUFFERS = ("zeros", "empty", "new_zeros", "new_empty", "zeros_like", "empty_like")


def scale_of_result(heard: HeardCall) -> Scaled | None:
    """None where the operation does not show it."""
    op, site = heard.op, heard.site
    if not heard.inputs:
        return None
    if op in _PRODUCERS:
        return Scaled(_PRODUCERS[op], op.removeprefix("special_").replace("expit", "sigmoid"), site, axis_of(heard))
    if op in families.LAYERS:
        return Scaled("logits", op, site)
    if op in families.MATRIX_PRODUCTS:
        return _of_matrix_product(heard)
    if op in families.JOINS:
        return _of_parts(heard)
    if op == "setitem":
        return _of_filled_buffer(heard)
    if op in ("add", "sub", "div", *_PRODUCTS):
        return _of_arithmetic(heard)
    scaled = heard.inputs[0][1].scaled
    return _passed_on(heard, scaled) if scaled else None


def axis_of(heard: HeardCall) -> int | None:
    """The `dim` of a softmax or the like, counted from the end."""
    dim = heard.call.argument(1, "dim")
    if type(dim) is not int:
        return None
    return dim - heard.inputs[0][0].dim() if dim >= 0 else dim


def _passed_on(heard: HeardCall, scaled: Scaled) -> Scaled | None:
    op = heard.op
    if op == "broadcast_tensors" and len(heard.inputs) > 1:
        return None
    if op in _KEEP_AXES:
        return replace(scaled, is_changed=scaled.is_changed or op not in families.COPIES)
    if op in _MOVE_AXES:
        return replace(scaled, axis=None)
    is_mixture = op == "sum" and heard.inputs[0][1].made_by in _PRODUCTS and scaled.op == "softmax"
    if op in families.AVERAGES or is_mixture or (op in _KEEP_LOGITS and scaled.scale == "logits"):
        return replace(scaled, axis=None, is_changed=True)
    if op == "exp" and scaled.scale == "log-probabilities":
        return Scaled("probabilities", "exp", heard.site, scaled.axis)
    if op == "log" and scaled.scale == "probabilities":
        return Scaled("log-probabilities", "log", heard.site, scaled.axis)
    return None


def _of_arithmetic(heard: HeardCall) -> Scaled | None:
    lineages = [lineage for _, lineage in heard.inputs]
    if len(lineages) == 1:
        return _with_number(heard, lineages[0].scaled)
    if heard.op == "div" and lineages[0].made_by == "exp" and lineages[1].sum_of is lineages[0].source:
        return Scaled("probabilities", "softmax", heard.site)  # written by hand
    first, second = lineages[0].scaled, lineages[1].scaled
    if first is None or heard.op in ("sub", "div"):
        return None
    if first.op == "softmax" and second and second.op == "softmax":  # an ensemble, or a mixture's terms
        return replace(first, is_changed=True)
    has_bias = isinstance(heard.inputs[1][0], Parameter)
    if first.scale == "logits" and heard.op == "add" and (has_bias or (second and second.scale == "logits")):
        return first
    return None


def _with_number(heard: HeardCall, scaled: Scaled | None) -> Scaled | None:
    """Probabilities that are stretched can serve as bounded logits. A shift or a temperature does not help them."""
    number = next((argument for argument in heard.call.args if type(argument) in (int, float)), None)
    if scaled is None or number is None or "rdiv" in heard.call.name or "rtruediv" in heard.call.name:
        return None
    if scaled.scale == "logits":
        return scaled
    if scaled.scale == "log-probabilities" or number <= 0:
        return None
    if (heard.op in _PRODUCTS and number > 1) or (heard.op == "div" and number < 1):
        return None
    return replace(scaled, is_changed=True)


def _of_matrix_product(heard: HeardCall) -> Scaled | None:
    scales = [lineage.scaled for _, lineage in heard.inputs]
    if scales[0] and all(scaled and scaled.op == "softmax" for scaled in scales):
        return replace(scales[0], axis=None, is_changed=True)
    last = heard.inputs[-1][0]
    if isinstance(last, Parameter) or (scales[-1] and scales[-1].scale == "logits"):
        return Scaled("logits", heard.op, heard.site)
    return None


def _of_parts(heard: HeardCall) -> Scaled | None:
    """The scale that all the parts share. Those from late calls of a long loop were not heard, and do not count."""
    scales = [lineage.scaled for _, lineage in heard.inputs if lineage.made_by or lineage.shaped_at is None]
    first = scales[0] if scales else None
    if first and all(scaled and scaled.scale == first.scale for scaled in scales):
        return replace(first, axis=None)
    return None


def _of_filled_buffer(heard: HeardCall) -> Scaled | None:
    """`outputs[step] = values`, where `outputs` was empty or holds earlier values of the same scale."""
    buffer, values = heard.inputs[0][1], heard.lineage_of(heard.call.args[-1])
    if values is None or values.scaled is None:
        return None
    is_empty = buffer.made_by in _EMPTY_BUFFERS
    if is_empty or (buffer.scaled and buffer.scaled.scale == values.scaled.scale):
        return replace(values.scaled, axis=None)
    return None
