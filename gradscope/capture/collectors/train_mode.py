"""Notes forward passes in train mode from which nothing is backpropagated, and what becomes of their outputs."""

from __future__ import annotations

from msgspec.structs import replace
from torch import is_grad_enabled

from gradscope import op_families as families
from gradscope import ops
from gradscope.capture.collectors.lineages import HeardCall, Lineages, Trail, followable
from gradscope.capture.collectors.mode_layers import MODE_DEPENDENT, calling_modules, dependence_of, modules_in
from gradscope.capture.collectors.switches import ByModule, Switches
from gradscope.capture.collectors.watching import NEVER, WITHOUT_GRAPH, OperationCall, OperationCollector, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.gaps import GapLog
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.model import Record
from gradscope.record.modes import TrainModePass

SENTINEL_CALLS = 2048
MOST_LATE_PASSES = 32


class OutputTrail(Trail):
    """Follows everything that derives from one forward pass."""

    def __init__(self, facts: TrainModePass, site: CallSite, layer_calls: dict[CallSite, None]) -> None:
        self.facts = facts
        self.site = site
        self.layer_calls = layer_calls  # every place from which the same layer built a graph
        self.graph_sites: set[CallSite] = set()  # where the pass's values entered a graph

    def passes_through(self, heard: HeardCall) -> bool:
        if any(tensor.requires_grad for tensor, _ in heard.outputs):
            self.graph_sites.add(heard.site)
        if self.facts.scored is None and self._is_scoring(heard):
            self.facts.scored = heard.site.id
        is_best_class = heard.op == "argmax" or (heard.op in ("max", "topk") and len(heard.outputs) == 2)
        if self.facts.predicted is None and is_best_class and not heard.site.stack.module:
            self.facts.predicted = heard.site.id
        return True

    def _is_scoring(self, heard: HeardCall) -> bool:
        """Whether the output is set against a tensor that does not come from the model, such as the labels."""
        others = [tensor for tensor, lineage in heard.inputs if not _output_trails(lineage.trails)]
        if heard.op in families.LOSSES:
            return bool(others)
        if heard.op not in ("eq", "ne", "sub") or heard.site.stack.module:
            return False
        # A mean that is subtracted has fewer elements than the output, and labels have as many.
        outputs = [tensor for tensor, lineage in heard.inputs if self in lineage.trails]
        return any(tensor.dim() > 0 and tensor.numel() == outputs[0].numel() for tensor in others)


class TrainMode(OperationCollector):
    def __init__(self, gaps: GapLog, clock: Clock, watches: Watches, switches: Switches, lineages: Lineages) -> None:
        self._gaps = gaps
        self._clock = clock
        self._switches = switches
        self._lineages = lineages
        self._layer_calls = ByModule()
        self._trails: dict[tuple[CallSite, bool], OutputTrail] = {}  # by whether gradients were enabled
        self._late_passes = 0
        # One line is heard whenever it builds no graph, for a loop that serves both to train and to evaluate.
        self._sentinel: CallSite | None = None
        self._sentinel_calls = 0
        switches.listeners.append(lambda: watches.wake(self))

    def watches(self, name: str) -> bool:
        return ops.of_call(name).name in MODE_DEPENDENT

    def after_operation(self, call: OperationCall) -> int:
        site, has_grad = call.site, is_grad_enabled()
        if site is self._sentinel and (site, has_grad) in self._trails:
            return self._next_hearing(site)
        dependence = dependence_of(ops.of_call(call.name).name, call)
        if self._clock.backward_depth or dependence is None or dependence.kind == "noise" or not dependence.is_active:
            return NEVER
        if (site, has_grad) not in self._trails:
            self._note_pass(call, has_grad, moves_statistics=dependence.kind == "statistics")
        if self._sentinel is None and has_grad:
            self._sentinel = site
        return self._next_hearing(site)

    def _next_hearing(self, site: CallSite) -> int:
        if site is self._sentinel and self._sentinel_calls < SENTINEL_CALLS:
            self._sentinel_calls += 1
            return WITHOUT_GRAPH
        return NEVER

    def snapshot(self, record: Record) -> None:
        record.train_mode_passes = []
        for (site, has_grad), trail in list(self._trails.items()):
            if trail.site is not site or (has_grad and site.walked):
                continue
            trained = [other.id for other in list(trail.layer_calls) if other.walked]
            facts = replace(
                trail.facts,
                trained=next(iter(trained), None),
                also_trained=tuple(trained[1:]),
                feeds_training=any(other.walked for other in list(trail.graph_sites)),
            )
            record.train_mode_passes.append(facts)

    def _note_pass(self, call: OperationCall, has_grad: bool, moves_statistics: bool) -> None:
        site, modules, outputs = call.site, calling_modules(call), followable([call.result])
        if not outputs or not modules or not all(map(internals.is_training, modules)):
            return  # where a layer is in train mode within a model in eval mode, the script has set it so
        layer = modules[0]
        if self._layer_calls.of(layer) is None:
            self._layer_calls.put(layer, {})
        if has_grad:
            self._layer_calls.of(layer)[site] = None
        lineage = self._lineages.of(outputs[0])
        for trail in _output_trails(lineage.trails):  # an earlier layer of this pass speaks for it
            if trail.facts.moves_statistics or not moves_statistics:
                self._trails[site, has_grad] = trail
                return
        if self._clock.iteration > 1:  # the lines that use its output may have gone unheard for a long time
            self._late_passes += 1
            if self._late_passes > MOST_LATE_PASSES:
                self._gaps.note("late-lines")
                return
            self._lineages.hear_again()
        switch = self._switches.latest(layer)
        is_switched = switch is not None and switch.order > self._clock.last_backward
        facts = TrainModePass(
            site.stack.module or type(layer).__name__,
            site.id,
            self._clock.iteration,
            moves_statistics,
            follows_train_call=is_switched,
            has_fixed_parts=not all(map(internals.is_training, modules_in(modules[-1]))),
        )
        trail = self._trails[site, has_grad] = OutputTrail(facts, site, self._layer_calls.of(layer))
        lineage.trails |= {trail}


def _output_trails(trails: frozenset[object]) -> list[OutputTrail]:
    return [trail for trail in trails if isinstance(trail, OutputTrail)]
