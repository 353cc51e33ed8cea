"""Names modules and leaves as the user would: `model.layers.0.weight`."""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradscope.capture.gaps import GapLog
from gradscope.capture.leaves.registry import Leaves
from gradscope.capture.stacks.usercode import UserCode, frames_from
from gradscope.capture.stacks.variables import Variables, parts_of
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.walk import leaves_under

SEARCHES_PER_LINE = 20
FREE_SEARCHES = 3  # of each line; further ones must fit the budget of time
_CONVERSIONS = ("ToCopy", "Mul", "Div", "Clone")


@dataclass(frozen=True)
class ModelPath:
    """Where a module or a tensor sits in a model."""

    name: str
    unregistered: str = ""  # the attribute that hides it from `.parameters()`
    in_library: bool = False
    model: str = ""  # the name of the outermost module
    provisional: bool = False  # found inside a constructor, before the user has named the object


class Naming:
    def __init__(self, gaps: GapLog, user: UserCode, variables: Variables, leaves: Leaves) -> None:
        self._gaps = gaps
        self._user = user
        self._variables = variables
        self._leaves = leaves
        self._modules: dict[int, tuple[weakref.ref[Module], ModelPath]] = {}
        self.classes: dict[str, str] = {}  # by the modules' names
        self._placed: set[int] = set()  # the leaves whose names are final
        self._searches: Counter[tuple[str, int]] = Counter()

    def of_module(self, module: Module, frame: FrameType) -> str:
        path = self._path_of(module)
        if path is None or path.provisional:
            running = running_modules(frame)
            if len(running) == 1 and not internals.members(module):
                return type(module).__name__  # such as a loss, which scripts often make anew for each call
            with suspended():
                self._name_models(frame)
                for outer in reversed(running):
                    if self._path_of(outer) is None:
                        self._name_contents(outer, ModelPath(type(outer).__name__, model=type(outer).__name__))
            path = self._path_of(module)
        return path.name if path else type(module).__name__

    def of_object(self, target: object) -> str:
        """The shortest expression for an object, such as an optimizer; empty if none is found."""
        if not self._may_search(sys._getframe(1)):
            return ""
        frames = self._user.frames(sys._getframe(1))
        return next((name.text for name, value in self._variables.reachable(frames) if value is target), "")

    def name_new_leaves(self) -> None:
        """Search the user's variables for the leaves that have no name yet. Call it while those are in scope."""
        if not self._leaves.unnamed:
            return
        unnamed, self._leaves.unnamed = self._leaves.unnamed, []
        frame = sys._getframe(1)  # not our own frame, which would then hold itself
        with suspended():
            if any(leaf.id not in self._placed for leaf in unnamed):
                self._name_models(frame)
            alive = {}
            for leaf in unnamed:
                if not leaf.facts.name and (tensor := leaf.value.tensor()) is not None:
                    alive[leaf] = tensor
            if alive and self._may_search(frame):
                names = self._variables.names_of(alive.values(), self._user.frames(frame))
                for leaf, tensor in alive.items():
                    leaf.facts.name = next((name.text for name in names[id(tensor)]), "")

    def _may_search(self, frame: FrameType | None) -> bool:
        """Ration the searches, which are slow, of a line that makes new objects in every iteration."""
        asking = next(filter(self._user.owns, frames_from(frame)), None)
        line = (asking.f_code.co_filename, asking.f_lineno) if asking else ("", 0)
        self._searches[line] += 1
        count = self._searches[line]
        if count > SEARCHES_PER_LINE or (count > FREE_SEARCHES and not self._variables.has_time_left()):
            self._gaps.note("name-searches")
            return False
        return True

    def _name_models(self, frame: FrameType | None) -> None:
        """Name every model within the user's reach. A module that lies inside another takes its name from there."""
        if not self._may_search(frame):
            return
        frames = self._user.frames(frame)
        reachable = self._variables.reachable(frames, into_modules=False)
        modules = [(name, value) for name, value in reachable if issubclass(type(value), Module)]
        inner: set[int] = set()
        for _, module in modules:
            if id(module) not in inner:
                inner.update(id(part) for part, _ in self._contents(module, ModelPath(""))[1:])
        for name, module in modules:
            if id(module) in inner:
                continue
            path = self._path_of(module)
            if path is None or path.provisional:
                text = type(module).__name__ if name.text in ("self", "cls") else name.text
                path = ModelPath(text, model=text, provisional=frames[name.frame].f_code.co_name == "__init__")
            self._name_contents(module, path)

    def _path_of(self, module: Module) -> ModelPath | None:
        known = self._modules.get(id(module))
        return known[1] if known and known[0]() is module else None

    def _name_contents(self, root: Module, root_path: ModelPath) -> None:
        earlier: dict[str, ModelPath] = {}  # of the modules that already have a name, by their place in this model
        for part, path in self._contents(root, root_path):
            if issubclass(type(part), Module):
                known = self._path_of(part)
                if known is None or known.provisional:
                    known = _beside_siblings(path, earlier)
                    self._modules[id(part)] = weakref.ref(part), known
                    self.classes[known.name] = type(part).__name__
                elif known.name != path.name:
                    earlier[path.name] = known
            elif (tensor := _leaf_behind(part)) is not None:
                if tensor is not part:
                    path = replace(path, unregistered=path.name)
                if earlier:
                    self._name_leaf(tensor, _beside_siblings(path, earlier))
                self._name_leaf(tensor, path)

    def _name_leaf(self, tensor: Tensor, path: ModelPath) -> None:
        leaf = self._leaves.of(tensor)
        facts = leaf.facts
        if leaf.id not in self._placed:
            if not path.provisional:
                self._placed.add(leaf.id)
            facts.name, facts.model = path.name, path.model
            facts.unregistered, facts.in_library = path.unregistered, path.in_library
        elif path.model != facts.model and not path.provisional:
            facts.other_name = path.name

    def _contents(self, root: Module, root_path: ModelPath) -> list[tuple[Any, ModelPath]]:
        """A module and every module and tensor under it, the registered ones first."""
        contents: list[tuple[Any, ModelPath]] = []
        registered: deque[tuple[Any, ModelPath]] = deque([(root, root_path)])
        unregistered: deque[tuple[Any, ModelPath]] = deque()
        seen: set[int] = set()
        while registered or unregistered:
            part, path = (registered or unregistered).popleft()
            if id(part) in seen:
                continue
            seen.add(id(part))
            contents.append((part, path))
            if issubclass(type(part), Module):
                if not type(part).__module__.startswith("torch."):
                    path = replace(path, in_library=not self._user.owns_class(type(part)))
                registered += _registered_parts(part, path)
                unregistered += _unregistered_parts(part, path)
        return contents


