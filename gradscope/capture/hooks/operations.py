"""Works out once, for each of torch's functions, what the observer must do about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from gradscope import ops
from gradscope.capture.collectors.watching import Watch, Watches
from gradscope.capture.torchapi.internals import GRAD_MODE_SWITCH, PROFILER_BRACKETS, TENSOR_MODULE
from gradscope.ops import Trait
from gradscope.record.facts import CutKind

_COMPUTED_ATTRIBUTES = ("data", "grad", "T", "mT", "H", "mH", "real", "imag")
_WATCHED_SETTERS = ("data", "grad", "requires_grad")
_SPECIAL = (
    "grad", "grad=", "data=", "requires_grad=", "requires_grad_", "detach_", "register_hook", "retain_grad",
    "register_post_accumulate_grad_hook", "backward", "autograd.grad", GRAD_MODE_SWITCH,
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Operation:
    name: str  # a setter's ends in "="
    inert: bool  # it only asks about a tensor's form
    special: bool  # it has a handler of its own
    writes: bool  # to its first argument
    refills: bool  # it writes without reading the values that it replaces
    may_write: bool  # its name does not tell whether it writes to an argument
    escapes: bool
    values_used: int | None  # how many leading tensors give values, not only a shape or a type; None for all
    cut: CutKind | None
    cast: bool
    singular: bool  # it can make NaN or inf from finite numbers
    additive: bool
    ordinary: bool  # it is neither inert nor special, and writes nothing
    watch: Watch | None  # the collectors that chose to hear of it


def classify(function: Callable[..., Any], watches: Watches) -> Operation:
    name, inert = _name_and_inertness(function)
    op = ops.of_call(name)
    special, writes = name in _SPECIAL, ops.writes_in_place(name)
    may_write = name.startswith("embedding") or _is_foreign(function)
    return Operation(
        name=name,
        inert=inert,
        special=special,
        writes=writes,
        refills=writes and op.has(Trait.REFILLS),
        may_write=may_write,
        ordinary=not (inert or special or writes or may_write),
        escapes=op.has(Trait.LEAVES_TORCH),
        values_used=_values_used(op),
        cut=_cut_kind(name, op),
        cast=op.has(Trait.CASTS),
        singular=op.has(Trait.NONFINITE_RESULT),
        additive=op.has(Trait.ADDITIVE),
        watch=None if inert or special else watches.of(name),
    )


def _name_and_inertness(function: Callable[..., Any]) -> tuple[str, bool]:
    name = str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        attribute = str(getattr(getattr(function, "__self__", None), "__name__", ""))
        if name == "__get__":
            return attribute, attribute not in _COMPUTED_ATTRIBUTES
        return f"{attribute}=", attribute not in _WATCHED_SETTERS
    if name == "grad":
        return "autograd.grad", False
    is_profiler = name.startswith(PROFILER_BRACKETS)  # around each step
    return name, is_profiler or ops.of_call(name).has(Trait.READS_FORM | Trait.INSPECTS)


def _values_used(op: ops.Op) -> int | None:
    if op.has(Trait.COPIES_FORM):
        return 0
    return 1 if op.has(Trait.READS_FIRST_ONLY) else None


def _cut_kind(name: str, op: ops.Op) -> CutKind | None:
    if op.has(Trait.DETACHES):
        return "data" if name == "data" else "detach"
    return "copy" if op.has(Trait.COPIES_VALUES) else None


def _is_foreign(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType:
        return function.__module__ not in ("torch.nn.functional", "torch.functional", TENSOR_MODULE)
    return type(function).__name__.startswith("OpOverload")
