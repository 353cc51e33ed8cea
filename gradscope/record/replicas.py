"""What one rank knows about its DistributedDataParallel wrappers, and checksums to compare with other ranks."""

from __future__ import annotations

from msgspec import Struct

from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId


class Wrapper(Struct, omit_defaults=True):
    born: StackId
    born_order: int
    ranks: tuple[int, ...]  # of its process group
    averaged: set[ParameterId]  # the parameters whose gradients it averages
    frozen: set[ParameterId]  # in its module, without `requires_grad` when it was made
    ignored: set[ParameterId]
    no_sync: StackId | None = None  # the latest call of `no_sync()`
    steps: int = 0  # that applied gradients of its parameters
    steps_under_no_sync: int = 0  # every forward pass since the previous step ran under `no_sync()`
    steps_without_forward: int = 0  # the wrapper was not called since the previous step


class Checksums(Struct, omit_defaults=True):
    """Of the weights after one step, and of the gradients that it applied. Equal tensors have equal checksums."""

    optimizer: int
    step: int
    iteration: int
    weights: dict[ParameterId, int] = {}
    gradients: dict[ParameterId, int] = {}


class Replication(Struct, omit_defaults=True):
    wrappers: list[Wrapper] = []
    initial: dict[ParameterId, int] = {}  # checksums of the weights before their first step
    checksums: list[Checksums] = []
    exchanged: set[ParameterId] = set()  # weights that the script gave to a collective, after the first step
    exchanges_activations: bool = False  # a forward pass called a collective
    hides_collectives: bool = False  # this torch does not show them, so the two facts above are not known
