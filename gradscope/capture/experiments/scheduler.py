"""Decides when each experiment runs, and keeps one's failure from the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Generator, Tensor

from gradscope import ops
from gradscope.capture.collectors.functions import Functions
from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.experiments.batches import BatchSizes
from gradscope.capture.experiments.causality import measure_causality
from gradscope.capture.experiments.functions import FunctionTests
from gradscope.capture.experiments.isolation import (
    Inconclusive,
    RandomSource,
    default_generators,
    failure_text,
    frozen,
    isolated,
)
from gradscope.capture.experiments.replay import Replay
from gradscope.capture.experiments.samples import measure_samples, sample_axes
from gradscope.capture.experiments.scoring import Input, Scoring, inputs_among, keep_target, scorings_of
from gradscope.capture.experiments.sequences import alignments, time_axes
from gradscope.capture.experiments.tape import Tape, Value
from gradscope.capture.experiments.terms import measure_terms
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.process.tracebacks import print_if_debugging
from gradscope.record.experiments import ExperimentName, Experiments, Obstacle, SampleTest
from gradscope.record.places import StackId
from gradscope.source.files import Source
from gradscope.source.terms import split_loss

RECORDED_ITERATIONS = 8  # enough for a generator that is trained once in five iterations
ROUNDS = (1, 3)  # the backward calls of one line whose forward passes are examined
MOST_INPUTS = 2  # of one prediction


class ExperimentScheduler(OperationCollector):
    def __init__(self, context: Context, clock: Clock, sites: CallSites, leaves: Leaves, functions: Functions) -> None:
        self._clock = clock
        self._sites = sites
        self._leaves = leaves
        self._results = context.record.experiments = Experiments()
        self._tape = Tape(clock)
        self._is_tape_retained = False
        self._calls: Counter[CallSite] = Counter()
        self._private_generators: dict[int, Generator] = {}
        self._device_types = {"cpu"}
        self.batch_sizes = BatchSizes()
        self.functions = FunctionTests(clock, functions, self._results.functions)

    def watches(self, name: str) -> bool:
        return True

    def after_operation(self, call: OperationCall) -> int:
        if isinstance(generator := call.kwargs.get("generator"), Generator):
            self._private_generators[id(generator)] = generator
        if type(call.result) is Tensor:
            self._device_types.add(call.result.device.type)
        if self._clock.iteration > RECORDED_ITERATIONS:
            return NEVER
        if not (self._clock.backward_depth or internals.is_transformed()):
            self.batch_sizes.note_operation(call)
            if step := self._tape.record(call):
                keep_target(step, call)
        return self._clock.iteration

    def after_function(self, apply: Callable[..., Any], name: str, site: CallSite, args: Any, result: Any) -> None:
        """Record a custom Function as one operation, if its outputs came from code that the tape cannot see."""
        if self._clock.iteration > RECORDED_ITERATIONS or self._clock.backward_depth or internals.is_transformed():
            return
        outputs = [output for output in tensors_in([result], []) if output.requires_grad]
        values = [self._tape.computed(output) for output in outputs]
        is_seen = all(value is not None and value.from_weights for value in values)
        if not is_seen and (step := self._tape.record(OperationCall(name, site, args, {}, result, None, apply))):
            step.is_opaque = True

    def before_backward(self, call: BackwardCall) -> None:
        if call.nested or call.facts.create_graph or internals.is_transformed():
            return
        self._calls[call.site] += 1
        if self._calls[call.site] not in ROUNDS or not call.roots:
            return
        with self._attempt("terms", backward=call.site.id):
            terms = split_loss(call.graph(), self._sites.stacks, Source(call.site.sources))
            terms = [term for term in terms if term.nodes]
            if len(terms) > 1:
                self._results.terms.append(measure_terms(call, terms, self.functions.repeatable))

    def after_backward(self, call: BackwardCall) -> None:
        """The graph has been freed by now, so an experiment adds little to the peak of memory."""
        if call.facts.create_graph or internals.is_transformed():
            return
        if self.functions.has_work:
            weights = (leaf.value.tensor() for leaf in self._leaves.all)
            with self._attempt("functions"), frozen(weight for weight in weights if weight is not None):
                self.functions.run(self._generators())
        if self._calls[call.site] in ROUNDS and self._clock.iteration <= RECORDED_ITERATIONS:
            with self._attempt("causality", "samples"):
                self._examine(call)
        self._is_tape_retained = call.facts.retain_graph  # for another loss of the same forward pass
        if not self._is_tape_retained:
            self._tape.clear()

    def iteration_ended(self, iteration: int) -> None:
        self.functions.forget_unused()
        if self._is_tape_retained:
            self._tape.clear()
            self._is_tape_retained = False

    def _examine(self, call: BackwardCall) -> None:
        loss = self._tape.computed(call.outputs[0])
        if loss is None:
            raise Inconclusive("the loss was computed where its operations cannot be seen")
        scorings = scorings_of(loss)
        if not scorings:
            Replay(loss, self._tape.written, ()).require_whole()
        for scoring in scorings:
            self._results.losses_with_targets += scoring.target is not None
            self._examine_prediction(scoring)

    def _examine_prediction(self, scoring: Scoring) -> None:
        iteration, results = self._clock.iteration, self._results
        replay = Replay(scoring.prediction, self._tape.written, self._generators())
        inputs = inputs_among(replay.values)
        times = {}
        with self._attempt("causality"):
            found = alignments(scoring, inputs)
            times = time_axes(found)
            if found and not (found[0].shift or any(alignment.input.is_tokens for alignment in found)):
                results.reconstructions += 1  # a signal may be encoded causally or not, so no result would be a fault
            elif not any(test.leak and test.shift for test in results.causality if test.loss == scoring.stack):
                for alignment in found[:MOST_INPUTS]:
                    results.causality.append(measure_causality(replay, scoring, alignment, iteration))
            if not inputs:
                replay.require_whole()
        with self._attempt("samples"):
            self._test_samples(replay, scoring, inputs, times)

    def _test_samples(self, replay: Replay, scoring: Scoring, inputs: list[Input], times: dict[Value, int]) -> None:
        tests: list[SampleTest] = []
        for source in inputs:
            axes, evidence = sample_axes(source, scoring, times.get(source.value), self.batch_sizes.seen, replay)
            # What has fewer axes than the main input may be a mask or a table, whose size only equals the batch's.
            # It counts only if a reshape, too, takes its copies for rows of the batch.
            is_main = len(source.value.shape) == len(inputs[0].value.shape)
            if axes and len(tests) < MOST_INPUTS and (is_main or replay.has_step(*ops.TILINGS)):
                test = measure_samples(replay, scoring, source, axes, evidence, self._clock.iteration)
                if is_main or any(found.mixing and found.mixing.tiled_by for found in test.axes):
                    tests.append(test)
        answered = [test for test in tests if test.axes]
        self._results.samples += answered
        if not answered:
            replay.require_whole()
        if tests and not answered:
            raise Inconclusive("the predictions did not respond to a change of the input")

    def _generators(self) -> list[RandomSource]:
        return [*default_generators(self._device_types), *self._private_generators.values()]

    @contextmanager
    def _attempt(self, *experiments: ExperimentName, backward: StackId | None = None) -> Iterator[None]:
        try:
            with isolated(self._generators(), self._device_types):
                yield
        except Exception as error:
            reason = failure_text(error)
            if not isinstance(error, Inconclusive):
                print_if_debugging(error)
                reason = f"the experiment failed inside gradscope ({reason})"
            for obstacle in (Obstacle(name, reason, backward) for name in experiments):
                if obstacle not in self._results.obstacles:
                    self._results.obstacles.append(obstacle)
