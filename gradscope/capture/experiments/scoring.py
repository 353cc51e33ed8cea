"""Finds the predictions, the targets and the inputs of a recorded forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradscope.capture.collectors.watching import OperationCall
from gradscope.capture.experiments.tape import Step, Value, is_continuous
from gradscope.capture.torchapi.guard import suspended
from gradscope.record.places import StackId

MOST_SCORINGS = 3
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_LOSSES = (
    *_CLASS_LOSSES, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "poisson_nll_loss", "gaussian_nll_loss", "soft_margin_loss",
    "multi_margin_loss", "multilabel_soft_margin_loss", "ctc_loss",
)  # fmt: skip
_DIFFERENCES = ("sub", "__sub__", "__rsub__")
_PRODUCTS = ("mul", "__mul__", "__rmul__")
_SELECTIONS = ("gather", "take_along_dim", "__getitem__")


@dataclass(frozen=True)
class Scoring:
    """A place where the loss compares a prediction with its target."""

    stack: StackId
    op: str
    prediction: Value
    target: Tensor | None  # None for the output of a model whose loss has no targets
    class_axis: int | None = None  # of the prediction; the target holds indices into it
    ignored: int | None = None  # a target with this value is not scored
    counted: Tensor | None = None  # of the target's shape: False where the script has masked the loss


@dataclass(frozen=True)
class Input:
    """Data on its way into the model. Token ids cannot be changed smoothly, so their embeddings stand for them."""

    value: Value
    data: Tensor  # its axes are the leading axes of `value`
    stack: StackId

    @property
    def is_tokens(self) -> bool:
        return not is_continuous(self.data)


def keep_target(step: Step, call: OperationCall) -> None:
    """Keep the target of a call that may be a loss. Nothing else on the tape has its values."""
    target = None
    if step.name in _LOSSES:
        target = call.argument(1, "target")
    elif step.name in _SELECTIONS:
        indices = [value.constant for value in step.inputs[1:] if value.constant is not None]
        target = next((index for index in reversed(indices) if index.dtype is torch.int64), None)
    elif step.name in (*_DIFFERENCES, *_PRODUCTS) and len(call.args) == len(step.inputs) == 2:
        for tensor, value, other in zip(call.args, step.inputs, step.inputs[::-1], strict=True):
            if value.from_data and not value.from_weights and other.from_weights and value.shape == other.shape:
                target = tensor
    if isinstance(target, Tensor) and target.dim():
        step.target = target.detach()
        result = call.result
        if isinstance(result, Tensor) and result.grad_fn is not None and result.shape == target.shape:
            result.grad_fn.register_prehook(partial(_note_counted, step))


def _note_counted(step: Step, gradients: Sequence[Tensor | None]) -> None:
    """However a script masks the losses of single positions, no gradient comes back for those that it drops."""
    if gradients[0] is not None:
        with suspended():
            step.counted = gradients[0] != 0


def scorings_of(loss: Value) -> list[Scoring]:
    """The comparisons that lie between the model's last layers and the loss; one for each line."""
    comparisons: list[Step] = []
    layers: list[Value] = []
    pending, seen = [loss], {loss}
    for value in pending:
        step = value.step
        if step is None or not (value.from_weights and value.from_data):
            continue
        if _is_layer(step) and len(value.shape) > 1:
            layers.append(value)
            continue
        if step.target is not None:
            comparisons.append(step)
        if step.name not in _LOSSES:
            pending += [source for source in dict.fromkeys(step.inputs) if source not in seen]
            seen.update(step.inputs)
    for names in (_LOSSES, (*_DIFFERENCES, *_SELECTIONS), _PRODUCTS):
        latest = {step.stack: step for step in sorted(comparisons, key=lambda step: step.order) if step.name in names}
        if latest:
            return [_scoring(step) for step in latest.values()][:MOST_SCORINGS]
    return [Scoring(value.step.stack, value.step.name, value, None) for value in layers[:1] if value.step]


def inputs_among(values: list[Value]) -> list[Input]:
    """The inputs in a prediction's ancestry, those with the most axes first."""
    inputs: dict[Value, Input] = {}
    for value in values:
        step = value.step
        if step is None:
            continue
        if (tokens := _tokens_of(step, value)) is not None:
            inputs[value] = Input(value, tokens, step.stack)
        for source in step.inputs:
            data = source.constant
            is_dense = data is not None and data.is_floating_point() and data.layout is torch.strided
            if data is not None and is_dense and source.from_data and not source.is_unseen and data.dim():
                inputs.setdefault(source, Input(source, data, step.stack))
    return sorted(inputs.values(), key=lambda found: -len(found.value.shape))


def _is_layer(step: Step) -> bool:
    return any(value.from_weights and not value.from_data and value.shape for value in step.inputs)


def _scoring(step: Step) -> Scoring:
    prediction = next(value for value in step.inputs if value.from_weights)
    assert step.target is not None
    class_axis = ignored = None
    if step.name in _CLASS_LOSSES and not step.target.is_floating_point():
        class_axis, ignored = 1, step.kwargs.get("ignore_index")
    elif step.name == "gather":
        class_axis = step.argument(1, "dim")
    elif step.name in _SELECTIONS:
        class_axis = -1
    return Scoring(step.stack, step.name, prediction, step.target, class_axis, ignored, step.counted)


def _tokens_of(step: Step, result: Value) -> Tensor | None:
    """The integers that a step turns into floating-point numbers: by an embedding, a lookup or a conversion."""
    if sum(value.from_data for value in step.inputs) != 1:
        return None
    tokens = next(value.constant for value in step.inputs if value.from_data)
    if tokens is None or is_continuous(tokens) or tokens.dtype is torch.bool or not tokens.dim():
        return None
    if result.shape[: tokens.dim()] != tokens.shape:
        return None
    return tokens
