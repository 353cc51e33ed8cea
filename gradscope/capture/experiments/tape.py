"""Records how each floating-point tensor was computed, so that a forward pass can be run again on other inputs.

The tape holds no activations, only what entered from outside: weights, data, and every integer or boolean tensor.
A replay therefore keeps the program's own indices, masks and branches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from gradscope import ops
from gradscope.capture.collectors.watching import OperationCall
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.leaves.naming import running_modules
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.record.graph import Shape
from gradscope.record.places import StackId


@dataclass(eq=False, slots=True)
class Value:
    """A tensor at one moment: a result of a step, or a constant."""

    shape: Shape
    step: Step | None = None
    index: int = 0  # among the tensors that the step returned
    constant: Tensor | None = None
    version: int = 0  # of a constant, when it was seen
    from_weights: bool = False
    from_data: bool = False
    is_trainable: bool = False
    is_unseen: bool = False  # a constant that this forward pass computed where no function mode can see

    @property
    def order(self) -> int:
        return self.step.order if self.step else -1


@dataclass(eq=False, slots=True)
class Step:
    order: int
    name: str
    stack: StackId
    function: Callable[..., Any]
    args: tuple[Any, ...]  # with a `Value` in place of each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    after: list[Value] = field(default_factory=list)  # writes to the memory that its inputs are views of
    target: Tensor | None = None  # what it compares a prediction with, if it may be a loss
    counted: Tensor | None = None  # for each element of the target, whether a gradient came back for it
    is_opaque: bool = False  # it runs the user's own code

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default)


class Tape:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._orders = count()
        self._values = WeakIdKeyDictionary()
        self.written: set[int] = set()  # storages

    def clear(self) -> None:
        """Begin a new forward pass, to which all that exists is constant."""
        self._values = WeakIdKeyDictionary()
        self.written = set()

    def computed(self, tensor: object) -> Value | None:
        """The value of a tensor that a recorded step made."""
        if not isinstance(tensor, Tensor):
            return None
        value: Value | None = self._values.get(tensor)  # type: ignore[no-untyped-call]
        return value if value and value.step else None

    def record(self, call: OperationCall) -> Step | None:
        """Add a call, if it is part of a model and gives floating-point numbers."""
        tensors = tensors_in(call.kwargs.values(), tensors_in(call.args, []))
        outputs = tensors_in(call.args[:1] if call.name == "__setitem__" else [call.result], [])
        if not any(map(is_continuous, outputs)) or any(tensor.is_nested for tensor in (*tensors, *outputs)):
            return None
        if not (call.site.stack.module or any(_is_weight(tensor) or self._is_derived(tensor) for tensor in tensors)):
            return None
        writes = _writes(call)
        if writes and _is_weight(outputs[0]):
            return None  # a replay starts from the weights as they are, and does not initialize them again
        if writes and outputs[0] not in self._values:
            self._adopt(outputs[0], call)
        inputs: list[Value] = []

        def note(tensor: Tensor) -> Value:
            inputs.append(self._value_of(tensor, call.caller))
            return inputs[-1]

        args, kwargs = substitute(call.args, Tensor, note), substitute(call.kwargs, Tensor, note)
        step = Step(next(self._orders), call.name, call.site.id, call.function, args, kwargs, inputs)
        for tensor in tensors:
            base, view = self.computed(internals.base_of(tensor)), self.computed(tensor)
            if base and view and base.order > view.order:
                step.after.append(base)
        self._bind(step, outputs)
        if writes:
            self._note_write(step, outputs[0], call.caller)
        return step

    def _adopt(self, target: Tensor, call: OperationCall) -> None:
        """Take in a buffer, or a view of one, that is first seen when it has just been written to."""
        base = internals.base_of(target)
        if base is None or base.dtype != target.dtype:
            base = target
        if base not in self._values and base.requires_grad and not (_is_weight(base) or _had_graph(base)):
            self._values[base] = Value(tuple(base.shape), constant=base.detach(), version=internals.version_of(base))
        if base is not target:
            whole = self._value_of(base, call.caller)
            layout = (tuple(target.shape), target.stride(), target.storage_offset() - base.storage_offset())
            step = Step(next(self._orders), "as_strided", call.site.id, _view, (whole, *layout), {}, [whole])
            self._bind(step, [target])

    def _is_derived(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self.computed(tensor) is not None

    def _bind(self, step: Step, outputs: list[Tensor]) -> None:
        from_weights = any(value.from_weights for value in step.inputs)
        from_data = any(value.from_data for value in step.inputs)
        for index, output in enumerate(outputs):
            if is_continuous(output):
                self._values[output] = Value(
                    tuple(output.shape), step, index, from_weights=from_weights, from_data=from_data
                )

    def _note_write(self, step: Step, target: Tensor, caller: FrameType | None) -> None:
        """A write to a view changes its base too."""
        self.written.add(internals.storage_of(target))
        base = internals.base_of(target)
        if base is not None and is_continuous(base):
            inputs = [self._value_of(base, caller), self._values[target]]
            self._bind(Step(next(self._orders), step.name, step.stack, _first, tuple(inputs), {}, inputs), [base])

    def _value_of(self, tensor: Tensor, caller: FrameType | None) -> Value:
        value: Value | None = self._values.get(tensor)  # type: ignore[no-untyped-call]
        if value is not None and _is_current(value, tensor):
            return value
        value = Value(tuple(tensor.shape), constant=tensor.detach(), version=internals.version_of(tensor))
        if not is_continuous(tensor):
            value.constant, value.from_data = tensor.clone(), True
        elif _is_weight(tensor):
            value.from_weights, value.is_trainable = True, tensor.requires_grad
        else:
            value.from_data = not _is_module_state(tensor, caller)
            stamp = stamp_of(internals.grad_fn_of(tensor))
            value.is_unseen = value.from_weights = stamp is not None and stamp.phase is self._clock.phase
        self._values[tensor] = value
        return value


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def substitute(structure: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with each instance of `kind` replaced."""
    if isinstance(structure, kind):
        return replacement(structure)
    if type(structure) is dict:
        return {key: substitute(part, kind, replacement) for key, part in structure.items()}
    if isinstance(structure, list):
        return [substitute(part, kind, replacement) for part in structure]
    if isinstance(structure, tuple):
        return tuple(substitute(part, kind, replacement) for part in structure)
    return structure


