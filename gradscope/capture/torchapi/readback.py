"""Every read of a tensor's values. Off the CPU a read waits for the device, so reads are made in batches.

Call these under `suspended()`.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.transfers import deliver as deliver
from gradscope.capture.torchapi.transfers import may_wait
from gradscope.capture.torchapi.transfers import read as read
from gradscope.capture.torchapi.transfers import read_later as read_later

_HALF = frozenset({torch.float16, torch.bfloat16})
_READABLE = _HALF | {torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128}
number_on_cpu = Tensor.item
_is_cpu, _dtype_of = attrgetter("is_cpu"), attrgetter("dtype")


def readable(tensor: Tensor) -> Tensor | None:
    """The dense values that this process holds of a tensor, with no `grad_fn`; None when there are none to read."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        tensor = internals.local_shard(tensor)
        if not internals.holds_own_values(tensor):
            return None
    dtype = tensor.dtype
    if dtype not in _READABLE or tensor.is_nested or internals.is_batched(tensor):
        return None
    if not (tensor.is_cpu or _can_read_device(tensor)):
        return None
    if tensor.layout is not torch.strided:
        return internals.sparse_values(tensor) if tensor.is_sparse else None
    if not internals.storage_size(tensor):  # FSDP frees the storage under live tensors
        return None
    if dtype is torch.complex32:  # few kernels take it
        return torch.view_as_real(tensor.detach())
    if tensor.requires_grad or type(tensor) is not Tensor:
        return tensor.detach()
    return tensor


def _can_read_device(tensor: Tensor) -> bool:
    return not (tensor.is_meta or internals.is_lazy(tensor) or internals.is_capturing(tensor)) and may_wait()


def single_loss_on_cpu(outputs: Sequence[object]) -> float | None:
    """The value of the usual output of a backward call, read with few checks; None for any other outputs."""
    if len(outputs) != 1 or type(loss := outputs[0]) is not Tensor or not loss.is_cpu:
        return None
    if loss.dtype is not torch.float32 or loss.dim() or loss.layout is not torch.strided:
        return None
    return loss.item()


def sums_on_device(tensors: Sequence[object]) -> list[Tensor]:
    """The sum of each tensor that can be read, left on its device for a later `read`."""
    found = []
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (values := readable(tensor)) is not None:
            found.append(values.sum() if values.dim() else values)
    return found


def sums(tensors: Sequence[object]) -> list[complex]:
    """The sum of each tensor that can be read."""
    return read(sums_on_device(tensors))


def are_finite(tensors: Sequence[object]) -> list[bool]:
    """Whether each holds neither NaN nor inf. What cannot be read counts as finite."""
    values = _readable_by_index(tensors)
    # On the CPU a sum is the fastest test, but it can overflow though every element is finite.
    doubtful = [
        tensors[index] if index in values and not has_finite_sum_on_cpu(values[index]) else None
        for index in range(len(tensors))
    ]
    peaks = peaks_on_device(doubtful)
    verdicts = dict(zip(peaks, map(math.isfinite, read(list(peaks.values()))), strict=True))
    return [verdicts.get(index, True) for index in range(len(tensors))]


def has_finite_sum_on_cpu(values: Tensor) -> bool:
    return values.is_cpu and cmath.isfinite(values.sum().item())


def peaks_on_device(tensors: Sequence[object]) -> dict[int, Tensor]:
    """The largest magnitude in each tensor that can be read, by its index, left on its device.

    It cannot overflow and needs no temporary: it is finite if all elements are, and zero if all are.
    """
    values = {index: tensor for index, tensor in _readable_by_index(tensors).items() if tensor.numel()}
    return {index: torch.linalg.vector_norm(tensor, math.inf) for index, tensor in values.items()}


def all_finite(tensors: Sequence[object]) -> bool:
    return all(are_finite(tensors))


def are_zero(tensors: Sequence[object]) -> list[bool]:
    """Whether each holds only zeros. What cannot be read counts as not zero."""
    values = _readable_by_index(tensors)
    has_nonzero = dict(zip(values, read([tensor.any() for tensor in values.values()]), strict=True))
    return [not has_nonzero.get(index, True) for index in range(len(tensors))]


def norms(values: list[Tensor]) -> list[float]:
    """The L2 norms of tensors that `readable` gave."""
    if not values:
        return []
    if all(map(_is_cpu, values)) and _HALF.isdisjoint(map(_dtype_of, values)):
        return list(map(number_on_cpu, internals.foreach_norm(values)))
    on_device: dict[int, Tensor] = {}
    for indices in _by_device_and_dtype(values):
        group = [values[index] for index in indices]
        dtype = torch.float32 if group[0].dtype in _HALF else None  # a norm in float16 overflows at 65,504
        on_device.update(zip(indices, internals.foreach_norm(group, dtype=dtype), strict=True))
    return read([on_device[index] for index in range(len(values))])


def _readable_by_index(tensors: Sequence[object]) -> dict[int, Tensor]:
    found = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor) and (values := readable(tensor)) is not None:
            found[index] = values
    return found


def _by_device_and_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    return list(groups.values())