def _beside_siblings(path: ModelPath, earlier: dict[str, ModelPath]) -> ModelPath:
    """Name what was added to a model after the model itself, as an adapter is, like the parts around it."""
    owner = path.name
    while earlier and (owner := owner.rpartition(".")[0]):
        if known := earlier.get(owner):
            return replace(path, name=known.name + path.name[len(owner) :], model=known.model)
    return path


def running_modules(frame: FrameType) -> list[Module]:
    """The modules that are being called, innermost first."""
    return [caller.f_locals["self"] for caller in frames_from(frame) if caller.f_code is internals.MODULE_CALL]


def is_evaluating() -> bool:
    """Whether one of the running modules is in eval mode."""
    return not all(map(internals.is_training, running_modules(sys._getframe())))


def _registered_parts(module: Module, path: ModelPath) -> list[tuple[Any, ModelPath]]:
    parts = []
    for key, part in internals.members(module).items():
        if key == internals.COMPILED_ORIGINAL:
            parts.append((part, path))
        elif part is not None:
            parts.append((part, replace(path, name=f"{path.name}.{key}")))
    return parts


def _unregistered_parts(module: Module, path: ModelPath) -> list[tuple[Any, ModelPath]]:
    members = internals.members(module)
    parts = []
    for suffix, part in parts_of(module):
        if suffix[1:] not in members:
            holder = path.name + suffix
            parts += _unpack(part, replace(path, name=holder, unregistered=path.unregistered or holder))
    return parts


def _unpack(value: Any, path: ModelPath, depth: int = 0) -> list[tuple[Any, ModelPath]]:
    """The modules and trainable tensors in a plain attribute."""
    kind = type(value)
    if issubclass(kind, Module) or (issubclass(kind, Tensor) and value.requires_grad):
        return [(value, path)]
    found = []
    if depth <= 1 and issubclass(kind, (list, tuple, dict)):
        for suffix, part in parts_of(value):
            found += _unpack(part, replace(path, name=path.name + suffix), depth + 1)
    return found


def _leaf_behind(tensor: Tensor) -> Tensor | None:
    """The tensor itself if it can be trained, or the leaf that it is a mere conversion of (`Parameter.to()`)."""
    node = internals.grad_fn_of(tensor)
    if node is None:
        return tensor if tensor.requires_grad or type(tensor) is not Tensor else None
    if node.name().startswith(_CONVERSIONS) and len(leaves := leaves_under(node, 3)) == 1:
        return leaves[0]
    return None
