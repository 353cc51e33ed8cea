"""What occupied memory: at the peak of a `gradscope memory` trial, and when an allocation failed."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gradscope.record.graph import Shape
from gradscope.record.places import Span, StackId

MemoryKind = Literal["parameters", "gradients", "optimizer", "activations", "other"]
KINDS: tuple[MemoryKind, ...] = ("parameters", "gradients", "optimizer", "activations", "other")
Phase = Literal["setup", "forward", "backward", "step"]
Use = Literal["", "workspace", "gradient", "recomputed", "checkpoint input", "mapped"]
"""Why memory is needed, apart from nodes and variables. `gradient` is that of an activation."""


class Variable(Struct, frozen=True, array_like=True):
    text: str  # an expression, such as "outputs[3]"
    scope: Span  # what the frame in which it is valid was running


class Allocation(Struct, frozen=True, omit_defaults=True):
    """A block of memory that was alive at the peak."""

    size: int
    kind: MemoryKind
    stack: StackId  # where it was made; for memory that a node's backward made, where that node was made
    op: str = ""  # the call or the autograd node that made it
    phase: Phase = "forward"  # in which it was made
    module: str = ""
    shape: Shape | None = None  # None if no tensor was seen to use it
    dtype: str = ""
    saved_by: str = ""  # a node that still keeps it, such as "SoftmaxBackward0"
    abandoned: bool = False  # no backward call of the trial ran any of the nodes that keep it
    variables: tuple[Variable, ...] = ()
    use: Use = ""


class Level(Struct, array_like=True):
    """The memory in use at one point of an iteration."""

    phase: Phase
    sizes: tuple[int, ...]  # in the order of `KINDS`


class ModuleFacts(Struct, omit_defaults=True):
    """A module that ran."""

    type: str
    children: int = 0
    calls: set[StackId] = set()  # where the user's own code calls it
    sequential: bool = False  # its forward is that of nn.Sequential
    has_switch: bool = False  # it has the `gradient_checkpointing_enable` of transformers, and is in training mode


class GradientDigest(Struct, array_like=True):
    """The gradients of one backward call, for comparing two trials."""

    checksum: int
    norms: tuple[float | None, ...]  # None where it is not finite


class Saving(Struct, omit_defaults=True):
    """A patch that lowered the peak in a trial of its own."""

    summary: str
    diff: str
    peak: int
    step_seconds: float | None
    checks: tuple[str, ...]


class MemoryProfile(Struct, omit_defaults=True):
    device: str
    peak: int
    phase: Phase
    iteration: int
    stack: StackId  # what was running at the peak; in a backward call, where the running node was made
    op: str
    allocations: list[Allocation]
    levels: list[Level]  # over the iteration of the peak, thinned; the highest is the peak
    failed: bool = False  # the peak is the moment at which the program ran out of memory
    from_allocator: bool = True  # otherwise only tensors were counted, and not the workspace of operations
    reserved: int | None = None  # the most that an accelerator's caching allocator held
    borrowed: int = 0  # bytes of tensors whose memory is not torch's, such as NumPy's; not part of the peak
    modules: dict[str, ModuleFacts] = {}
    step_seconds: float | None = None  # the median of the iterations after the first
    gradients: list[GradientDigest] = []
    buffers: int = 0  # a checksum of the modules' buffers after the latest backward call
    savings: list[Saving] = []  # added by the command, once their trials have run

    def size_of(self, kind: MemoryKind) -> int:
        return sum(allocation.size for allocation in self.allocations if allocation.kind == kind)


class SavedMemory(Struct, omit_defaults=True):
    """The tensors that the nodes of one call stack keep for backward."""

    stack: StackId
    size: int = 0
    op: str = ""  # the node that keeps the largest
    shape: Shape = ()  # of the largest
    dtype: str = ""


class Pile(Struct):
    """A variable outside the model through which the graphs of several passes could be reached."""

    name: str
    made: StackId  # of the newest tensor in it
    passes: int
    size: int  # bytes of saved tensors


class Shortage(Struct, omit_defaults=True):
    """What could be reached from the program's variables when an allocation failed."""

    device: str
    saved: list[SavedMemory] = []
    parameters: int = 0  # bytes, as are the next two
    gradients: int = 0
    optimizer_state: int = 0
    variables: dict[str, int] = {}  # the largest of the other tensors, by name
    pile: Pile | None = None  # the largest
    node: tuple[str, StackId] | None = None  # whose backward asked for the memory
    evaluating: bool = False  # a module in eval mode was building a graph
    stepping: bool = False  # an optimizer's step asked for the memory
