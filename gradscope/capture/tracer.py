"""Builds and wires the parts of capture, attaches them to torch, and gives what they have seen as a record."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import ClassVar, Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from gradscope.capture.collectors.activations import Activations
from gradscope.capture.collectors.blockages import Blockages
from gradscope.capture.collectors.broadcasts import Broadcasts
from gradscope.capture.collectors.calls import CallSummaries
from gradscope.capture.collectors.checkpoints import Checkpoints
from gradscope.capture.collectors.closures import Closures
from gradscope.capture.collectors.compiled_outputs import CompiledOutputs
from gradscope.capture.collectors.constants import Constants
from gradscope.capture.collectors.crossings import Crossings
from gradscope.capture.collectors.describe import TensorDescriber
from gradscope.capture.collectors.eval_mode import EvalMode
from gradscope.capture.collectors.failure_log import FailureLog
from gradscope.capture.collectors.failures import Failures
from gradscope.capture.collectors.finiteness import Finiteness
from gradscope.capture.collectors.flow import GradientFlow
from gradscope.capture.collectors.functions import Functions
from gradscope.capture.collectors.gathers import Gathers
from gradscope.capture.collectors.growth import Growth
from gradscope.capture.collectors.holders import Holders
from gradscope.capture.collectors.initialisation import Initialisation
from gradscope.capture.collectors.jumps import Jumps
from gradscope.capture.collectors.late_writes import LateWrites
from gradscope.capture.collectors.lineages import Lineages
from gradscope.capture.collectors.losses import LossLog
from gradscope.capture.collectors.movement import Movement
from gradscope.capture.collectors.norms import GradientNorms
from gradscope.capture.collectors.operands import OperandScanner
from gradscope.capture.collectors.overwrites import Overwrites
from gradscope.capture.collectors.protocol import Collector, Collectors
from gradscope.capture.collectors.rates import LearningRates
from gradscope.capture.collectors.replicas import Replicas
from gradscope.capture.collectors.reuses import Reuses
from gradscope.capture.collectors.series import Series
from gradscope.capture.collectors.shortages import Shortages
from gradscope.capture.collectors.step_effects import StepEffects
from gradscope.capture.collectors.switches import Switches
from gradscope.capture.collectors.train_mode import TrainMode
from gradscope.capture.collectors.update_sizes import UpdateSizeMeter
from gradscope.capture.collectors.watching import Watches
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamps
from gradscope.capture.experiments.scheduler import ExperimentScheduler
from gradscope.capture.gaps import GapLog
from gradscope.capture.graphs.archive import Archive
from gradscope.capture.graphs.backward import GraphWalker
from gradscope.capture.graphs.snapshots import Snapshots
from gradscope.capture.hooks.accessors import Accessors
from gradscope.capture.hooks.compiler import Compiler
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.hooks.device_graphs import DeviceGraphs
from gradscope.capture.hooks.engine import Engine
from gradscope.capture.hooks.experiments import ExperimentHooks
from gradscope.capture.hooks.metering import MeteredObserver, Metering
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.hooks.module_modes import ModuleModeHooks
from gradscope.capture.hooks.observer import Observer
from gradscope.capture.hooks.optimizers import Optimizers
from gradscope.capture.hooks.parameters import ParameterHooks
from gradscope.capture.hooks.process_groups import ProcessGroups
from gradscope.capture.hooks.sampler import Sampler
from gradscope.capture.hooks.sharding import Sharding
from gradscope.capture.hooks.stamper import Stamper
from gradscope.capture.hooks.training_tools import TrainingTools
from gradscope.capture.hooks.user_backward import UserBackwardHooks
from gradscope.capture.leaves.histories import Histories
from gradscope.capture.leaves.naming import Naming
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.leaves.values import Values
from gradscope.capture.loop import Loop
from gradscope.capture.memory.meter import Meter
from gradscope.capture.options import TraceOptions
from gradscope.capture.schedule import Schedule
from gradscope.capture.stacks.admissions import Admissions
from gradscope.capture.stacks.sites import CallSites
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.tensors.cuts import Cuts
from gradscope.capture.tensors.gradients import Gradients
from gradscope.capture.tensors.writes import Writes
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.patches import Patches
from gradscope.capture.torchapi.transfers import without_waiting
from gradscope.capture.torchapi.walk import walk
from gradscope.record.gaps import Gap
from gradscope.record.graph import Backward
from gradscope.record.model import Record


class Hook(Protocol):
    def install(self, patches: Patches) -> None: ...


class Tracer:
    attached: ClassVar[list[Tracer]] = []  # torch is patched for the whole process

    def __init__(
        self,
        options: TraceOptions,
        on_iteration: Callable[[int], None] | None = None,
        on_backward: Callable[[], None] | None = None,
    ) -> None:
        """Build the parts, lowest layer first. Each is given only parts that are complete."""
        clock = Clock()
        gaps = GapLog(lambda: clock.iteration)
        context = Context(gaps)
        user = UserCode(options.include)
        variables = Variables(user, gaps)

        values = Values(clock)
        histories = Histories(context, clock)
        leaves = Leaves(context, values, histories)
        naming = Naming(gaps, user, variables, leaves)
        sites = CallSites(user, naming.of_module, gaps)
        stamps = Stamps(clock, sites)
        admissions = Admissions(sites.calls)
        watches = Watches(context, clock, admissions)

        archive = Archive(context, options.keep_iterations)
        snapshots = Snapshots(context, clock, stamps, leaves, naming)
        walker = GraphWalker(gaps, clock, stamps, leaves, snapshots, archive)

        cuts = Cuts(context, clock, leaves, snapshots, archive)
        writes = Writes(context, clock, values)
        gradients = Gradients(context, clock, values, leaves, histories)

        describer = TensorDescriber(variables, stamps, values, leaves, naming, cuts, writes)
        reuses = Reuses()
        overwrites = Overwrites(context, clock, writes, describer)
        movement = Movement(clock)
        effects = StepEffects(context, clock, movement)
        replicas = Replicas(context, clock, values, leaves)
        scanner = OperandScanner(context, writes, describer)
        finiteness = Finiteness(context, clock, walker, scanner, Blockages(context, cuts))
        functions = Functions(user)
        log = FailureLog(context, clock, archive)
        shortages = Shortages(context, user, variables, stamps)
        failures = Failures(
            context, user, sites, leaves, snapshots, log, describer, overwrites, functions, finiteness, shortages
        )
        holders = Holders(context, clock, variables, snapshots, archive)
        growth = Growth(clock, sites, holders)
        crossings = Crossings(context, stamps, variables)
        checkpoints = Checkpoints(context, clock, values)
        compiled_outputs = CompiledOutputs()
        lineages = Lineages(context, clock, values, watches, compiled_outputs, [Broadcasts(clock), Activations(clock)])
        switches = Switches(clock, sites)

        # They hear each event in this order.
        listeners: list[Collector] = [
            CallSummaries(context, clock, archive),
            reuses,
            overwrites,
            movement,
            Gathers(context, clock, values, cuts),
            Initialisation(clock, values, leaves),
            LearningRates(context, clock),
            Closures(context, clock),
            effects,
            LateWrites(context, clock, watches, effects),
            replicas,
            GradientNorms(),
            GradientFlow(context, archive),
            UpdateSizeMeter(clock),
            Jumps(context),
            finiteness,
            failures,
            growth,
            lineages,
            TrainMode(gaps, clock, watches, switches, lineages),
            EvalMode(clock, watches, switches, naming),
            Series(growth),
        ]
        if options.loss_log:
            listeners.append(LossLog(options.loss_log))
        meter = None
        if options.study == "memory":
            meter = Meter(context, clock, user, variables, sites, leaves, naming)
            listeners += [meter, meter.outcome]
        study_hooks: list[Hook] = []
        if options.study == "check":
            scheduler = ExperimentScheduler(context, clock, sites, leaves, functions)
            listeners.append(scheduler)
            study_hooks.append(ExperimentHooks(context, sites, scheduler))
        watches.add(listeners)
        collectors = Collectors(context, listeners)
        loop = Loop(context, clock, collectors, on_iteration, on_backward)

        dataflow = Dataflow(
            context, clock, values, leaves, naming, archive, cuts, writes, gradients,
            crossings, checkpoints, growth, finiteness, Constants(context, cuts, finiteness), collectors,
        )  # fmt: skip
        accessors = Accessors(
            context, clock, sites, values, leaves, naming, cuts, gradients, movement, failures, dataflow
        )
        observed = context, clock, sites, admissions, failures, loop, dataflow, accessors, watches
        mode_stack = ModeStack(context, MeteredObserver(meter, *observed) if meter else Observer(*observed))
        stamper = Stamper(context, clock, sites, loop, mode_stack)
        engine = Engine(
            context, clock, sites, stamps, values, naming, walker, cuts, gradients,
            collectors, loop, mode_stack, stamper,
        )  # fmt: skip
        optimizers = Optimizers(
            context, clock, sites, values, leaves, naming, writes, gradients, collectors, loop, mode_stack
        )
        self._hooks: list[Hook] = [
            stamper,
            ParameterHooks(context, clock, sites, values, cuts),
            UserBackwardHooks(context, functions),
            ModuleModeHooks(context, switches),
            engine,
            optimizers,
            TrainingTools(context, clock, sites, values, replicas, optimizers.id_of),
            Compiler(context, user, sites, mode_stack, compiled_outputs, meter.before_compiled_call if meter else None),
            ProcessGroups(context),
            Sharding(context, leaves),
            DeviceGraphs(gaps),
            *study_hooks,
            mode_stack,
        ]
        if meter:
            self._hooks.append(Metering(context, meter))

        self._schedule = Schedule(options.keep_iterations)
        self._sampler = Sampler(context, clock, sites, loop, mode_stack, stamper, self._schedule, gradients.forget_all)
        if options.sample:
            self._hooks.append(self._sampler)

        self._patches = Patches(gaps)
        self._context, self._clock, self._user, self._sites = context, clock, user, sites
        self._naming = naming
        self._leaves, self._histories, self._snapshots = leaves, histories, snapshots
        self._reuses, self._holders, self._growth, self._failures = reuses, holders, growth, failures
        self._collectors, self._loop = collectors, loop
        context.record.process.versions = {"torch": str(torch.__version__)}

    def attach(self) -> None:
        self._context.active = True
        Tracer.attached.append(self)
        for kind, message in internals.MISSING:
            self._context.gaps.note(kind, message)
        for hook in self._hooks:
            self._context.guarded(hook.install, self._patches)

    def detach(self) -> None:
        """Put torch back as it was. This computes nothing, so a forked child may call it."""
        self._context.active = False
        self._patches.undo()
        self._sites.calls.leave()
        self._clock.stop()
        Tracer.attached[:] = [tracer for tracer in Tracer.attached if tracer is not self]

    def note_exception(self, error: BaseException) -> None:
        self._sampler.count_nodes()
        self._context.guarded(self._failures.at_exit, error)

    def rename_source(self, filename: str, shown: str) -> None:
        self._user.rename(filename, shown)

    def is_user_frame(self, frame: FrameType) -> bool:
        return self._user.owns(frame)

    def looking_away(self) -> AbstractContextManager[None]:
        return suspended()

    def step(self) -> None:
        self._loop.step_by_hand()

    @property
    def iterations(self) -> int:
        return self._loop.iterations

    @property
    def nodes(self) -> int:
        return self._clock.nodes

    @property
    def live_nodes(self) -> int:
        return self._growth.live()[0]

    @property
    def limits(self) -> list[str]:
        return [gap.message for gap in self._context.gaps.so_far() if gap.message]

    @property
    def fact_count(self) -> int:
        """Grows whenever a new snapshot could hold a new finding."""
        record = self._context.record
        faults = len(record.failures) + len(record.nonfinite) + len(record.hidden_writes) + len(record.kept_gradients)
        return faults + self._reuses.count + self._holders.searches

    def snapshot_without_waiting(self) -> Record:
        """A snapshot that reads nothing from a device, which may be stuck."""
        with without_waiting():
            return self.snapshot()

    def snapshot(self) -> Record:
        context, iterations = self._context, self.iterations
        context.guarded(context.is_distributed)
        with suspended():
            context.guarded(readback.deliver)
        record = replace(context.record, process=copy.deepcopy(context.record.process))
        record.iterations, record.nodes = iterations, self._clock.nodes + self._sampler.uncounted_nodes
        record.observed = self._schedule.observed(iterations, context.quiet)
        record.training_threads = max(len(self._loop.training_threads), 1)
        with suspended():
            self._collectors.snapshot(record)
        record.module_classes = dict(self._naming.classes)
        record.histories = self._histories.so_far(self._leaves.all)
        record.sources, record.stacks = dict(self._user.sources), list(self._sites.stacks)
        record.gaps, record.internal_errors = context.gaps.so_far(), list(context.record.internal_errors)
        if record.observed_iterations < iterations:
            message = f"--sample observed {record.observed_iterations:,} of the {iterations:,} iterations in full"
            record.gaps.append(
                Gap("quiet-iterations", dropped=iterations - record.observed_iterations, message=message)
            )
        return record

    def record_of(self, tensor: Tensor) -> Record:
        """A record that holds only the graph of one tensor."""
        if self not in Tracer.attached:
            self._context.saved_hooks_used = True  # they may have been, unseen
        with suspended():
            roots = [] if tensor.grad_fn is None else [tensor.grad_fn]
            graph = self._snapshots.graph_of(walk(roots), roots)
        iteration = self._clock.iteration
        call = Backward(self._sites.locate(sys._getframe()).id, iteration, "backward", graph=0)
        return Record(
            iterations=iteration,
            nodes=len(graph.nodes),
            sources=dict(self._user.sources),
            stacks=list(self._sites.stacks),
            graphs=[graph],
            backwards=[call],
            parameters=list(self._context.record.parameters),
        )


def record_of(tensor: Tensor) -> Record:
    """The graph of one tensor, with source lines if a tracer saw it being made."""
    tracer = Tracer.attached[-1] if Tracer.attached else Tracer(TraceOptions())
    return tracer.record_of(tensor)
