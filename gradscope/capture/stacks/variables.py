"""Finds what the user calls an object, by searching outward from their frames. Runs none of their code."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gradscope.capture.torchapi import internals
from gradscope.record.facts import Name

MOST_OBJECTS = 20_000
MOST_ITEMS = 64  # from each end of a container
MOST_ALIASES = 12
DEEPEST = 8
_OPAQUE = (str, bytes, int, float, complex, type(None), type, ModuleType, range, FrameType)
_MODULE_BOOKKEEPING = frozenset(vars(Module()))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals that leaves no trace in the frame."""
    view = frame.f_locals
    found = dict(view)
    code = frame.f_code
    # Before Python 3.13 the frame keeps that snapshot, and with it tensors that the function goes on to drop.
    if sys.version_info < (3, 13) and code.co_flags & CO_OPTIMIZED and sys.getrefcount(view) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return found


def reachable(frames: list[FrameType], into_modules: bool = True) -> Iterator[tuple[Name, Any]]:
    """Objects by their shortest expressions, nearest first. A tensor is given under each name that it has."""
    queue = deque((name, value, 0) for name, value in _roots(frames))
    seen: dict[int, Any] = {
        id(frame.f_globals): None for frame in frames
    }  # holds what it has seen, so that no id is used twice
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


def names_of(targets: Iterable[object], frames: list[FrameType]) -> dict[int, tuple[Name, ...]]:
    """The names of each target, by its id."""
    names: dict[int, tuple[Name, ...]] = {id(target): () for target in targets}
    for name, value in reachable(frames):
        if id(value) in names and len(names[id(value)]) < MOST_ALIASES:
            names[id(value)] += (name,)
    return names


def parts_of(value: Any) -> list[tuple[str, Any]]:
    try:
        parts = _items(value) + _attributes(value)
    except RuntimeError:  # another thread is changing it
        return []
    return [(suffix, part) for suffix, part in parts if not issubclass(type(part), _OPAQUE)]


def _roots(frames: list[FrameType]) -> Iterator[tuple[Name, Any]]:
    scopes = [(index, variables_of(frame)) for index, frame in enumerate(frames)]
    searched = {id(frame.f_globals) for frame in frames if frame.f_code.co_name == "<module>"}
    for index, frame in enumerate(frames):
        if id(frame.f_globals) not in searched:
            searched.add(id(frame.f_globals))
            scopes.append((index, dict(frame.f_globals)))
    for index, scope in scopes:
        for text, value in scope.items():
            is_name = isinstance(text, str) and text.isidentifier() and not text.startswith("__")
            if is_name and text.strip("_0123456789") and not issubclass(type(value), _OPAQUE):
                yield Name(text, index), value


def _items(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        pairs = dict.items(value)
        ends = [*islice(pairs, MOST_ITEMS), *islice(reversed(pairs), max(0, min(MOST_ITEMS, len(pairs) - MOST_ITEMS)))]
        return [(f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in ends]
    for plain in (list, tuple, deque):
        if issubclass(kind, plain):
            size = plain.__len__(value)
            indices = [*range(min(size, MOST_ITEMS)), *range(max(MOST_ITEMS, size - MOST_ITEMS), size)]
            fields = vars(kind).get("_fields", ())
            return [(f".{fields[at]}" if fields else f"[{at}]", plain.__getitem__(value, at)) for at in indices]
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
    elif kind not in (list, tuple, dict):
        with contextlib.suppress(AttributeError, TypeError):
            found.update(object.__getattribute__(value, "__dict__"))
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
        if issubclass(kind, Module):
            plain = {name: part for name, part in found.items() if name not in _MODULE_BOOKKEEPING}
            found = {**internals.members(value), **plain}
    return [(f".{name}", part) for name, part in found.items()]
