"""Notices NaN and inf cheaply, and then looks for where they were first produced.

The loss is tested before backward and the leaves' gradients after it. In between, only the nodes whose derivative
can be singular are watched, but for the first calls of each line, when all are.
"""

from __future__ import annotations

import cmath
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradscope.capture.collectors.blockages import Blockages
from gradscope.capture.collectors.calls import CallSummaries
from gradscope.capture.collectors.operands import OperandScanner
from gradscope.capture.collectors.protocol import Collector, OptimizerStep
from gradscope.capture.collectors.singular import nodes_to_watch
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall, GraphWalker
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import Nonfinite, Operand
from gradscope.record.graph import Backward

THOROUGH_CALLS = 2
THOROUGH_NODES = 3000
MOST_SCANS = 8  # for each line
MOST_PLANS = 256
CHECKS_OFF_CPU = 2  # of each line's constants; each one makes the device wait

NodeGradients = Sequence[Tensor | None]


class _Kind(NamedTuple):
    """The record has one fact for each."""

    scaled: bool
    loss_is_bad: bool
    backpropagated: bool


@dataclass
class _Watch:
    """What the hooks saw during one backward call."""

    thorough: bool = False
    loss_is_bad: bool = False
    node: int | None = None  # the first whose backward gave NaN or inf
    received: bool = False  # that node was itself handed one
    operands: dict[int, list[Operand]] = field(default_factory=dict)
    deferred: list[tuple[int, Tensor]] = field(default_factory=list)  # sums that are still on their device


