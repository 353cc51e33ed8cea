"""Sorts torch's functions by what they can do to a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.torchapi.internals import GRAD_MODE_SWITCH, PROFILER_BRACKETS, TENSOR_MODULE
from gradscope.record.facts import CutKind


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INERT = _names(
    "size dim ndimension numel nelement stride storage_offset element_size is_floating_point is_complex is_contiguous"
    " is_inference data_ptr untyped_storage get_device __len__ __hash__ __dir__ _is_view has_names is_pinned"
    " is_shared _has_compatible_shallow_copy_type is_conj is_neg"
)
_COMPUTED_ATTRIBUTES = _names("data grad T mT H mH real imag")
_WATCHED_SETTERS = _names("data grad requires_grad")
_AUGMENTED = _names(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__"
    " __ixor__ __ilshift__ __irshift__"
)
_LEAVES_VALUES = _names("requires_grad_ detach_ share_memory_ rename_")
_ESCAPES = _names("item tolist numpy __array__ __float__ __int__ __complex__")
_FORM_ONLY = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full"
    " new new_empty_strided"
)
_FIRST_ONLY = _names("type_as expand_as view_as reshape_as to resize_as_")
_CASTS = _names("long int short char byte bool to type type_as")
_SINGULAR = _names(
    "div div_ true_divide divide __truediv__ __rdiv__ __rtruediv__ __idiv__ __itruediv__ reciprocal log log_ log2"
    " log10 log1p sqrt rsqrt exp pow acos asin atanh logit std var inverse"
)
_CUTS: dict[str, CutKind] = {
    "detach": "detach", "data": "data", "tensor": "copy", "new_tensor": "copy", "as_tensor": "copy", "asarray": "copy",
    "Variable": "detach",
}  # fmt: skip
_SPECIAL = _names(
    f"grad grad= data= requires_grad= requires_grad_ detach_ register_hook retain_grad {GRAD_MODE_SWITCH}"
    " register_post_accumulate_grad_hook backward autograd.grad"
)
_PLAIN = frozenset({int, float, bool, str, slice, type(None), type(...)})
_LONG_LIST = 64


@dataclass(frozen=True, slots=True)
class Operation:
    name: str  # a setter's ends in "="
    inert: bool  # it only asks about a tensor's form
    special: bool  # it has a handler of its own
    writes: bool  # to its first argument
    may_write: bool  # its name does not tell whether it writes to an argument
    escapes: bool
    values_used: int | None  # how many leading tensors give values, not only a shape or a type; None for all
    cut: CutKind | None
    cast: bool
    singular: bool  # it can make NaN or inf from finite numbers
    additive: bool
    ordinary: bool  # it is neither inert nor special, and writes nothing


def classify(function: Callable[..., Any]) -> Operation:
    name = str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    inert = name in _INERT or name.startswith(PROFILER_BRACKETS)  # the profiler's brackets around each step
    if name in ("__get__", "__set__", "__delete__"):
        attribute = str(getattr(getattr(function, "__self__", None), "__name__", ""))
        inert = attribute not in (_COMPUTED_ATTRIBUTES if name == "__get__" else _WATCHED_SETTERS)
        name = attribute if name == "__get__" else f"{attribute}="
    elif name == "grad":
        name = "autograd.grad"
    underscored = name.endswith("_") and not name.endswith("__") and name not in _LEAVES_VALUES
    special, writes = name in _SPECIAL, underscored or name in _AUGMENTED
    may_write = name.startswith("embedding") or _is_foreign(function)
    return Operation(
        name=name,
        inert=inert,
        special=special,
        writes=writes,
        may_write=may_write,
        ordinary=not (inert or special or writes or may_write),
        escapes=name in _ESCAPES,
        values_used=0 if name in _FORM_ONLY else 1 if name in _FIRST_ONLY else None,
        cut=_CUTS.get(name),
        cast=name in _CASTS,
        singular=name in _SINGULAR,
        additive=name.strip("_") in ("add", "sub", "radd", "rsub"),
    )


def _is_foreign(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType:
        return function.__module__ not in ("torch.nn.functional", "torch.functional", TENSOR_MODULE)
    return type(function).__name__.startswith("OpOverload")


def tensors_in(values: Any, found: list[Tensor], depth: int = 0) -> list[Tensor]:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            found.append(value)
        elif kind in _PLAIN:
            continue
        elif issubclass(kind, (list, tuple)):
            if depth < 3 and (len(value) < _LONG_LIST or _leads_to_tensor(value)):
                tensors_in(value, found, depth + 1)
        elif issubclass(kind, Tensor):
            found.append(value)
    return found


def _leads_to_tensor(value: Any) -> bool:
    """Long lists are usually plain data, and not worth reading through."""
    while issubclass(type(value), (list, tuple)) and value:
        value = value[-1]
    return issubclass(type(value), Tensor)
