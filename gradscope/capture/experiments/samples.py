"""Changes one sample of a batch, and then all the others. No prediction may respond to both changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from gradscope import ops
from gradscope.capture.experiments.replay import ROUNDING, Change, Replay, differs
from gradscope.capture.experiments.scoring import Input, Scoring
from gradscope.capture.experiments.tape import Value, ancestry
from gradscope.record.experiments import AxisEvidence, AxisTest, Passage, SampleTest
from gradscope.record.graph import Shape


@dataclass(frozen=True)
class _Spread:
    """Where the change of one sample has arrived in one tensor."""

    is_mixed: bool  # an element also depends on the other samples
    confined_on: tuple[int, ...]  # the axes of the batch's size on which it stays at that sample's index
    is_tiled: bool  # the first axis holds whole batches one after another, and it stays at that index in each

    @property
    def is_confined(self) -> bool:
        return bool(self.confined_on)


def sample_axes(
    source: Input, scoring: Scoring, time_axis: int | None, batch_sizes: Mapping[int, AxisEvidence], replay: Replay
) -> tuple[list[int], AxisEvidence]:
    """The axes of an input that may hold its samples, by the best evidence that there is."""
    shape = tuple(source.data.shape)
    leading = range(min(2, len(source.value.shape) - 1, len(shape)))
    axes = [axis for axis in leading if axis != time_axis and _varies(source.data, axis)]
    if time_axis is not None and source.is_tokens and len(shape) == 2:
        return axes, "sequence"
    if drawn := [axis for axis in axes if shape[axis] in batch_sizes]:
        return drawn, batch_sizes[shape[drawn[0]]]
    if scoring.target is not None:
        shared = [axis for axis in axes if _is_shared(shape, axis, tuple(scoring.target.shape))]
        if shared:
            return shared, "targets"
    if len(shape) == 4 and 0 in axes and replay.has_step("conv2d"):
        return [0], "convolution"
    return [], "targets"


def measure_samples(
    replay: Replay, scoring: Scoring, source: Input, axes: list[int], evidence: AxisEvidence, iteration: int
) -> SampleTest:
    """The test has no axes if the predictions do not respond to this input."""
    test = SampleTest(scoring.stack, iteration, tuple(source.data.shape), evidence, [], replay.has_step("batch_norm"))
    for axis in axes:
        found = _test_axis(replay, source, axis)
        if found is None:
            continue
        if found.mixing is None:
            replay.require_whole()
            test.axes = [found]
            break
        test.axes.append(found)
    return test


def _varies(data: Tensor, axis: int) -> bool:
    """An initial state, or a table of positions, is the same for every sample."""
    if data.dim() == 1 and not data.is_floating_point() and bool((data.diff() == 1).all()):
        return False
    return data.shape[axis] > 1 and bool((data != data.narrow(axis, 0, 1)).any())


def _is_shared(shape: Shape, axis: int, target: Shape) -> bool:
    if shape[axis] in target[:2]:
        return True
    return len(shape) > 1 and target[0] == shape[0] * shape[1]  # the target was flattened


def _test_axis(replay: Replay, source: Input, axis: int) -> AxisTest | None:
    size = source.data.shape[axis]
    chosen = size // 2  # the first sample of a transposed RNN depends on no other
    changes = [Change(axis, [chosen]), Change(axis, [index for index in range(size) if index != chosen])]
    predictions = replay.run(source.value, changes, fix_batch_norm=True)
    if axis == 0:
        predictions = [_unflattened(prediction, source) for prediction in predictions]
    outcome = _spread(predictions, size, chosen, ROUNDING)
    del predictions
    if outcome is None:
        return None
    if not outcome.is_mixed and (outcome.is_confined or not _may_be_scrambled(replay, size)):
        return AxisTest(axis, arrives_on=outcome.confined_on)

    spreads: dict[Value, _Spread] = {}

    def watch(value: Value, tensors: list[Tensor]) -> None:
        if spread := _spread(tensors, size, chosen, ROUNDING / 3):
            spreads[value] = spread

    replay.follow(source.value, changes, watch, fix_batch_norm=True)
    if not outcome.is_mixed:
        return AxisTest(axis, _scrambling(replay.result, spreads, size))
    return AxisTest(axis, _first_mixing(replay.result, spreads, size))


def _unflattened(prediction: Tensor, source: Input) -> Tensor:
    """Give the samples their axis again, if the loss has merged it with that of the positions."""
    if source.data.dim() < 2 or not prediction.dim():
        return prediction
    samples, positions = source.data.shape[:2]
    if len(prediction) in (samples * positions, samples * (positions - 1)) and len(prediction) > samples:
        return prediction.reshape(samples, -1, *prediction.shape[1:])
    return prediction


def _first_mixing(value: Value, spreads: dict[Value, _Spread], size: int) -> Passage:
    while mixed := [origin for origin in _reached_inputs(value, spreads) if spreads[origin].is_mixed]:
        value = mixed[0]
    reached = _reached_inputs(value, spreads)
    for origin in reached:
        if passage := _scrambling(origin, spreads, size):
            return passage
    assert value.step is not None
    passage = Passage(value.step.stack, value.step.name, reached[0].shape if reached else (), value.shape)
    passage.on_pairs = passage.input_shape == (size, size) and any(_is_pairing(one, size) for one in ancestry(reached))
    return passage


def _is_pairing(value: Value, size: int) -> bool:
    """Whether both axes of a square come from data. Those of logits can be equal by chance."""
    if value.step is None or value.shape != (size, size):
        return False
    return sum(source.from_data and source.shape != value.shape for source in value.step.inputs) > 1


def _spread(tensors: list[Tensor], size: int, chosen: int, tolerance: float) -> _Spread | None:
    original, with_one, with_others = tensors
    changed = differs(original, with_one, tolerance)
    total = int(changed.sum())
    if not total:
        return None
    is_mixed = bool((changed & differs(original, with_others, tolerance)).any())
    axes = [axis for axis, length in enumerate(changed.shape) if length == size]
    confined_on = tuple(axis for axis in axes if int(changed.select(axis, chosen).sum()) == total)
    has_batches = bool(changed.dim()) and len(changed) > size and len(changed) % size == 0
    return _Spread(is_mixed, confined_on, has_batches and int(changed[chosen::size].sum()) == total)


def _reached_inputs(value: Value, spreads: dict[Value, _Spread]) -> list[Value]:
    """The inputs of a value's operation that the change has reached, oldest first."""
    if value.step is None:
        return []
    reached = [source for source in (*value.step.inputs, *value.step.after) if source in spreads]
    return sorted(reached, key=lambda source: source.order)


