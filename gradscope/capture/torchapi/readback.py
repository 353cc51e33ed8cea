"""Every read of a tensor's values. Off the CPU a read waits for the device, so reads are made in batches.

Call these under `suspended()`.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradscope.capture.torchapi import internals
from gradscope.record.facts import Operand

FINGERPRINT_SAMPLES = 64
_HALF = (torch.float16, torch.bfloat16)


def read(tensors: Sequence[Tensor]) -> list[Any]:
    """The values of small tensors: a number for each scalar, and a list for each vector.

    One transfer serves each device and dtype, however many tensors there are.
    """
    if all(tensor.is_cpu for tensor in tensors):
        return [tensor.tolist() for tensor in tensors]
    results: list[Any] = [None] * len(tensors)
    for indices in _by_device_and_dtype(tensors):
        numbers = iter(torch.cat([tensors[index].reshape(-1) for index in indices]).tolist())
        for index in indices:
            if tensors[index].dim():
                results[index] = list(islice(numbers, tensors[index].numel()))
            else:
                results[index] = next(numbers)
    return results


def readable(tensor: Tensor) -> Tensor | None:
    """The dense values that this process holds of a tensor, with no `grad_fn`; None when there are none to read."""
    tensor = internals.local_shard(tensor)
    if not internals.is_plain(tensor) or tensor.is_meta or tensor.is_nested or internals.is_batched(tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() < 2:
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if tensor.is_sparse:
        return internals.sparse_values(tensor)
    # FSDP frees the storage under live tensors.
    if tensor.layout is not torch.strided or not internals.storage_size(tensor):
        return None
    return tensor.detach() if tensor.requires_grad else tensor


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
    totals = read([tensor.sum() for tensor in values.values()])
    # A sum can overflow though every element is finite.
    doubtful = [index for index, total in zip(values, totals, strict=True) if not cmath.isfinite(total)]
    verdicts = dict(zip(doubtful, read([values[index].isfinite().all() for index in doubtful]), strict=True))
    return [verdicts.get(index, True) for index in range(len(tensors))]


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
    if all(tensor.is_cpu and tensor.dtype not in _HALF for tensor in values):
        return [norm.item() for norm in internals.foreach_norm(values)]
    on_device: dict[int, Tensor] = {}
    for indices in _by_device_and_dtype(values):
        group = [values[index] for index in indices]
        dtype = torch.float32 if group[0].dtype in _HALF else None  # a norm in float16 overflows at 65,504
        on_device.update(zip(indices, internals.foreach_norm(group, dtype=dtype), strict=True))
    return read([on_device[index] for index in range(len(values))])


def fingerprints(tensors: Sequence[Tensor]) -> list[str]:
    """For each tensor, a text that changes when its values do; empty if it cannot be read.

    They stay in this process: the record holds no tensor contents.
    """
    digests = {}
    for index, values in _readable_by_index(tensors).items():
        flat = values.reshape(-1)
        digests[index] = torch.cat([flat.sum(0, keepdim=True), flat[:: max(1, len(flat) // FINGERPRINT_SAMPLES)]])
    texts = dict(zip(digests, map(repr, read(list(digests.values()))), strict=True))
    return [texts.get(index, "") for index in range(len(tensors))]


def count_unusual_values(slot: str, tensor: Tensor) -> Operand | None:
    """Count the zeros, NaNs and infinities of a saved tensor, and find the range of its finite values."""
    is_integer = tensor.layout is torch.strided and not (tensor.is_floating_point() or tensor.is_complex())
    if is_integer and tensor.numel() == 1:
        tensor = tensor.float()
    values = readable(tensor)
    if values is None or not values.numel():
        return None
    if values.is_complex():
        values = values.abs()
    zeros, lowest, highest = read([(values == 0).sum(), values.min(), values.max()])
    operand = Operand(slot, elements=values.numel(), zeros=zeros)
    if not (cmath.isfinite(lowest) and cmath.isfinite(highest)):
        is_unusual = ~values.isfinite()
        counts = [values.isnan().sum(), values.isposinf().sum(), values.isneginf().sum()]
        ends = [values.masked_fill(is_unusual, torch.inf).min(), values.masked_fill(is_unusual, -torch.inf).max()]
        operand.nan, operand.positive_inf, operand.negative_inf, lowest, highest = read(counts + ends)
    if lowest <= highest:
        operand.lowest, operand.highest = lowest, highest
    return operand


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
