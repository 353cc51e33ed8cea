"""Observations that the rules weigh. None of them is a verdict: correct programs produce most of them too."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from gradscope.record.graph import Backward, CutId, ParameterId, Shape
from gradscope.record.memory import Shortage
from gradscope.record.places import Span, StackId

CutKind = Literal[
    "detach", "data", "set-data", "escape", "copy", "parameter", "discrete", "cast", "sample",
    "grad-mode", "gradient", "frozen", "nonfinite", "gather",
]  # fmt: skip


class Cut(Struct, omit_defaults=True):
    """A place where a value lost its `grad_fn`, or a constant stopped being finite. Later constants carry it along."""

    kind: CutKind
    op: str
    stack: StackId
    sources: set[ParameterId] = set()  # the leaves that the value came from
    from_history: bool = False  # the value was a computed one, not only a leaf
    switch: StackId | None = None  # where grad mode was turned off
    head: CutId | None = None  # an earlier cut under the same switch, whose value this operation went on with
    order: int = 0  # of its latest occurrence
    iteration: int = 0
    count: int = 0
    graph: int | None = None  # what lay behind the first value that it cut
    evaluating: bool = False  # a running module was in eval mode
    straight_through: bool = False  # it was added back to the very value that it had been taken from
    fed_back: bool = False  # its line ran again on constants only, which derived from its own result
    unconfirmed: bool = False  # on a device: no result of this operation has been read as NaN or inf
    after: set[CutId] = set()  # of an escape: the cuts that the value already carried
    local_in_loss: bool | None = (
        None  # of a gather, if it was examined: a backward call reached the tensor that it sent
    )


class CallSummary(Struct, omit_defaults=True):
    """All the backward calls of one line."""

    first: Backward
    count: int = 0
    order: int = 0  # of the latest
    parameters: set[ParameterId] = set()
    cuts: set[CutId] = field(default_factory=set, name="marks")  # carried by the constants and the leaves of its graphs
    later: list[Backward] = []  # calls whose graphs carried a cut that was new


class Name(Struct, frozen=True, array_like=True):
    text: str  # an expression, such as "self.cache[3]"
    frame: int  # valid in this frame of the stack that goes with it


class Crossing(Struct, omit_defaults=True):
    """A tensor made before the latest backward call entered an operation."""

    made: StackId
    entered: StackId
    names: tuple[Name, ...] = ()
    declared: bool = False  # it is an nn.Parameter, which a write has given a history


class Reuse(Struct):
    """A backward call ran through nodes that earlier calls had run through, and a weight has changed since."""

    backward: Backward
    updates: dict[ParameterId, int]  # when each leaf was last written to, on the clock of `Node.order`


class LiveNodes(Struct, omit_defaults=True):
    """Several passes' nodes of one line that were alive at once. Whether that is a leak is for a rule to say."""

    stack: StackId
    peak: int = 0
    made: int = 0
    walked: int = 0  # of those made, how many a backward call ran through
    accumulators: int = 0  # the leaves' own nodes, which later graphs share; not counted in `walked`
    rewalked: int = 0  # further visits by later backward calls
    rising: int = 0  # the longest run of iterations over which their number grew
    passes: float = 0.0  # the most that were alive during such a run, in units of what one iteration makes
    level: int = 0  # for how many iterations after the latest rise the line ran on while their number stayed the same
    series: list[tuple[int, int]] = []  # iterations and the nodes alive at their ends, thinned
    freed: int = 0  # at the peak, how many were already freed
    bytes_per_node: int = 0
    iteration: int = 0  # when it began


class Holder(Struct, omit_defaults=True):
    """A variable, attribute or container through which such nodes could be reached."""

    name: str
    made: StackId  # of the newest tensor in it
    tensors: int
    nodes: int
    size: int  # bytes of saved tensors
    repeats: int  # how many runs of the line `made` are among those reached
    stacks: tuple[StackId, ...]
    graph: int | None = None
    iteration: int = 0


class Write(Struct, omit_defaults=True):
    op: str
    stack: StackId
    iteration: int
    optimizer: int | None = None
    unversioned: bool = False  # it did not raise the version counter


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
    base_made: StackId | None = None
    inference: bool = False
    cuts: tuple[CutId, ...] = field(default=(), name="marks")
    reached: bool = False  # of an input of `autograd.grad`: the graph holds it
    base_reached: bool = False  # the graph holds what it was made from
    sources: tuple[ParameterId, ...] = ()
    written: Write | None = None  # the latest write to its memory


class Overwrite(Struct, omit_defaults=True):
    """A tensor that was written to after a node had saved it."""

    slot: str
    tensor: TensorFacts
    write: Write | None
    inferred: bool = False  # matched by the version in torch's message, as the node hides what it saved


class HiddenWrite(Struct):
    """An overwrite that torch's version check let through."""

    backward: Backward
    node: int
    overwrite: Overwrite
    count: int = 1


class KeptGradient(Struct, omit_defaults=True):
    """A `.grad` tensor that had been fetched was overwritten in place, and then read."""

    parameter: ParameterId
    overwritten: StackId
    used: StackId
    iteration: int
    retaken: tuple[StackId, ...] = ()  # where it was fetched between the overwrite and the use
    times: int = 1  # how many of the operation's arguments it was
    alias: StackId | None = None  # where the alias was taken, when the use was of an alias older than the overwrite
    takes: dict[StackId, int] = {}  # how often each line fetched this tensor
    generations: int = 0  # after how many overwrites of one tensor this line read it
    references_grew: bool = False  # from one clearing to the next
    count: int = 0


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
    made: StackId | None = None  # of a constant
    cuts: tuple[CutId, ...] = field(default=(), name="marks")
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
    weights: dict[ParameterId, Write | None] = {}  # that were not finite before the call, with their latest writes
    scaled: bool = False  # by a GradScaler
    backpropagated: bool = True
    applied: bool = False  # a weight was then updated with it
    count: int = 1
    streak: int = 1  # the most backward calls in a row


class UnobservedNonfinite(Struct, omit_defaults=True):
    """The latest time that the loss turned NaN or infinite in an iteration that `--sample` did not observe."""

    stack: StackId  # of the backward call
    iteration: int
    count: int = 1  # how often it has turned so
    recovered: bool = False  # a later loss of that line was finite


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
    inputs: tuple[int | None, ...] = ()  # indices into `Record.compiled`; None for an input of the graph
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
    unobserved: bool = False  # it was raised in an iteration that `--sample` did not observe
    count: int = 1
    in_place: bool = False
    operands: tuple[TensorFacts, ...] = ()  # the roots, for a backward call
    seeds: tuple[TensorFacts | None, ...] = ()
    inputs: tuple[TensorFacts, ...] = ()
    backward: Backward | None = None
    rejected: bool = False  # torch refused the arguments before the engine ran
    node: int | None = None
    freed: bool = False  # the failing node's saved tensors are gone
    overwrite: Overwrite | None = None
    values: dict[int, list[Operand]] = {}  # by node, when anomaly mode found a NaN
    function: FunctionFacts | None = None
    raised_at: StackId | None = None  # when that is user code that backward called
    parameters: tuple[ParameterId, ...] = ()  # those that DistributedDataParallel looks after
    shortage: Shortage | None = None  # if an allocation failed