class Finiteness(Collector):
    def __init__(
        self,
        context: Context,
        clock: Clock,
        walker: GraphWalker,
        summaries: CallSummaries,
        scanner: OperandScanner,
        blockages: Blockages,
    ) -> None:
        self._context = context
        self._clock = clock
        self._walker = walker
        self._summaries = summaries
        self._scanner = scanner
        self._blockages = blockages
        self._watches: dict[BackwardCall, _Watch] = {}
        self._plans: dict[int, list[int]] = {}  # the nodes to watch, by the graph's form
        self._facts: dict[_Kind, Nonfinite] = {}
        self._scans: Counter[CallSite] = Counter()
        self._constant_checks: Counter[CallSite] = Counter()
        self._streak = 0
        self._unapplied: dict[Leaf, Nonfinite] = {}  # leaves with such a gradient, until their next update
        self._weights_are_bad = False  # all that follows is then a consequence
        self._had_zero_gradient: set[Leaf] = set()
        self._watch_all_next = False

    def before_backward(self, call: BackwardCall) -> None:
        if internals.is_transformed():
            return
        watch = self._watches[call] = _Watch()
        call.cleanups.append(partial(self._watches.pop, call))
        if self._weights_are_bad:
            return
        if all(map(cmath.isfinite, call.losses())) or readback.all_finite(call.outputs):
            self._hook_nodes(call, watch)
            return
        watch.loss_is_bad = True
        if not self._facts:
            call.graph()  # while it still has its saved tensors
        watch.operands = self._scan(call, call.roots, call.site)

    def after_backward(self, call: BackwardCall) -> None:
        watch = self._watches.get(call)
        if watch is None:
            return
        doubtful = []
        for leaf, gradient, norm in call.gradient_norms():
            if not math.isfinite(norm):
                doubtful.append((leaf, gradient))
            elif not norm and leaf is not None and not watch.thorough and leaf not in self._had_zero_gradient:
                self._had_zero_gradient.add(leaf)
                self._watch_all_next = self._blockages.has_room()
        bad = []
        if doubtful:  # a norm can overflow though every element is finite
            verdicts = readback.are_finite([gradient for _, gradient in doubtful])
            bad = [leaf for (leaf, _), is_finite in zip(doubtful, verdicts, strict=True) if not is_finite]
        if bad or watch.loss_is_bad:
            self._streak += 1
            self._note(call, watch, [leaf for leaf in bad if leaf])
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
                fact.applied = self._weights_are_bad = True

    def operands_at(self, call: BackwardCall, node: AutogradNode) -> dict[int, list[Operand]]:
        """The values around a node at which the script's own anomaly mode has stopped."""
        watch = self._watches.get(call)
        if watch is None:
            return {}
        return watch.operands or self._scanner.operands_under([node], call.nodes)

    def seen_by_script(self, site: CallSite, tensor: Tensor) -> None:
        """Test a value that the script looked at. If it is not finite, the script may never call backward on it."""
        if self._facts or internals.is_transformed():
            return
        with suspended():
            if internals.grad_fn_of(tensor) is None or readback.all_finite([tensor]):
                return
            call = self._walker.walk(site, Backward(site.id, self._clock.iteration, "backward"), [tensor], ())
            operands = self._scan(call, call.roots, site)
            fact = Nonfinite(call.keep(), "forward", operands, backpropagated=False)
            self._add(_Kind(scaled=False, loss_is_bad=True, backpropagated=False), fact, call)

    def is_first_nonfinite(self, site: CallSite, inputs: list[Tensor], output: Tensor) -> bool:
        """Whether an operation on constants made NaN or inf out of finite numbers."""
        if not output.is_cpu:
            self._constant_checks[site] += 1
            if self._constant_checks[site] > CHECKS_OFF_CPU:
                self._context.gaps.note("nan-scans")
                return False
        if self._weights_are_bad or self._context.thread.stepping is not None or internals.is_transformed():
            return False
        with suspended():
            if all(map(cmath.isfinite, readback.sums([output]))):
                return False
            return not readback.all_finite([output]) and readback.all_finite(inputs)

    def _hook_nodes(self, call: BackwardCall, watch: _Watch) -> None:
        watch.thorough = self._summaries.count_of(call) <= THOROUGH_CALLS or self._watch_all_next
        self._watch_all_next = False
        if watch.thorough and len(call.nodes) > THOROUGH_NODES:
            self._context.gaps.note("nan-hooks")
            watch.thorough = False
        indices = range(len(call.nodes)) if watch.thorough else self._plan(call)
        for index in indices:
            if call.kinds[index] is not internals.AccumulateGrad:
                call.cleanups.append(call.nodes[index].register_hook(self._hook(call, watch, index)).remove)

    def _plan(self, call: BackwardCall) -> list[int]:
        plan = self._plans.get(call.form)
        if plan is None:
            if len(self._plans) > MOST_PLANS:
                self._plans.clear()
            plan = self._plans[call.form] = nodes_to_watch(call.nodes)
        return plan

    def _hook(self, call: BackwardCall, watch: _Watch, index: int) -> Callable[[Any, Any], None]:
        def after_node(results: NodeGradients, received: NodeGradients) -> None:
            if not torch.compiler.is_compiling() and (watch.node is None or watch.received):
                with suspended():
                    self._context.guarded(self._inspect, call, watch, index, results, received)

        return after_node

    def _inspect(
        self, call: BackwardCall, watch: _Watch, index: int, results: NodeGradients, received: NodeGradients
    ) -> None:
        on_device = readback.sums_on_device(results)
        if not watch.thorough and not all(total.is_cpu for total in on_device):
            watch.deferred += [(index, total) for total in on_device]
            return
        totals, node = readback.read(on_device), call.nodes[index]
        if not all(map(cmath.isfinite, totals)) and not readback.all_finite(results):
            was_handed_one = not readback.all_finite(received)
            if watch.node is None or not was_handed_one:
                stamp = stamp_of(node)
                watch.node, watch.received = index, was_handed_one
                watch.operands = self._scan(call, [node], stamp.site if stamp else call.site)
        elif watch.thorough and not all(totals):
            self._blockages.check(call, node, [result for result in results if result is not None], received)

    def _note(self, call: BackwardCall, watch: _Watch, bad: list[Leaf]) -> None:
        kind = _Kind(call.is_scaled(), watch.loss_is_bad, backpropagated=True)
        fact = next((known for known in self._facts.values() if known.applied), self._facts.get(kind))
        if fact is None:
            if watch.node is None:
                watch.node = _first_nonfinite(watch.deferred)
            phase: Any = "forward" if watch.loss_is_bad else "backward"
            fact = Nonfinite(call.keep(), phase, watch.operands, watch.node, watch.received, count=0)
            fact.parameters, fact.scaled = tuple(leaf.id for leaf in bad), kind.scaled
            self._add(kind, fact, call)
        fact.count += 1
        fact.streak = max(fact.streak, self._streak)
        if not self._weights_are_bad:
            self._unapplied.update(dict.fromkeys(bad, fact))

    def _add(self, kind: _Kind, fact: Nonfinite, call: BackwardCall) -> None:
        self._facts[kind] = fact
        fact.weights = self._scanner.nonfinite_weights(call.reached)
        self._context.record.nonfinite.append(fact)

    def _scan(self, call: BackwardCall, roots: list[AutogradNode], site: CallSite) -> dict[int, list[Operand]]:
        self._scans[site] += 1
        if self._scans[site] > MOST_SCANS:
            self._context.gaps.note("nan-scans")
            return {}
        return self._scanner.operands_under(roots, call.nodes)


def _first_nonfinite(deferred: list[tuple[int, Tensor]]) -> int | None:
    totals = readback.read([total for _, total in deferred])
    return next((index for (index, _), total in zip(deferred, totals, strict=True) if not cmath.isfinite(total)), None)
