"""A few numbers for each iteration, thinned so that a long run keeps a fixed amount."""

from __future__ import annotations

import math
import re
from itertools import starmap

from msgspec.structs import replace

from gradscope.capture.collectors.growth import Growth, Saving
from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.state import Leaf
from gradscope.record.flow import Norm, NormSample, rounded
from gradscope.record.model import Record
from gradscope.record.training import Sample

MOST_SAMPLES = 400
MOST_GROUPS = 12
MOST_NORM_SAMPLES = 64
MOST_LOSSES = 8  # of one iteration


class Series(Collector):
    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self._samples: list[Sample] = []
        self._unmeasured: dict[int, Saving] = {}  # by iteration, the nodes whose saved tensors had no known size yet
        self._stride = 1
        self._norm_samples: list[tuple[int, dict[Leaf, float]]] = []  # with their iterations
        self._norm_stride = 1
        self._steps = 0
        self._loss: float | None = None
        self._losses: dict[int, float | None] = {}
        self._norms: dict[Leaf, float] = {}
        self._groups: dict[str, str] = {}
        self._group_names: set[str] = set()
        self._grouped: list[Leaf] = []
        self._indices: dict[str, list[int]] = {}  # of each group's leaves in that list

    def before_backward(self, call: BackwardCall) -> None:
        if call.nested or (call.facts.kind == "grad" and call.facts.create_graph):
            return
        losses = call.losses()
        if losses and isinstance(losses[0], float):
            self._loss = losses[0] / call.loss_scale() if math.isfinite(losses[0]) else None
            if len(self._losses) < MOST_LOSSES or call.site.id in self._losses:
                self._losses[call.site.id] = self._loss

    def after_backward(self, call: BackwardCall) -> None:
        scale, read = call.loss_scale(), call.gradient_norms()
        for leaf, norm in zip(read.leaves, read.norms, strict=True):
            if leaf is not None:
                self._norms[leaf] = norm / scale

    def after_step(self, step: OptimizerStep) -> None:
        if step.facts.steps > self._steps:
            self._steps = step.facts.steps

    def iteration_ended(self, iteration: int) -> None:
        if (iteration - 1) % self._stride == 0:
            self._samples.append(self._sample(iteration, *self._growth.at_iteration_end))
            if len(self._samples) > MOST_SAMPLES:
                self._samples, self._stride = self._samples[::2], self._stride * 2
                self._unmeasured = {sample.iteration: self._unmeasured[sample.iteration] for sample in self._samples}
        if (iteration - 1) % self._norm_stride == 0:
            self._norm_samples.append((iteration, self._norms))
            if len(self._norm_samples) > MOST_NORM_SAMPLES:
                self._norm_samples, self._norm_stride = self._norm_samples[::2], self._norm_stride * 2
        self._loss, self._losses, self._norms = None, {}, {}

    def iterations_merged(self) -> None:
        self._samples, self._stride = [], 1
        self._norm_samples, self._norm_stride = [], 1

    def snapshot(self, record: Record) -> None:
        if not record.iterations:
            return
        record.samples = list(map(self._finished, self._samples))
        record.norm_samples = list(starmap(_norm_sample, self._norm_samples))
        if self._norms:
            record.norm_samples.append(_norm_sample(record.iterations, self._norms))
        if self._samples and self._samples[-1].iteration == record.iterations:
            return
        if self._norms or self._loss is not None or not self._samples:
            latest = self._sample(record.iterations, *self._growth.live())
            record.samples.append(self._finished(latest))

    def _finished(self, sample: Sample) -> Sample:
        """A leak's graphs are first measured when it is suspected, several iterations after it began."""
        held_bytes = sample.held_bytes + _saved_bytes(self._unmeasured[sample.iteration])
        return replace(sample, held_bytes=held_bytes, gradient_norms=_rounded(sample.gradient_norms))

    def _sample(self, iteration: int, live_nodes: int, saving: Saving) -> Sample:
        held_bytes, self._unmeasured[iteration] = 0, saving
        if saving:
            held_bytes = _saved_bytes(saving)
            self._unmeasured[iteration] = {site: count for site, count in saving.items() if not site.bytes_per_node}
        leaves, values = list(self._norms), list(self._norms.values())
        if leaves != self._grouped or iteration.bit_count() == 1:  # a leaf may be renamed
            self._regroup(leaves)
        norms: dict[str, float | None] = {}
        for group, indices in self._indices.items():
            norms[group] = math.hypot(*map(values.__getitem__, indices))
        return Sample(iteration, live_nodes, held_bytes, self._loss, norms, self._losses.copy(), self._steps)

    def _regroup(self, leaves: list[Leaf]) -> None:
        self._grouped, self._indices = leaves, {}
        for index, leaf in enumerate(leaves):
            if leaf.facts.declared or leaf.facts.optimizers or leaf.facts.instances == 1:
                self._indices.setdefault(self._group_of(leaf.facts.name), []).append(index)

    def _group_of(self, name: str) -> str:
        """A model's child, such as `model.encoder`, or its first numbered block."""
        if name not in self._groups:
            owner = name.rpartition(".")[0] or name or "unnamed"
            block = re.match(r".*?(\.\d+|\[\d+\])", owner)
            group = block[0] if block else ".".join(owner.split(".")[:2])
            if group not in self._group_names and len(self._group_names) >= MOST_GROUPS:
                group = "others"
            self._groups[name] = group
            self._group_names.add(group)
        return self._groups[name]


def _rounded(norms: dict[str, Norm]) -> dict[str, Norm]:
    """Rounding is slow, and so waits until the record is taken."""
    return {key: None if norm is None else rounded(norm) for key, norm in norms.items()}


def _norm_sample(iteration: int, norms: dict[Leaf, float]) -> NormSample:
    return NormSample(iteration, {leaf.id: rounded(norm) for leaf, norm in list(norms.items())})


def _saved_bytes(saving: Saving) -> int:
    return sum(count * site.bytes_per_node for site, count in saving.items())
