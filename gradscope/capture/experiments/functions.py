"""Keeps the inputs of some calls of each custom Function, and tests its backward on them once the real one has run."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.autograd.function import Function

from gradscope.capture.collectors.functions import Functions
from gradscope.capture.core.clock import Clock
from gradscope.capture.experiments.derivatives import AGREEMENT, Comparison, Differentiable
from gradscope.capture.experiments.isolation import Inconclusive, Noise, RandomSource, RandomState, failure_text
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.process.tracebacks import print_if_debugging
from gradscope.record.experiments import FunctionTest, GradientTest

MOST_CALLS = 3  # of one Function in each round, however deep the model is
MOST_INPUTS = 6
SECOND_ROUND = 4  # the iteration from which each Function is tested once more, on weights that have moved
_SAMPLED_VALUES = 1024
_LEVELS_OF_A_QUANTIZER = 16


@dataclass(eq=False)
class KeptCall:
    kind: Any
    key: tuple[Any, ...]  # calls with one key count as the same test
    facts: FunctionTest
    apply: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    positions: list[int]  # of the arguments that need gradients
    autocast: dict[str, torch.dtype]  # by device type
    used_outputs: set[int] = field(default_factory=set)  # those that the program has sent a gradient into
    is_differentiated_twice: bool = False

    def note_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        self.used_outputs.update(index for index, gradient in enumerate(gradients) if gradient is not None)
        self.is_differentiated_twice |= torch.is_grad_enabled()


class FunctionTests:
    def __init__(self, clock: Clock, functions: Functions, results: list[FunctionTest]) -> None:
        self._clock = clock
        self._functions = functions
        self._results = results
        self._waiting: list[KeptCall] = []
        self._keys: set[tuple[Any, ...]] = set()
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self.repeatable: set[Any] = set()  # the Functions whose backward can run twice on one graph

    def keep(self, kind: Any, apply: Callable[..., Any], site: CallSite, args: Any, kwargs: Any) -> KeptCall | None:
        """Copy the arguments of a call that is about to run, unless enough like it have been kept."""
        positions = [at for at, argument in enumerate(args) if isinstance(argument, Tensor) and argument.requires_grad]
        if not positions or not torch.is_grad_enabled():
            return None
        group = (kind.forward.__code__, self._clock.iteration >= SECOND_ROUND)
        shapes = tuple(tuple(args[position].shape) for position in positions)
        key = (*group, site.stack.frames[:1], site.stack.span, tuple(positions), shapes)
        if key in self._keys or self._counts[group] >= MOST_CALLS:
            return None
        self._keys.add(key)
        self._counts[group] += 1
        described = self._functions.facts_of_class(kind)
        facts = FunctionTest(kind.__name__, site.id, self._clock.iteration, described.backward if described else None)
        if internals.is_transformed() or not all(map(internals.is_plain, tensors_in(args, []))):
            self._results.append(replace(facts, problem="it runs under torch.func or on a tensor subclass"))
            return None
        facts.runs_callable = any(map(callable, args))
        noise = Noise()
        copies = [_copy(argument, noise) for argument in args]
        devices = {tensor.device.type for tensor in tensors_in(args, [])}
        autocast = {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
        return KeptCall(kind, key, facts, apply, copies, kwargs, positions, autocast)

    def await_backward(self, call: KeptCall, result: Any) -> None:
        node = next((output.grad_fn for output in tensors_in([result], []) if output.grad_fn is not None), None)
        if node is not None:
            node.register_prehook(call.note_gradients)
        self._waiting.append(call)

    def forget_unused(self) -> None:
        """Make room for other calls in place of those that no backward call has reached."""
        for call in self._waiting:
            if not call.used_outputs:
                self._keys.discard(call.key)
                self._counts[call.key[:2]] -= 1
        self._waiting = [call for call in self._waiting if call.used_outputs]

    @property
    def has_work(self) -> bool:
        return any(call.used_outputs for call in self._waiting)

    def run(self, generators: Sequence[RandomSource]) -> None:
        ready = [call for call in self._waiting if call.used_outputs]
        self._waiting = [call for call in self._waiting if not call.used_outputs]
        for call in ready:
            with torch.enable_grad():
                self._test(_Rerun(call, RandomState(generators)))
            call.args = []  # a graph that the program keeps still refers to the call

    def _test(self, rerun: _Rerun) -> None:
        call = rerun.call
        first = _attempt(call.facts, rerun.first_derivative)
        self._results.append(first)
        if first.problem:
            return
        if rerun.is_repeatable():
            self.repeatable.add(call.kind)
        if call.is_differentiated_twice:
            self._results.append(_attempt(replace(first, order=2, gradients=[]), rerun.second_derivative))


class _Rerun:
    """A kept call, as a function of the inputs that need gradients."""

    def __init__(self, call: KeptCall, state: RandomState) -> None:
        self.call = call
        self._state = state
        self._inputs = {position: call.args[position] for position in call.positions}

    def first_derivative(self, facts: FunctionTest) -> None:
        leaves = self._leaves()
        outputs = [output for output in self._all_outputs(leaves) if isinstance(output, Tensor)]
        inputs = list(self._inputs.values())
        pairs = [(source, output.detach()) for source in inputs for output in outputs]
        facts.is_identity = any(_is_copy(source, output) for source, output in pairs)
        facts.is_quantizer = any(_is_quantized(source, output) for source, output in pairs)
        facts.rounds_to_half = any(_is_half_precision(output.detach()) for output in outputs)
        facts.saves_compressed = _saves_compressed(outputs, min(source.element_size() for source in inputs))
        del leaves, outputs, pairs
        self._compare(facts, self._used_outputs)

    def second_derivative(self, facts: FunctionTest) -> None:
        def gradients(inputs: dict[int, Tensor]) -> list[Tensor]:
            outputs, noise = self._used_outputs(inputs), Noise()
            # The incoming gradient depends on the output, as it does in a real model.
            seeds = [noise.normal(output) + output / 2 for output in outputs]
            found = torch.autograd.grad(outputs, list(inputs.values()), seeds, create_graph=True, allow_unused=True)
            return [gradient for gradient in found if gradient is not None]

        self._compare(facts, gradients)

    def is_repeatable(self) -> bool:
        leaves = self._leaves()
        try:
            outputs = self._used_outputs(leaves)
            first, second = (self._gradients(outputs, leaves) for _ in range(2))
        except Exception:
            return False
        return all(torch.allclose(*pair, atol=1e-6, equal_nan=True) for pair in zip(first, second, strict=True))

    def _gradients(self, outputs: list[Tensor], leaves: dict[int, Tensor]) -> list[Tensor]:
        seeds = [torch.ones_like(output) for output in outputs]
        found = torch.autograd.grad(outputs, list(leaves.values()), seeds, retain_graph=True, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]

    def _leaves(self) -> dict[int, Tensor]:
        return {position: tensor.detach().requires_grad_() for position, tensor in self._inputs.items()}

    def _compare(self, facts: FunctionTest, function: Differentiable) -> None:
        positions = self.call.positions[:MOST_INPUTS]
        facts.untested_inputs = len(self.call.positions) - len(positions)
        comparison = Comparison(function, self._inputs)
        tests = {position: comparison.test(position) for position in positions}
        del comparison
        if unclear := [position for position, test in tests.items() if min(test.error, test.noise) > AGREEMENT]:
            tests |= self._in_double_precision(function, {position: tests[position] for position in unclear})
        names = _argument_names(self.call.kind)
        facts.gradients = [replace(test, name=names.get(position, "")) for position, test in tests.items()]

    def _in_double_precision(self, function: Differentiable, tests: dict[int, GradientTest]) -> dict[int, GradientTest]:
        """The tests that come out clearer there. Many kernels take only their own type, and that is no fault."""
        try:
            comparison = Comparison(function, {position: _doubled(tensor) for position, tensor in self._inputs.items()})
            again = [comparison.test(position) for position in tests]
        except Exception:
            return {}
        return {test.position: test for test in again if test.noise <= tests[test.position].noise}

    def _used_outputs(self, inputs: dict[int, Tensor]) -> list[Tensor]:
        """A backward may ignore the gradient of an output that the program never differentiates."""
        outputs = self._all_outputs(inputs)
        return [outputs[index] for index in sorted(self.call.used_outputs)]

    def _all_outputs(self, inputs: dict[int, Tensor]) -> tuple[Any, ...]:
        call = self.call
        is_doubled = any(inputs[position].dtype != tensor.dtype for position, tensor in self._inputs.items())
        args = []
        for position, argument in enumerate(call.args):
            if isinstance(argument, Tensor):
                argument = inputs.get(position, argument).clone()  # forward may write to it
                if is_doubled:
                    argument = _doubled(argument)
            args.append(argument)
        self._state.restore()
        with ExitStack() as stack:
            for device, dtype in call.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            result = call.apply(*args, **call.kwargs)
        return result if isinstance(result, tuple) else (result,)


def _attempt(facts: FunctionTest, experiment: Callable[[FunctionTest], None]) -> FunctionTest:
    try:
        experiment(facts)
    except Inconclusive as obstacle:
        facts.problem = str(obstacle)
    except Exception as error:  # the user's own code ran
        print_if_debugging(error)
        facts.problem = f"it could not be run again ({failure_text(error)})"
    return facts


def _copy(argument: Any, noise: Noise) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    copy = argument.detach().clone()
    is_weight = isinstance(argument, torch.nn.Parameter) and argument.requires_grad
    if is_weight and (not copy.any() or bool((copy == 1).all())):
        # A backward that forgets a scale is right for as long as the scale has its initial value.
        copy += noise.normal(copy).tanh().abs() / 4
    return copy


def _doubled(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _is_copy(source: Tensor, output: Tensor) -> bool:
    return source.shape == output.shape and output.is_floating_point() and torch.equal(source.to(output), output)


def _is_quantized(source: Tensor, output: Tensor) -> bool:
    if source.shape != output.shape or not (source.is_floating_point() and output.is_floating_point()):
        return False
    distinct, counts = len(_value_counts(source)), _value_counts(output)
    return len(counts) > 1 and 4 * len(counts) <= distinct and 50 * counts.count(1) <= distinct


def _is_half_precision(output: Tensor) -> bool:
    """Whether it has many values, all of which 16 bits can hold."""
    if not output.is_floating_point() or len(_value_counts(output)) <= _LEVELS_OF_A_QUANTIZER:
        return False
    return any(torch.equal(output.to(half).to(output), output) for half in (torch.float16, torch.bfloat16))


def _value_counts(tensor: Tensor) -> list[int]:
    (values,) = readback.read([tensor.reshape(-1)[:_SAMPLED_VALUES]])
    return list(Counter(values).values())


def _saves_compressed(outputs: list[Tensor], input_size: int) -> bool:
    node: Any = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
    if node is None:
        return False
    saved = tensors_in([*getattr(node, "saved_tensors", ()), *getattr(node, "__dict__", {}).values()], [])
    return any(tensor.dtype is not torch.bool and tensor.element_size() < input_size for tensor in saved)


def _argument_names(kind: Any) -> dict[int, str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    takes_context = kind.setup_context is Function.setup_context
    return dict(enumerate(names[takes_context:]))
