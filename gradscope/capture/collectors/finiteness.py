"""Notices NaN and inf cheaply, and then looks for where they were first produced.

The loss is tested before backward and the leaves' gradients after it. `NodeChecks` watches the nodes in between.
"""

from __future__ import annotations

import cmath
import math
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradscope.capture.collectors.blockages import Blockages
from gradscope.capture.collectors.node_checks import NodeChecks, Sighting
from gradscope.capture.collectors.operands import OperandScanner
from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.graphs.backward import BackwardCall, GraphWalker
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import Nonfinite, Operand
from gradscope.record.graph import Backward

THOROUGH_CALLS = 2


class _Kind(NamedTuple):
    """The record has one fact for each."""

    scaled: bool
    loss_is_bad: bool
    backpropagated: bool


class Finiteness(Collector):
    def __init__(
        self,
        context: Context,
        clock: Clock,
        walker: GraphWalker,
        scanner: OperandScanner,
        blockages: Blockages,
    ) -> None:
        self._context = context
        self._clock = clock
        self._walker = walker
        self._scanner = scanner
        self._blockages = blockages
        self._checks = NodeChecks(context, scanner, blockages)
        self._sightings: dict[BackwardCall, Sighting] = {}
        self._facts: dict[_Kind, Nonfinite] = {}
        self._streak = 0
        self._unapplied: dict[Leaf, Nonfinite] = {}  # leaves with such a gradient, until their next update
        self.weights_are_bad = False  # all that follows is then a consequence
        self._had_zero_gradient: set[Leaf] = set()
        self._watch_all_next = False

    def before_backward(self, call: BackwardCall) -> None:
        if internals.is_transformed():
            return
        if call.nested and not call.is_on_cpu:  # each reentrant checkpoint would wait for the device
            return
        sighting = self._sightings[call] = Sighting()
        call.cleanups.append(partial(self._sightings.pop, call))
        if self.weights_are_bad:
            return
        sighting.thorough = call.number <= THOROUGH_CALLS or self._watch_all_next
        self._watch_all_next = False
        chosen = self._checks.choose(call, sighting)
        if all(map(cmath.isfinite, call.losses())) or readback.all_finite(call.outputs):
            self._checks.begin(call, sighting, chosen)
            return
        sighting.loss_is_bad = True
        if not self._facts:
            call.graph()  # while it still has its saved tensors
        sighting.operands = self._checks.scan(call, call.roots, call.site)

    def after_backward(self, call: BackwardCall) -> None:
        sighting = self._sightings.get(call)
        if sighting is None:
            return
        read = call.gradient_norms()
        are_ordinary = all(read.norms) and math.isfinite(sum(read.norms))
        if are_ordinary and call.is_on_cpu and not (sighting.loss_is_bad or sighting.peaks):
            self._streak = 0
            return
        doubtful = []
        for leaf, gradient, norm in zip(read.leaves, read.gradients, read.norms, strict=True):
            if not math.isfinite(norm):
                doubtful.append((leaf, gradient))
            elif not norm and leaf is not None and not sighting.thorough:
                self._note_zero_gradient(leaf)
        self._checks.conclude(call, sighting)
        bad = []
        if self.weights_are_bad:
            bad = [leaf for leaf, _ in doubtful]
        elif doubtful:  # a norm can overflow though every element is finite
            verdicts = readback.are_finite([gradient for _, gradient in doubtful])
            bad = [leaf for (leaf, _), is_finite in zip(doubtful, verdicts, strict=True) if not is_finite]
        if bad or sighting.loss_is_bad:
            self._streak += 1
            self._note(call, sighting, [leaf for leaf in bad if leaf])
        else:
            self._streak = 0

    def after_step(self, step: OptimizerStep) -> None:
        self.weights_written(step.with_gradient, step.site)

    def weights_written(self, weights: list[Leaf], site: CallSite) -> None:
        if not self._unapplied:
            return
        facts = {leaf: self._unapplied.pop(leaf) for leaf in weights if leaf in self._unapplied}
        verdicts = readback.are_finite([leaf.value.tensor() for leaf in facts])
        for fact, is_finite in zip(facts.values(), verdicts, strict=True):
            if not is_finite:
                fact.applied = self.weights_are_bad = True

    def operands_at(self, call: BackwardCall, node: AutogradNode) -> dict[int, list[Operand]]:
        """The values around a node at which the script's own anomaly mode has stopped."""
        sighting = self._sightings.get(call)
        if sighting is None:
            return {}
        return sighting.operands or self._scanner.operands_under([node], call.nodes)

    def seen_by_script(self, site: CallSite, tensor: Tensor) -> None:
        """Test a value that the script looked at. If it is not finite, the script may never call backward on it."""
        if self._facts or internals.is_transformed():
            return
        self._context.guarded(self._test_before_backward, site, tensor)

    def _note_zero_gradient(self, leaf: Leaf) -> None:
        """Have the next call show where the gradient stops. A leaf seen only once may never be in a graph again."""
        if leaf.facts.reached != 1 and leaf not in self._had_zero_gradient:
            self._had_zero_gradient.add(leaf)
            self._watch_all_next = self._blockages.has_room()

    def _test_before_backward(self, site: CallSite, tensor: Tensor) -> None:
        with suspended():
            if internals.grad_fn_of(tensor) is None or readback.all_finite([tensor]):
                return
            call = self._walker.walk(site, Backward(site.id, self._clock.iteration, "backward"), [tensor], ())
            operands = self._checks.scan(call, call.roots, site)
            fact = Nonfinite(call.keep(), "forward", operands, backpropagated=False)
            self._add(_Kind(scaled=False, loss_is_bad=True, backpropagated=False), fact, call)

    def _note(self, call: BackwardCall, sighting: Sighting, bad: list[Leaf]) -> None:
        kind = _Kind(call.is_scaled(), sighting.loss_is_bad, backpropagated=True)
        fact = next((known for known in self._facts.values() if known.applied), self._facts.get(kind))
        if fact is None:
            phase: Any = "forward" if sighting.loss_is_bad else "backward"
            fact = Nonfinite(call.keep(), phase, sighting.operands, sighting.node, sighting.received, count=0)
            fact.parameters, fact.scaled = tuple(leaf.id for leaf in bad), kind.scaled
            self._add(kind, fact, call)
        fact.count += 1
        fact.streak = max(fact.streak, self._streak)
        if not self.weights_are_bad:
            self._unapplied.update(dict.fromkeys(bad, fact))

    def _add(self, kind: _Kind, fact: Nonfinite, call: BackwardCall) -> None:
        self._facts[kind] = fact
        fact.weights = self._scanner.nonfinite_weights(call.reached)
        self._context.record.nonfinite.append(fact)
