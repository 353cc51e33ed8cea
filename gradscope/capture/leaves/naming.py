"""Names modules and their parameters as the user would: `model.layers.0.weight`."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from gradscope.capture.stacks.usercode import frames_from
from gradscope.capture.stacks.variables import parts_of, reachable
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.walk import leaves_under

if TYPE_CHECKING:
    from gradscope.capture.session import Session

SEARCHES_PER_LINE = 20


@dataclass(frozen=True)
class Place:
    """Where something sits in a model."""

    name: str
    unregistered: str = ""
    in_library: bool = False
    model: str = ""  # the name of the outermost module
    provisional: bool = False  # found inside a constructor, before the user has named the object


class Naming:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._modules: dict[int, tuple[weakref.ref[Module], Place]] = {}
        self._searches: Counter[tuple[str, int]] = Counter()

    def of_module(self, module: Module, frame: FrameType) -> str:
        place = self._place_of(module)
        if place is None or place.provisional:
            running = running_modules(frame)
            if len(running) == 1 and not internals.members(module):
                return type(module).__name__  # such as a loss, which scripts often make anew for each call
            with internals.unobserved():
                self.survey(frame)
                for outer in running[::-1]:
                    if self._place_of(outer) is None:
                        self._adopt(outer, Place(type(outer).__name__, model=type(outer).__name__))
            place = self._place_of(module)
        return place.name if place else type(module).__name__

    def may_search(self, frames: list[FrameType]) -> bool:
        """Searches are slow, so a line that makes new objects in every iteration gets only a few."""
        line = (frames[-1].f_code.co_filename, frames[-1].f_lineno) if frames else ("", 0)
        self._searches[line] += 1
        return self._searches[line] <= SEARCHES_PER_LINE

    def survey(self, frame: FrameType | None) -> None:
        """Name every model within the user's reach. A module that lies inside another takes its name from there."""
        frames = self._session.user.frames(frame)
        if not self.may_search(frames):
            return
        found = [(name, value) for name, value in reachable(frames, False) if issubclass(type(value), Module)]
        inner: set[int] = set()
        for _, module in found:
            if id(module) not in inner:
                inner.update(id(part) for part, _ in self._contents(module, Place(""))[1:])
        for name, module in found:
            if id(module) not in inner:
                text = type(module).__name__ if name.text in ("self", "cls") else name.text
                known = self._place_of(module)
                fresh = Place(text, model=text, provisional=frames[name.frame].f_code.co_name == "__init__")
                self._adopt(module, known if known and not known.provisional else fresh)

    def _place_of(self, module: Module) -> Place | None:
        known = self._modules.get(id(module))
        return known[1] if known and known[0]() is module else None

    def _adopt(self, root: Module, root_place: Place) -> None:
        for part, place in self._contents(root, root_place):
            if issubclass(type(part), Module):
                if (known := self._place_of(part)) is None or known.provisional:
                    self._modules[id(part)] = weakref.ref(part), place
            elif (tensor := _leaf_behind(part)) is not None:
                hidden = place if tensor is part else replace(place, unregistered=place.name)
                self._session.leaves.place(tensor, hidden)

    def _contents(self, root: Module, root_place: Place) -> list[tuple[Any, Place]]:
        """A module and every module and tensor under it, the registered ones first."""
        contents: list[tuple[Any, Place]] = [(root, root_place)]
        hidden: list[tuple[Any, Place]] = []
        seen = {id(root)}
        done = 0
        while done < len(contents):
            module, place = contents[done]
            done += 1
            if issubclass(type(module), Module):
                if not type(module).__module__.startswith("torch."):
                    place = replace(place, in_library=not self._session.user.owns_class(type(module)))
                members = internals.members(module)
                for key, part in members.items():
                    if part is not None and id(part) not in seen:
                        seen.add(id(part))
                        name = place.name if key == internals.COMPILED_ORIGINAL else f"{place.name}.{key}"
                        contents.append((part, replace(place, name=name)))
                for suffix, part in parts_of(module):
                    if suffix[1:] not in members:
                        holder = place.name + suffix
                        hidden += _unpack(part, replace(place, name=holder, unregistered=place.unregistered or holder))
            while done == len(contents) and hidden:
                part, place = hidden.pop(0)
                if id(part) not in seen:
                    seen.add(id(part))
                    contents.append((part, place))
        return contents


def running_modules(frame: FrameType) -> list[Module]:
    """Innermost first."""
    return [one.f_locals["self"] for one in frames_from(frame) if one.f_code is internals.MODULE_CALL]


def is_evaluating() -> bool:
    return any(not vars(module).get("training", True) for module in running_modules(sys._getframe()))


def _unpack(value: Any, place: Place, depth: int = 0) -> list[tuple[Any, Place]]:
    """The modules and trainable tensors in a plain attribute."""
    kind = type(value)
    if issubclass(kind, Module) or (issubclass(kind, Tensor) and value.requires_grad):
        return [(value, place)]
    if depth > 1 or not issubclass(kind, (list, tuple, dict)):
        return []
    parts = ((part, replace(place, name=place.name + suffix)) for suffix, part in parts_of(value))
    return [found for part, inner in parts for found in _unpack(part, inner, depth + 1)]


def _leaf_behind(tensor: Tensor) -> Tensor | None:
    """The tensor itself if it can be trained, or the leaf that it is a mere conversion of (`Parameter.to()`)."""
    node = internals.history_of(tensor)
    if node is None:
        return tensor if tensor.requires_grad or type(tensor) is not Tensor else None
    converted = node.name().startswith(("ToCopy", "Mul", "Div", "Clone")) and len(leaves := leaves_under(node, 3)) == 1
    return leaves[0] if converted else None
