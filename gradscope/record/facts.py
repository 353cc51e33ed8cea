"""Observations that the rules weigh. None of them is a verdict: correct programs produce most of them too."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gradscope.record.graph import Backward, MarkId, ParameterId, Shape
from gradscope.record.places import Span, StackId

MarkKind = Literal[
    "detach", "data", "set-data", "escape", "copy", "parameter", "discrete", "cast", "sample",
    "grad-mode", "gradient", "frozen", "nonfinite",
]  # fmt: skip


class Mark(Struct, omit_defaults=True):
    """A place where history was dropped, or a constant stopped being finite. Later constants carry it along."""

    kind: MarkKind
    op: str
    stack: StackId
    sources: set[ParameterId] = set()  # the leaves that the value came from
    from_history: bool = False  # the value was a computed one, not only a leaf
    switch: StackId | None = None  # where grad mode was turned off
    order: int = 0  # of its latest occurrence
    iteration: int = 0
    count: int = 0
    straight_through: bool = False  # it was added back to the very value that it had been taken from
    detail: str = ""


class CallSummary(Struct, omit_defaults=True):
    """All the backward calls of one line."""

    first: Backward
    count: int = 0
    parameters: set[ParameterId] = set()
    marks: set[MarkId] = set()  # carried by the constants and the leaves of its graphs
    watched: bool = False  # a hook or `retain_grad` saw a gradient on its way


class Name(Struct, frozen=True, array_like=True):
    text: str  # an expression, such as "self.cache[3]"
    frame: int  # valid in this frame of the stack that goes with it


class Crossing(Struct, omit_defaults=True):
    """A tensor made before the latest backward call entered an operation."""

    made: StackId
    entered: StackId
    names: tuple[Name, ...] = ()
    in_place: bool = False  # the operation wrote to it


class Pile(Struct, omit_defaults=True):
    """Many nodes of one line that were alive at once."""

    stack: StackId
    peak: int
    made: int
    walked: int  # of those made, how many a backward call ran through
    rewalked: int  # further visits by later backward calls
    iterations: int = 0  # the longest run of iterations over which the pile grew
    spent: int = 0  # at the peak, how many were already freed
    bytes_per_node: int = 0
    iteration: int = 0  # when it was first seen
    bounded: bool = False  # it stopped growing without being emptied


class Holder(Struct, omit_defaults=True):
    """A variable, attribute or container through which a pile could be reached."""

    name: str
    made: StackId  # of the newest tensor in it
    tensors: int
    nodes: int
    size: int  # bytes of saved tensors
    repeats: int  # the most nodes of a single line among those reached
    stacks: tuple[StackId, ...]
    graph: int | None = None
    iteration: int = 0


class Write(Struct, omit_defaults=True):
    op: str
    stack: StackId
    iteration: int
    optimizer: int | None = None
    through_data: bool = False


class TensorFacts(Struct, omit_defaults=True):
    type: str = "Tensor"  # something else was passed where a tensor belongs, if this differs
    names: tuple[Name, ...] = ()
    shape: Shape = ()
    dtype: str = ""
    requires_grad: bool = False
    leaf: bool = True
    op: str = ""  # of its grad_fn
    made: StackId | None = None
    parameter: ParameterId | None = None  # that it is, or is a view of
    view: bool = False
    base_leaf: bool = False
    base_made: StackId | None = None
    inference: bool = False
    marks: tuple[MarkId, ...] = ()
    reached: bool = False  # of an input of `autograd.grad`: the graph holds it
    base_reached: bool = False  # the graph holds what it was made from
    sources: tuple[ParameterId, ...] = ()
    written: Write | None = None  # the latest write to its memory


class Overwrite(Struct, omit_defaults=True):
    """A tensor that was written to after a node had saved it."""

    slot: str
    tensor: TensorFacts
    write: Write | None


class HiddenWrite(Struct):
    """An overwrite that torch's version check let through."""

    backward: Backward
    node: int
    overwrite: Overwrite
    count: int = 1


