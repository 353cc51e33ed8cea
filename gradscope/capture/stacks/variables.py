"""Finds what the user calls an object, by searching outward from their frames. Runs none of their code."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import islice, pairwise, takewhile
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradscope.capture.gaps import GapLog
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Name

MOST_OBJECTS = 20_000
MOST_ITEMS = 64  # from each end of a container
MOST_ALIASES = 12
DEEPEST = 8
FREE_SECONDS = 0.05
SHARE_OF_RUN = 0.05
_OPAQUE = (str, bytes, int, float, complex, type(None), type, ModuleType, range, FrameType)
_MODULE_BOOKKEEPING = frozenset(vars(Module()))
_TENSOR_ATTRIBUTES = frozenset({"requires_grad", "grad_fn", "grad", "is_leaf", "__getattribute__"})
_WAYS_TO_LOCALS = frozenset({"locals", "f_locals", "getargvalues"})
# Through the descriptors of `type` itself, since a metaclass can override both.
_class_dict = vars(type)["__dict__"].__get__
_class_mro = vars(type)["__mro__"].__get__


class Variables:
    def __init__(self, user: UserCode, gaps: GapLog) -> None:
        self._user = user
        self._gaps = gaps
        self._started = time.process_time()
        self._seconds = 0.0  # spent on searches

    def has_time_left(self) -> bool:
        """Whether a search that can be done without fits the budget."""
        return self._seconds <= FREE_SECONDS + SHARE_OF_RUN * (time.process_time() - self._started)

    def reachable(self, frames: list[FrameType] | None = None, into_modules: bool = True) -> Iterator[tuple[Name, Any]]:
        """Objects by their shortest expressions, nearest first. A tensor is given under each name that it has.

        The search starts from `frames`, or else from the user's frames that are running.
        """
        if frames is None:
            frames = self._user.frames(sys._getframe(1))
        began = time.process_time()
        try:
            yield from self._search(frames, into_modules)
        finally:
            self._seconds += time.process_time() - began

    def names_of(self, targets: Iterable[object], frames: list[FrameType] | None = None) -> dict[int, tuple[Name, ...]]:
        """The names of each target, by its id."""
        names: dict[int, tuple[Name, ...]] = {id(target): () for target in targets}
        for name, value in self.reachable(frames):
            if id(value) in names and len(names[id(value)]) < MOST_ALIASES:
                names[id(value)] += (name,)
        return names

    def _search(self, frames: list[FrameType], into_modules: bool) -> Iterator[tuple[Name, Any]]:
        queue = deque((name, value, 0) for name, value in _roots(frames))
        # It holds what it has seen, so that no id is used twice.
        seen: dict[int, Any] = {id(frame.f_globals): None for frame in frames}
        budget = MOST_OBJECTS
        while queue:
            name, value, depth = queue.popleft()
            kind = type(value)
            if issubclass(kind, Tensor):
                yield name, value
            elif id(value) not in seen:
                seen[id(value)] = value
                yield name, value
                if budget > 0 and depth < DEEPEST and (into_modules or not issubclass(kind, Module)):
                    for suffix, part in parts_of(value):
                        budget -= 1
                        queue.append((Name(name.text + suffix, name.frame), part, depth + 1))
        if budget <= 0:
            self._gaps.note("name-searches")


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals that leaves no trace in the frame."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Here `f_locals` refreshes the one dict that the function also gets from `locals()`.
    if _asks_for_its_locals(code):
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    if sys.getrefcount(snapshot) <= 3:  # the frame would keep it, with tensors that the function goes on to drop
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def parts_of(value: Any) -> list[tuple[str, Any]]:
    """The items and attributes of an object, each with the text that leads from the object to it."""
    try:
        parts = _items(value) + _attributes(value)
    except RuntimeError:  # another thread is changing it
        return []
    return [(suffix, part) for suffix, part in parts if not _is_opaque(type(part))]


def _is_opaque(kind: type) -> bool:
    """Whether the search leaves values of this type alone: plain data, and tensors that run code when they are read."""
    if not issubclass(kind, Tensor):
        return issubclass(kind, _OPAQUE)
    subclasses = takewhile(lambda base: base is not Tensor, _class_mro(kind))
    return any(not _TENSOR_ATTRIBUTES.isdisjoint(_class_dict(subclass)) for subclass in subclasses)


@functools.lru_cache(maxsize=1024)
def _asks_for_its_locals(code: CodeType) -> bool:
    if not _WAYS_TO_LOCALS.isdisjoint(code.co_names):
        return True
    if "vars" not in code.co_names:
        return False
    pairs = pairwise(dis.get_instructions(code))
    return any(load.argval == "vars" and "CALL" in call.opname and not call.arg for load, call in pairs)


def _roots(frames: list[FrameType]) -> Iterator[tuple[Name, Any]]:
    scopes = [(index, variables_of(frame)) for index, frame in enumerate(frames)]
    searched = {id(frame.f_globals) for frame in frames if frame.f_code.co_name == "<module>"}
    for index, frame in enumerate(frames):
        if id(frame.f_globals) not in searched:
            searched.add(id(frame.f_globals))
            scopes.append((index, dict(frame.f_globals)))
    for index, scope in scopes:
        for text, value in scope.items():
            is_name = type(text) is str and text.isidentifier() and not text.startswith("__")
            if is_name and text.strip("_0123456789") and not _is_opaque(type(value)):
                yield Name(text, index), value


def _items(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        pairs = dict.items(value)
        from_end = max(0, min(MOST_ITEMS, len(pairs) - MOST_ITEMS))
        ends = [*islice(pairs, MOST_ITEMS), *islice(reversed(pairs), from_end)]
        return [(f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in ends]
    for plain in (list, tuple, deque):
        if issubclass(kind, plain):
            size = plain.__len__(value)
            indices = [*range(min(size, MOST_ITEMS)), *range(max(MOST_ITEMS, size - MOST_ITEMS), size)]
            fields = _class_dict(kind).get("_fields")
            if type(fields) is tuple and len(fields) == size:
                return [(f".{fields[index]}", plain.__getitem__(value, index)) for index in indices]
            return [(f"[{index}]", plain.__getitem__(value, index)) for index in indices]
    return []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    found: dict[str, Any] = {}
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
    elif kind is MethodType:
        found["__self__"] = value.__self__
    elif kind is not list and kind is not tuple and kind is not dict:
        found = _stored_attributes(value)
        if issubclass(kind, Module):
            plain = {name: part for name, part in found.items() if name not in _MODULE_BOOKKEEPING}
            found = {**internals.members(value), **plain}
    return [(f".{name}", part) for name, part in found.items()]


def _stored_attributes(value: Any) -> dict[str, Any]:
    """Read `__dict__` and `__slots__` through Python's own descriptors, which no property can stand in for."""
    found: dict[str, Any] = {}
    for kind in _class_mro(type(value)):
        members = _class_dict(kind)
        descriptor = members.get("__dict__")
        is_native = type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType
        # A proxy written in C, such as wrapt's, would hand the question on to the object that it wraps.
        if is_native and type(members.get("__class__")) is not GetSetDescriptorType:
            with contextlib.suppress(AttributeError, TypeError):
                found.update(dict.items(descriptor.__get__(value)))
        if "__slots__" in members:
            for name, slot in members.items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(value)
    return found
