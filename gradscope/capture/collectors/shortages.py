"""Finds what holds the memory when an allocation has failed. It reads only sizes, so it needs no device memory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, takewhile
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamps, stamp_of
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.stacks.variables import Variables, variables_of
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.capture.torchapi.internals import AccumulateGrad, AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.process.tracebacks import is_own
from gradscope.record.facts import Name
from gradscope.record.memory import Pile, SavedMemory, Shortage
from gradscope.torch_errors import failed_device

MOST_NODES = 200_000  # the host may be short of memory too
MOST_STACKS = 200
MOST_VARIABLES = 4
MOST_GROUPS = 32


class _Tally:
    """Counts each storage on one device once."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._counted: set[int] = set()

    def add(self, tensor: Tensor) -> int:
        """The bytes of a tensor that have not been counted yet."""
        tensor = internals.local_shard(tensor)
        storage = internals.storage_of(tensor)
        if storage in self._counted or self._device not in (str(tensor.device), tensor.device.type):
            return 0
        self._counted.add(storage)
        return internals.storage_size(tensor)


class Shortages:
    def __init__(self, context: Context, user: UserCode, variables: Variables, stamps: Stamps) -> None:
        self._context = context
        self._user = user
        self._variables = variables
        self._stamps = stamps

    def measure(self, error: BaseException, frames: list[FrameType], given: Sequence[Any]) -> Shortage:
        """`frames` are the whole stack, outermost first, and `given` the arguments of the call that failed.

        Call this under `suspended()`.
        """
        own_frames = [frame for frame in frames if self._user.owns(frame)]
        library_frames = [frame for frame in frames if not (self._user.owns(frame) or is_own(frame.f_code))]
        named = list(self._variables.reachable(own_frames))
        # In a library's model, only its own frames refer to the graph so far.
        unnamed = [value for frame in library_frames for value in variables_of(frame).values()]
        values = [*given, *(value for _, value in named), *unnamed]
        tensors = tensors_in(values, [])
        roots = [node for tensor in tensors if (node := internals.grad_fn_of(tensor)) is not None]
        nodes = walk(roots, MOST_NODES)

        shortage = Shortage(_device(error, tensors))
        tally = _Tally(shortage.device)
        _count_weights(shortage, tally, values, nodes)
        outside = list(takewhile(lambda frame: frame.f_code is not internals.MODULE_CALL, frames))
        depth = sum(map(self._user.owns, outside))
        shortage.pile = self._largest_pile([pair for pair in named if pair[0].frame < depth], shortage.device)
        shortage.saved = self._saved_by(nodes, tally)
        sizes: Counter[str] = Counter()
        for name, value in named:
            if issubclass(type(value), Tensor):
                sizes[_group_of(name)] += tally.add(value)
        shortage.variables = {name: size for name, size in sizes.most_common(MOST_VARIABLES) if size}
        callers = [frame.f_locals["self"] for frame in frames if frame.f_code is internals.MODULE_CALL]
        shortage.evaluating = bool(callers) and not internals.is_training(callers[0])
        shortage.stepping = self._context.thread.stepping is not None
        return shortage

    def _largest_pile(self, named: list[tuple[Name, Any]], device: str) -> Pile | None:
        groups: dict[str, list[AutogradNode]] = {}
        for name, value in named:
            if issubclass(type(value), Tensor) and stamp_of(node := internals.grad_fn_of(value)):
                groups.setdefault(_group_of(name), []).append(node)
        piles = []
        for text, roots in islice(groups.items(), MOST_GROUPS):
            nodes = walk(roots, MOST_NODES)
            newest = max(filter(None, map(stamp_of, roots)), key=lambda stamp: stamp.order)
            made = self._stamps.adopt(newest).site
            passes = len({stamp.order for stamp in filter(None, map(stamp_of, nodes)) if stamp.site is made})
            if passes > 1:
                tally = _Tally(device)
                for node in nodes:
                    if type(node) is AccumulateGrad:
                        tally.add(node.variable)
                piles.append(Pile(text, made.id, passes, sum(saved.size for saved in self._saved_by(nodes, tally))))
        return max(piles, key=lambda pile: pile.size, default=None)

    def _saved_by(self, nodes: list[AutogradNode], tally: _Tally) -> list[SavedMemory]:
        by_stack: dict[int, SavedMemory] = {}
        largest: Counter[int] = Counter()
        stamped = [(self._stamps.adopt(stamp), node) for node in nodes if (stamp := stamp_of(node))]
        # The earliest node that saves a tensor is the nearest to the line that made it.
        for stamp, node in sorted(stamped, key=lambda pair: pair[0].order):
            for _, tensor in internals.saved_tensors(node, self._context.saved_hooks_used):
                if not (size := tally.add(tensor)):
                    continue
                saved = by_stack.setdefault(stamp.site.id, SavedMemory(stamp.site.id))
                saved.size += size
                if size > largest[saved.stack] and not tensor.is_nested:
                    largest[saved.stack] = size
                    saved.op, saved.shape = node.name(), tuple(tensor.shape)
                    saved.dtype = str(tensor.dtype).removeprefix("torch.")
        return sorted(by_stack.values(), key=lambda saved: -saved.size)[:MOST_STACKS]


def _group_of(name: Name) -> str:
    """The items of a list share one name."""
    return re.sub(r"\[\d+\]", "[...]", name.text)


def _device(error: BaseException, tensors: list[Tensor]) -> str:
    """The device that torch's message names, or else the accelerator that the program uses."""
    devices = Counter(tensor.device.type for tensor in tensors if not tensor.is_cpu and not tensor.is_meta)
    if isinstance(error, MemoryError):
        return "cpu"
    return failed_device(str(error)) or max(devices, key=devices.__getitem__, default="cpu")


def _count_weights(shortage: Shortage, tally: _Tally, values: list[Any], nodes: list[AutogradNode]) -> None:
    weights = [node.variable for node in nodes if type(node) is AccumulateGrad]
    states: list[Tensor] = []
    for value in values:
        if issubclass(type(value), Module):
            weights += [member for member in internals.members(value).values() if isinstance(member, Parameter)]
        elif issubclass(type(value), Optimizer):
            weights += [weight for group in vars(value).get("param_groups", ()) for weight in group["params"]]
            for state in vars(value).get("state", {}).values():
                if isinstance(state, dict):
                    tensors_in(state.values(), states)
    shortage.parameters = sum(map(tally.add, weights))
    shortage.gradients = sum(tally.add(weight.grad) for weight in weights if weight.is_leaf and weight.grad is not None)
    shortage.optimizer_state = sum(map(tally.add, states))