class KeptGradient(Struct, omit_defaults=True):
    """A `.grad` tensor was overwritten in place, and later read without being fetched anew."""

    parameter: ParameterId
    taken: tuple[StackId, ...]  # where `.grad` was fetched before the overwrite
    retaken: tuple[StackId, ...]  # and between the overwrite and the use
    overwritten: StackId
    used: StackId
    iteration: int
    alias: bool = False  # the use was of a separate alias, taken at `taken[0]`
    twice: bool = False  # the operation received the same tensor twice
    references_grew: bool = False
    takes: dict[StackId, int] = {}  # how often each line fetched it
    count: int = 1


class Blockage(Struct):
    """A node that received a gradient and passed on only zeros."""

    op: str
    stack: StackId
    iteration: int
    parameters: tuple[ParameterId, ...]


class Operand(Struct, omit_defaults=True):
    """Counts over a tensor that a node saved."""

    slot: str
    source: int | None = None  # the node that made it
    parameter: ParameterId | None = None
    made: StackId | None = None  # of a constant
    marks: tuple[MarkId, ...] = ()
    names: tuple[Name, ...] = ()
    elements: int = 0
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0
    zeros: int = 0
    lowest: float | None = None  # among the finite values
    highest: float | None = None


class Nonfinite(Struct, omit_defaults=True):
    """A loss or a gradient was NaN or infinite."""

    backward: Backward
    phase: Literal["forward", "backward"]
    operands: dict[int, list[Operand]] = {}  # by node
    node: int | None = None  # the first watched node whose backward gave such a value
    received: bool = False  # that node was itself handed one
    parameters: tuple[ParameterId, ...] = ()
    scaled: bool = False  # by a GradScaler
    backpropagated: bool = True
    applied: bool = False  # a weight was then updated with it
    count: int = 1
    streak: int = 1  # the most backward calls in a row


class SegmentRun(Struct, omit_defaults=True):
    operations: dict[StackId, list[Shape]] = {}  # the latest distinct shapes of each line's results
    parameters: dict[ParameterId, int] = {}  # uses


class Segment(Struct):
    """The code under one checkpoint call, as it ran and as it was recomputed."""

    call: StackId
    reentrant: bool
    forward: SegmentRun
    recomputed: SegmentRun


class CompiledOp(Struct, omit_defaults=True):
    """An operation of a graph that torch.compile captured."""

    op: str
    stack: StackId
    inputs: tuple[int, ...] = ()  # indices into `Record.compiled`
    numbers: tuple[float, ...] = ()  # its plain arguments
    in_place: bool = False
    failed: bool = False  # its graph did not compile


class FunctionFacts(Struct, omit_defaults=True):
    """A custom `autograd.Function`."""

    name: str
    forward: Span | None = None
    backward: Span | None = None
    takes: tuple[int, int | None] = (0, None)  # the least and the most gradients that `backward` accepts
    outputs: int = 0
    inputs: tuple[Shape | None, ...] = ()  # None for an argument that needs no gradient
    returned: tuple[Shape | str | None, ...] | None = None  # a string names the type of what is not a tensor


class Failure(Struct, omit_defaults=True):
    """An exception raised by torch."""

    error: str
    message: str
    stack: StackId
    iteration: int
    op: str = ""
    fatal: bool = False
    count: int = 1
    grad_enabled: bool = True
    switch: StackId | None = None
    in_place: bool = False
    operands: tuple[TensorFacts, ...] = ()  # the roots, for a backward call
    seeds: tuple[TensorFacts | None, ...] = ()
    inputs: tuple[TensorFacts, ...] = ()
    backward: Backward | None = None
    node: int | None = None
    freed: bool = False  # the failing node's saved tensors are gone
    overwrite: Overwrite | None = None
    function: FunctionFacts | None = None
    raised_at: StackId | None = None  # when that is user code that backward called
    parameters: tuple[ParameterId, ...] = ()  # those that DistributedDataParallel looks after
