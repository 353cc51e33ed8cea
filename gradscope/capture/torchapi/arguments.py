"""Finds the tensors among the arguments or the results of a call into torch."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Parameter

PLAIN = frozenset({int, float, bool, str, slice, type(None), type(...)})
_LONG_LIST = 64
_DEEPEST = 3


def tensors_in(values: Any, found: list[Tensor], depth: int = 0) -> list[Tensor]:
    """Add the tensors in `values`, and in its lists and tuples, to `found`, and return that."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            found.append(value)
        elif kind in PLAIN:
            continue
        elif issubclass(kind, (list, tuple)):
            if depth < _DEEPEST and (len(value) < _LONG_LIST or _ends_in_tensor(value)):
                tensors_in(value, found, depth + 1)
        elif issubclass(kind, Tensor):
            found.append(value)
    return found


def _ends_in_tensor(value: Any) -> bool:
    """Test only the last item: long lists are usually plain data, and not worth reading through."""
    while issubclass(type(value), (list, tuple)) and value:
        value = value[-1]
    return issubclass(type(value), Tensor)
