"""Notes what runs in eval mode that belongs to train mode: updates of the weights, and dropout."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from gradscope import op_families as families
from gradscope import ops
from gradscope.capture.collectors.lineages import followable
from gradscope.capture.collectors.mode_layers import (
    MODE_DEPENDENT,
    RECURRENT,
    calling_modules,
    dependence_of,
    modules_in,
)
from gradscope.capture.collectors.protocol import OptimizerStep
from gradscope.capture.collectors.switches import ByModule, Switch, Switches
from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector, Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.state import Leaf
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.model import Record
from gradscope.record.modes import ActiveDropout, EvalModeTraining

MOST_CALLS = 64  # of one line after a switch, while it waits for the line to run with gradients
_LAYERS = families.LAYERS | families.MATRIX_PRODUCTS | RECURRENT | {"batch_norm", "multi_head_attention_forward"}


@dataclass(eq=False)
class _Pass:
    """A layer's call in eval mode."""

    site: CallSite
    has_graph: bool
    walked: int  # the site's count of backpropagated nodes at that time
    order: int
    model: str

    @property
    def is_backpropagated(self) -> bool:
        return self.has_graph and self.site.walked > self.walked


class EvalMode(OperationCollector):
    hears_routine = False

    def __init__(self, clock: Clock, watches: Watches, switches: Switches, naming: Naming) -> None:
        self._clock = clock
        self._switches = switches
        self._naming = naming
        self._dependent = ByModule()  # each one's name, and how it depends on the mode
        self._train_mode_calls: set[tuple[CallSite, bool]] = set()  # with whether they built a graph
        self._waiting: dict[CallSite, int] = {}
        self._candidates: dict[Switch, None] = {}  # to eval mode, under which a graph was built
        self._backpropagated: list[tuple[Switch, _Pass]] = []  # since the last update
        self._trainings: dict[CallSite, EvalModeTraining] = {}
        self._dropouts: dict[CallSite, ActiveDropout] = {}
        switches.listeners += [lambda: watches.wake(self), self._waiting.clear]

    def watches(self, name: str) -> bool:
        return ops.of_call(name).name in MODE_DEPENDENT | _LAYERS

    def after_operation(self, call: OperationCall) -> int:
        op, modules = ops.of_call(call.name).name, calling_modules(call)
        if not modules or self._clock.backward_depth:
            return NEVER
        dependence = dependence_of(op, call) if op in MODE_DEPENDENT else None
        if dependence is not None:
            name = self._name(modules[0], call)
            if dependence.is_active and dependence.kind == "dropout":
                self._note_dropout(op, call, modules)
            if internals.is_training(modules[0]) or not dependence.is_active:
                self._dependent.put(modules[0], (name, dependence.kind))
        if op not in _LAYERS:
            return NEVER
        has_graph = any(tensor.requires_grad for tensor in followable([call.result]))
        if internals.is_training(modules[0]):
            self._train_mode_calls.add((call.site, has_graph))
            return NEVER
        return self._note_pass(call, modules[0], has_graph)

    def after_backward(self, call: BackwardCall) -> None:
        for switch in self._candidates:
            trained = next((found for found in switch.passes if found.is_backpropagated), None)
            if trained is not None:
                self._backpropagated.append((switch, trained))
        self._candidates.clear()

    def before_step(self, step: OptimizerStep) -> None:
        if self._backpropagated:
            self._note_update(step.with_gradient)

    def weights_written(self, weights: list[Leaf], site: CallSite) -> None:
        if self._backpropagated:
            self._note_update([leaf for leaf in weights if leaf.facts.gradients])

    def after_step(self, step: OptimizerStep) -> None:
        self._backpropagated = [entry for entry in self._backpropagated if self._is_in_force(entry[0])][-MOST_CALLS:]
        self.hear_routine(bool(self._candidates or self._backpropagated))

    def snapshot(self, record: Record) -> None:
        record.has_mode_dependent_layers = bool(self._dependent or self._dropouts)
        record.eval_mode_trainings = list(self._trainings.values())
        record.active_dropouts = list(self._dropouts.values())

    def _name(self, module: Module, call: OperationCall) -> str:
        return self._naming.of_module(module, call.caller) if call.caller else type(module).__name__

    def _note_dropout(self, op: str, call: OperationCall, modules: list[Module]) -> None:
        owner = modules[0]
        is_layer = not call.site.direct and call.site.stack.library == "torch.nn.modules.dropout"
        if is_layer:
            if len(modules) < 2 or self._switches.latest(owner) is not None:
                return  # the script has chosen this layer's mode
            owner = modules[1]
        if not internals.is_training(owner) and call.site not in self._dropouts:
            switch = self._switches.latest(owner)
            switched = switch.site.id if switch else None
            name, iteration = self._name(owner, call), self._clock.iteration
            self._dropouts[call.site] = ActiveDropout(op, call.site.id, name, iteration, switched, is_layer)

    def _note_pass(self, call: OperationCall, module: Module, has_graph: bool) -> int:
        site, switch = call.site, self._switches.latest(module)
        root = switch.root() if switch else None
        if switch is None or root is None or switch.to_train or not switch.is_heard:
            return NEVER
        calls = self._waiting[site] = self._waiting.get(site, 0) + 1
        if has_graph or calls == 1:
            switch.passes.append(_Pass(site, has_graph, site.walked, self._clock.order, self._name(root, call)))
        if has_graph:
            self._candidates[switch] = None
            self.hear_routine(True)
        # One loop may serve both to evaluate and to train.
        if not has_graph and (site, True) in self._train_mode_calls and calls < MOST_CALLS:
            return self._clock.iteration
        return NEVER

    def _is_in_force(self, switch: Switch) -> bool:
        root = switch.root()
        return root is not None and self._switches.latest(root) is switch and not internals.is_training(root)

    def _note_update(self, leaves: list[Leaf]) -> None:
        updated = {id(leaf.value.ref()) for leaf in leaves}
        for switch, trained in self._backpropagated.copy():
            root = switch.root()
            if root is None or not self._is_in_force(switch):
                self._backpropagated.remove((switch, trained))
                continue
            modules = modules_in(root)
            tensors = (part for module in modules for part in internals.members(module).values())
            if any(isinstance(part, Tensor) and id(part) in updated for part in tensors):
                self._backpropagated.remove((switch, trained))
                self._note_training(switch, trained, modules)

    def _note_training(self, switch: Switch, trained: _Pass, modules: list[Module]) -> None:
        earlier = switch.passes[: switch.passes.index(trained)]
        # A pass without gradients that also ran in train mode is part of training, as for a bootstrapped target.
        evaluations = [found for found in earlier if (found.site, found.has_graph) not in self._train_mode_calls]
        left_behind = [module for module in modules if self._switches.latest(module) is switch]
        left_behind = [module for module in left_behind if id(module) not in switch.already_in_eval]
        layers = dict(filter(None, map(self._dependent.of, left_behind)))
        if not evaluations or not layers or switch.site in self._trainings:
            return
        restored = (self._switches.latest(module) for module in modules)
        self._trainings[switch.site] = EvalModeTraining(
            trained.model,
            switch.site.id,
            evaluations[0].site.id,
            trained.site.id,
            self._clock.iteration,
            layers,
            trained_before=(trained.site, True) in self._train_mode_calls,
            has_fixed_parts=bool(switch.already_in_eval),
            was_in_train_mode=switch.was_training,
            train_call=switch.train_call.id if switch.train_call else None,
            partly_restored=any(later and later.to_train and later.order > evaluations[0].order for later in restored),
        )