def ancestry(results: Iterable[Value]) -> list[Value]:
    """These values and all that they were computed from, in order of time."""
    values = list(dict.fromkeys(results))
    seen = set(values)
    for value in values:
        if value.step is not None:
            for source in (*value.step.inputs, *value.step.after):
                if source not in seen:
                    seen.add(source)
                    values.append(source)
    return sorted(values, key=lambda value: value.order)


def _is_current(value: Value, tensor: Tensor) -> bool:
    if not is_continuous(tensor):
        return value.version == internals.version_of(tensor)
    # Assigning to `.data`, as `Module.to` does, gives a weight other memory.
    return value.constant is None or internals.storage_of(value.constant) == internals.storage_of(tensor)


def _writes(call: OperationCall) -> bool:
    return ops.writes_in_place(call.name) or call.kwargs.get("inplace") is True or call.kwargs.get("out") is not None


def _had_graph(written: Tensor) -> bool:
    """Whether it had one before the write. The first edge of a write's node leads to the old value."""
    node = internals.grad_fn_of(written)
    return node is not None and node.next_functions[0][0] is not None


def _is_weight(tensor: Tensor) -> bool:
    # Not `is_leaf`, which rebuilds the node of a view whose base was written to.
    return isinstance(tensor, Parameter) or (tensor.requires_grad and internals.grad_fn_of(tensor) is None)


def _is_module_state(tensor: Tensor, caller: FrameType | None) -> bool:
    """Whether a running module holds it, as it does a mask or a table of positions."""
    if caller is None:
        return False
    for module in running_modules(caller):
        if any(member is tensor for member in (*internals.members(module).values(), *vars(module).values())):
            return True
    return False


def _first(tensor: Tensor, _written_view: Tensor) -> Tensor:
    return tensor


def _view(base: Tensor, shape: Shape, strides: tuple[int, ...], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)
