"""Autograd graphs, and the backward calls that ran over them."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from gradscope.record.places import StackId

Shape = tuple[int, ...]
ParameterId = int
"""An index into `Record.parameters`."""
CutId = int
"""An index into `Record.cuts`."""


class Saved(Struct, frozen=True, array_like=True):
    """A tensor that a node keeps for its backward."""

    slot: str  # torch's name for it: "self", "result", "weight"
    shape: Shape
    size: int  # bytes; 0 for a parameter, or for memory that an earlier node of the graph already counts


class Node(Struct, omit_defaults=True):
    op: str  # "AddmmBackward0"; "AccumulateGrad" for a leaf
    stack: StackId
    inputs: tuple[int, ...] = ()  # the nodes whose outputs it consumed, as indices into `Graph.nodes`
    shape: Shape | None = None
    order: int = 0  # larger is later; the nodes of one call into torch share a value
    age: int = 0  # how many iterations before the graph's own it was made
    parameter: ParameterId | None = None  # of a leaf
    saved: tuple[Saved, ...] = ()
    cuts: tuple[CutId, ...] = field(default=(), name="marks")  # carried by the constants that entered here
    freed_by: StackId | None = None  # an earlier backward call
    freed_age: int = 0
    visits: int = 0  # earlier backward calls that ran through it


class Graph(Struct, omit_defaults=True):
    nodes: list[Node]
    roots: tuple[int, ...]
    truncated: bool = False  # nodes far from the roots were left out


class Backward(Struct, omit_defaults=True):
    """One call of `.backward()` or `autograd.grad`."""

    stack: StackId
    iteration: int
    kind: Literal["backward", "grad"]
    graph: int | None = None  # an index into `Record.graphs`; calls over equal graphs share one
    retain_graph: bool = False
    create_graph: bool = False