def _may_be_scrambled(replay: Replay, size: int) -> bool:
    """Whether a reshape makes an axis of the batch's size. One that only flattens the predictions does not."""
    return any(_is_reshape(value) and size in value.shape[:2] for value in replay.values)


def _scrambling(value: Value, spreads: dict[Value, _Spread], size: int) -> Passage | None:
    """The reshape before this value that gave the samples an axis on which they do not lie."""
    path = []
    while value in spreads and not spreads[value].is_confined and (reached := _reached_inputs(value, spreads)):
        path.append(value)
        value = reached[0]
    if not path or not _is_reshape(path[-1]):
        return _wrong_split(path[::-1], spreads, size)
    for result in reversed(path):
        is_swap = result.shape[:2] == value.shape[:2][::-1] or sorted(result.shape) == sorted(value.shape)
        claims_axis = result.shape[:-1].count(size) == 1 and (result.shape[0] == size or is_swap)
        if result.step is not None and _is_reshape(result) and claims_axis:
            return Passage(result.step.stack, result.step.name, value.shape, result.shape)
    return None


def _wrong_split(path: list[Value], spreads: dict[Value, _Spread], size: int) -> Passage | None:
    """A reshape that splits whole batches, laid end to end, as if each sample's rows were adjacent."""
    for source, result in pairwise(path):
        if not spreads[source].is_tiled or source.shape[0] == size * size:  # a square has both orders
            break
        claims_axis = result.shape[:1] == (size,) and result.shape[:-1].count(size) == 1
        if result.step is not None and path[0].step is not None and _is_reshape(result) and claims_axis:
            passage = Passage(result.step.stack, result.step.name, source.shape, result.shape)
            passage.tiled_by = path[0].step.stack, path[0].step.name
            return passage
    return None


def _is_reshape(value: Value) -> bool:
    return value.step is not None and value.step.name in ops.RESHAPES
