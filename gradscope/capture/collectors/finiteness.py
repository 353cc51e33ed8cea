"""Notices NaN and inf cheaply, and then looks for where they began.

The loss is tested before backward and the leaves' gradients after it. In between, only the nodes whose derivative
can be singular are watched, but for the first calls of each line, when all are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradscope.capture.collectors.operands import is_finite, operands_under, spoiled_weights, total_of
from gradscope.capture.collectors.singular import nodes_to_watch
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.registry import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import leaves_under
from gradscope.record.facts import Blockage, Nonfinite, Operand
from gradscope.record.graph import Backward

if TYPE_CHECKING:
    from gradscope.capture.session import Session

THOROUGH_CALLS = 2
THOROUGH_NODES = 3000
MOST_BLOCKAGES = 32
MOST_SCANS = 8
CHECKS_OFF_CPU = 2  # each one makes the device wait


@dataclass
class Watch:
    """What the hooks saw during one backward call."""

    thorough: bool = False
    loss_is_bad: bool = False
    handles: list[Any] = field(default_factory=list)
    node: int | None = None
    received: bool = False
    operands: dict[int, list[Operand]] = field(default_factory=dict)
    deferred: list[tuple[int, Tensor]] = field(default_factory=list)


class Finiteness:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._plans: dict[int, list[int]] = {}
        self._facts: dict[tuple[bool, bool, bool], Nonfinite] = {}
        self._scans: dict[int, int] = {}
        self._streak = 0
        self._suspects: dict[Leaf, Nonfinite] = {}
        self._settled = False  # weights are spoiled: all that follows is a consequence
        self._starved: set[int] = set()
        self._look_closely = False
        self._constant_checks: dict[CallSite, int] = {}

    def before_backward(self, current: BackwardCall, calls_of_line: int) -> None:
        if internals.is_transformed():
            return
        watch = current.watch = Watch()
        totals = [total_of(output) for output in current.outputs if isinstance(output, Tensor)]
        values = [total.item() for total in totals if total is not None]
        if values and not current.nested:
            self._session.series.note_loss(values[0], current)
        if self._settled:
            return
        if not all(map(_finite, values)) and not all(is_finite(one) for one in current.outputs):
            watch.loss_is_bad = True
            if not self._facts:
                current.graph()  # while it still has its saved tensors
            watch.operands = self._scan(current, current.roots, current.site)
            return
        wanted = calls_of_line <= THOROUGH_CALLS or self._look_closely
        watch.thorough = wanted and len(current.nodes) <= THOROUGH_NODES
        self._look_closely = False
        plan = self._plans.get(current.form)
        if plan is None:
            if len(self._plans) > 256:
                self._plans.clear()
            plan = self._plans[current.form] = nodes_to_watch(current.nodes)
        for index in range(len(current.nodes)) if watch.thorough else plan:
            if current.kinds[index] is not internals.AccumulateGrad:
                watch.handles.append(current.nodes[index].register_hook(self._hook(current, watch, index)))

    def unhook(self, current: BackwardCall) -> None:
        while current.watch and current.watch.handles:
            current.watch.handles.pop().remove()

    def after_backward(self, current: BackwardCall, gradients: list[tuple[Leaf | None, Tensor]]) -> None:
        watch = current.watch
        if watch is None:
            return
        stored = current.call.kind == "backward"  # what `autograd.grad` returns may be batched
        pairs = [
            (leaf, values)
            for leaf, one in gradients
            if (values := _values_of(leaf if stored else None, one)) is not None
        ]
        spoiled: list[Leaf | None] = []
        norms = {}
        for (leaf, values), norm in zip(pairs, internals.norms([values for _, values in pairs]), strict=True):
            finite = math.isfinite(norm)
            if not finite and not is_finite(values):
                spoiled.append(leaf)
            if leaf is not None:
                facts, norms[leaf] = leaf.facts, norm
                facts.last_norm = norm if finite else None
                if not finite:
                    facts.was_nonfinite = True
                elif norm > facts.peak_norm:
                    facts.peak_norm = norm
                elif not norm and not watch.thorough and leaf.id not in self._starved:
                    self._starved.add(leaf.id)
                    self._look_closely = len(self._session.record.blockages) < MOST_BLOCKAGES
        self._session.series.note_norms(norms)
        self._streak = self._streak + 1 if spoiled or watch.loss_is_bad else 0
        if self._streak:
            self._note(current, watch, [leaf for leaf in spoiled if leaf])

    def note_updates(self, leaves: list[Leaf]) -> None:
        for leaf in leaves if self._suspects else ():
            fact = self._suspects.pop(leaf, None)
            if fact is not None and (tensor := leaf.value.tensor()) is not None:
                with internals.unobserved():
                    if not is_finite(tensor):
                        fact.applied = self._settled = True

    def seen_by_script(self, site: CallSite, tensor: Tensor) -> None:
        """The script looked at a value with history. If it is bad, the script may never call backward on it."""
        key = (False, True, False)
        if self._facts or internals.is_transformed():
            return
        with internals.unobserved():
            if internals.history_of(tensor) is None or is_finite(tensor):
                return
            call = Backward(site.id, self._session.clock.iteration, "backward")
            current = BackwardCall(self._session, site, call, [tensor], ())
            operands = self._scan(current, current.roots, site)
            self._facts[key] = Nonfinite(current.kept(), "forward", operands, backpropagated=False)
            self._facts[key].weights = spoiled_weights(self._session, current.reached)
            self._session.record.nonfinite.append(self._facts[key])

    def check_constant(self, op: str, site: CallSite, inputs: list[Tensor], output: Tensor) -> int:
        """The bit of a new mark, if this operation made NaN or inf out of finite numbers."""
        if not output.is_cpu:
            self._constant_checks[site] = self._constant_checks.get(site, 0) + 1
            if self._constant_checks[site] > CHECKS_OFF_CPU:
                return 0
        if self._settled or self._session.thread.stepping is not None or internals.is_transformed():
            return 0
        with internals.unobserved():
            if is_finite(output) or not all(map(is_finite, inputs)):
                return 0
        index = self._session.cuts.occur("nonfinite", op, site)
        return 1 << index if index >= 0 else 0

    def _note(self, current: BackwardCall, watch: Watch, spoiled: list[Leaf]) -> None:
        key = current.is_scaled(), watch.loss_is_bad, True
        fact = next((old for old in self._facts.values() if old.applied), None) or self._facts.get(key)
        if fact is None:
            if watch.node is None:
                watch.node = next((index for index, total in watch.deferred if not _finite(total.item())), None)
            phase: Any = "forward" if watch.loss_is_bad else "backward"
            fact = self._facts[key] = Nonfinite(current.kept(), phase, watch.operands, watch.node, watch.received)
            fact.parameters, fact.scaled, fact.count = tuple(leaf.id for leaf in spoiled), key[0], 0
            fact.weights = spoiled_weights(self._session, current.reached)
            self._session.record.nonfinite.append(fact)
        fact.count += 1
        fact.streak = max(fact.streak, self._streak)
        if not self._settled:
            self._suspects.update(dict.fromkeys(spoiled, fact))

    def _scan(self, current: BackwardCall, roots: list[Any], site: CallSite) -> dict[int, list[Operand]]:
        self._scans[site.id] = self._scans.get(site.id, 0) + 1
        return operands_under(self._session, roots, current.nodes) if self._scans[site.id] <= MOST_SCANS else {}

    def _hook(self, current: BackwardCall, watch: Watch, index: int) -> Any:
        def after_node(results: tuple[Tensor | None, ...], received: tuple[Tensor | None, ...]) -> None:
            if not torch.compiler.is_compiling() and (watch.node is None or watch.received):
                with internals.unobserved():
                    self._session.guarded(self._inspect, current, watch, index, results, received)

        return after_node

    def _inspect(self, current: BackwardCall, watch: Watch, index: int, results: Any, received: Any) -> None:
        results = [one for one in results if one is not None]
        totals = [total for one in results if (total := total_of(one)) is not None]
        if not watch.thorough and not all(total.is_cpu for total in totals):
            watch.deferred += [(index, total) for total in totals]
            return
        values = [total.item() for total in totals]
        if not all(map(_finite, values)) and not all(map(is_finite, results)):
            handed = not all(is_finite(one) for one in received if one is not None)
            if watch.node is None or not handed:
                node = current.nodes[index]
                stamp = stamp_of(node)
                watch.node, watch.received = index, handed
                watch.operands = self._scan(current, [node], stamp.site if stamp else current.site)
        elif watch.thorough and values and not all(values):
            self._check_blockage(current, index, results, received)

    def _check_blockage(self, current: BackwardCall, index: int, results: list[Tensor], received: Any) -> None:
        def is_zero(tensor: Tensor | None) -> bool:
            return tensor is None or ((values := internals.readable(tensor)) is not None and not values.any())

        session, node = self._session, current.nodes[index]
        blockages, stamp = session.record.blockages, stamp_of(node)
        if stamp is None or len(blockages) >= MOST_BLOCKAGES or any(old.stack == stamp.site.id for old in blockages):
            return
        children = [child for child, _ in node.next_functions if child is not None]
        starved = [child for child, one in zip(children, results, strict=False) if is_zero(one)]
        if starved and len(children) == len(results) and not all(map(is_zero, received)):
            behind = {session.leaves.of(one).id for child in starved for one in leaves_under(child, THOROUGH_NODES)}
            blockages.append(
                Blockage(type(node).__name__, stamp.site.id, current.call.iteration, tuple(sorted(behind)))
            )


def _values_of(leaf: Leaf | None, gradient: Tensor) -> Tensor | None:
    if leaf and leaf.has_plain_gradients and gradient.is_cpu and not (gradient.requires_grad or gradient.is_sparse):
        return gradient
    values = internals.readable(gradient)
    if values is None or not values.numel():
        return None
    if leaf is not None:
        leaf.has_plain_gradients = values is gradient and leaf.facts.instances == 1
    return values


def _finite(number: complex) -> bool:
    return math.isfinite(abs(number))
