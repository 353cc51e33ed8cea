"""Parameters, optimizers and what became of each gradient."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from gradscope.record.graph import ParameterId, Shape
from gradscope.record.places import StackId

EventKind = Literal[
    "backward", "assign", "modify", "fetch", "read", "clear", "step", "other-step", "update", "overwritten"
]
"""
`fetch` takes `.grad` from the parameter, and `read` computes with it.
`update` is a write to the weight by hand. `other-step` is a step of an optimizer that does not hold the parameter.
`overwritten` is a write through another parameter that shares the gradient tensor.
"""


class Parameter(Struct, omit_defaults=True):
    """A leaf tensor. Short-lived leaves that one line makes again and again share an entry."""

    name: str
    shape: Shape
    model: str = ""  # the start of `name` that stands for the outermost module
    born: StackId | None = None
    born_order: int = 0  # on the clock of `Node.order`
    other_name: str = ""  # its place in a later model that also holds it
    instances: int = 1
    declared: bool = False  # an nn.Parameter
    unregistered: str = ""  # the module attribute that holds it out of sight of `.parameters()`
    in_library: bool = False  # part of a model that a library put together
    trainable: bool = True
    evaluating: bool = False  # its module was in eval mode when it was first used
    used: StackId | None = None  # the first operation that built a graph on it
    used_order: int = 0
    reached: int = 0  # backward calls whose graph held it
    differentiated: bool = False  # an input of `autograd.grad`
    gradients: int = 0  # times that `.grad` was filled, by backward or by hand
    last_filled: int = 0  # when backward last filled it, on the clock of `Node.order`
    last_stepped: int = 0  # when an optimizer that held it last stepped, with or without its gradient
    cuts: tuple[int, ...] = ()  # indices into `Record.cuts`, through which its first values came
    exposed: bool = False  # a hook or a shared buffer sees its gradient
    last_norm: float | None = None  # None when never measured, or not finite
    peak_norm: float = 0.0  # of the finite ones
    was_nonfinite: bool = False
    zero_gradients: int = 0  # how many of its latest gradients in a row had a norm of zero
    zero_since: int = 0  # the iteration of the first of those
    optimizers: tuple[int, ...] = ()  # indices into `Record.optimizers`
    updated: StackId | None = None  # the latest write by hand after training began
    gathered_from: ParameterId | None = None  # it is FSDP2's temporary full copy of that sharded parameter
    loaded: bool = False  # filled by `load_state_dict`
    moved: bool = False  # it certainly differs from its value when training began
    unmoved_until: int = 0  # the latest iteration in which it certainly did not; 0 if it was never compared
    dtype: str = ""  # when training began: "bfloat16"
    starts_at_zero: bool = False  # all its elements were zero then
    cast: StackId | None = None  # the line that converted it to a half-precision type, before training
    unfrozen: StackId | None = None  # the latest line that switched its `requires_grad` on
    filled: StackId | None = None  # the last line that set all its elements to one number, before training
    alias_of: ParameterId | None = None  # a detached twin of that parameter

    @property
    def unmoved(self) -> bool:
        """It was compared with its first value, and never differed. With neither this nor `moved`, nothing is known."""
        return self.unmoved_until > 0 and not self.moved

    @property
    def had_nonzero_grad(self) -> bool:
        """Its gradient was other than zero at some time."""
        return self.was_nonfinite or self.peak_norm > 0


class Optimizer(Struct, omit_defaults=True):
    name: str
    kind: str
    born: StackId
    born_order: int = 0
    steps: int = 0
    empty_steps: int = 0  # steps in which none of its parameters had a gradient
    stepped: StackId | None = None
    keeps_own_state: bool = False  # its step is not one of torch's, and it has state


class Event(Struct, frozen=True, array_like=True):
    kind: EventKind
    stack: StackId
    optimizer: int | None = None


class History(Struct):
    """What happened to a gradient from one clearing to the next. Repeats within one update are left out."""

    events: tuple[Event, ...]
    counts: dict[ParameterId, int]  # how often each parameter went through it
    iteration: int  # when it was first seen


class Sample(Struct, omit_defaults=True):
    """The end of one iteration."""

    iteration: int
    live_nodes: int = 0
    held_bytes: int = 0  # live nodes that are not freed, times the bytes measured for nodes of the same line
    loss: float | None = None  # None when unknown, or not finite
    gradient_norms: dict[str, float | None] = field(default_factory=dict)  # by module; None is not finite
    losses: dict[StackId, float | None] = field(default_factory=dict)  # by the line of the backward call
    steps: int = 0  # so far, of the optimizer that has taken most
