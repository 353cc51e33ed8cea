"""A few numbers for each iteration, thinned so that a long run keeps a fixed amount."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from gradscope.record.training import Sample

if TYPE_CHECKING:
    from gradscope.capture.graphs.backward import BackwardCall
    from gradscope.capture.leaves.registry import Leaf

MOST_SAMPLES = 400
MOST_GROUPS = 12


class Series:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._stride = 1
        self._loss: float | None = None
        self._norms: dict[Leaf, float] = {}
        self._groups: dict[str, str] = {}
        self._grouped: list[Leaf] = []
        self._places: dict[str, list[int]] = {}  # of each group's leaves in that list

    def note_loss(self, value: complex, current: BackwardCall) -> None:
        if isinstance(value, float) and (current.call.kind == "backward" or not current.call.create_graph):
            self._loss = value if math.isfinite(value) else None

    def note_norms(self, norms: dict[Leaf, float]) -> None:
        self._norms.update(norms)

    def restart(self) -> None:
        self._samples, self._stride = [], 1

    def close(self, iteration: int, live_nodes: int, held_bytes: int) -> None:
        if (iteration - 1) % self._stride == 0:
            self._samples.append(self._sample(iteration, live_nodes, held_bytes))
            if len(self._samples) > MOST_SAMPLES:
                self._samples, self._stride = self._samples[::2], self._stride * 2
        self._loss, self._norms = None, {}

    def so_far(self, iteration: int, live_nodes: int, held_bytes: int) -> list[Sample]:
        is_open = self._norms or self._loss is not None or not self._samples
        closed = bool(self._samples) and self._samples[-1].iteration == iteration
        return self._samples + [self._sample(iteration, live_nodes, held_bytes)] * bool(is_open and not closed)

    def _sample(self, iteration: int, live_nodes: int, held_bytes: int) -> Sample:
        leaves, values = list(self._norms), list(self._norms.values())
        if leaves != self._grouped or iteration & (iteration - 1) == 0:  # a leaf may be renamed
            self._grouped, self._places = leaves, {}
            for place, leaf in enumerate(leaves):
                if leaf.facts.declared or leaf.facts.optimizers or leaf.facts.instances == 1:
                    self._places.setdefault(self._group_of(leaf.facts.name), []).append(place)
        norms: dict[str, float | None] = {}
        for group, places in self._places.items():
            norm = math.hypot(*map(values.__getitem__, places))
            norms[group] = float(f"{norm:.4g}") if math.isfinite(norm) else None
        return Sample(iteration, live_nodes, held_bytes, self._loss, norms)

    def _group_of(self, name: str) -> str:
        """A model's child, such as `model.encoder`, or its first numbered block."""
        if name not in self._groups:
            owner = name.rpartition(".")[0] or name or "unnamed"
            block = re.match(r".*?(\.\d+|\[\d+\])", owner)
            group = block[0] if block else ".".join(owner.split(".")[:2])
            known = set(self._groups.values())
            self._groups[name] = group if group in known or len(known) < MOST_GROUPS else "others"
        return self._groups[name]
