"""Small summaries of tensors, left on their device in float32 so that one `readback.read` fetches many.

Call these under `suspended()`.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradscope.capture.torchapi.readback import number_on_cpu, readable

SAMPLED_ELEMENTS = 2048
_SMALLEST_EXACT_NORM = 1e-15  # its square is far above the smallest float32


def size_of(tensor: Tensor) -> Tensor | None:
    """For `norm_from`: the L2 norm, with the extremes if it may be out of range. None if the tensor cannot be read."""
    values = _real_values(tensor)
    if values is None:
        return None
    if not values.numel():
        return values.new_zeros(3, dtype=torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.float32 if values.element_size() < 4 else None)
    if values.is_cpu and _SMALLEST_EXACT_NORM < number_on_cpu(norm) < math.inf:
        return norm
    return torch.stack([norm, *torch.aminmax(values)])


def norm_from(size: float | list[float]) -> float:
    """The norm in what `size_of` gave. Where the squares left the range of the type, the largest element stands in."""
    if not isinstance(size, list):
        return size
    norm, lowest, highest = size
    largest = max(-lowest, highest)
    if math.isinf(norm) or norm < largest:
        return largest
    return norm


def blocked_units(received: Tensor, passed: Tensor, axis: int) -> Tensor | None:
    """Count the positions along an axis at which a gradient arrived and only zeros left."""
    before, after = readable(received), readable(passed)
    if before is None or after is None or before.shape != after.shape or before.dim() < 2 or not before.numel():
        return None
    others = [other for other in range(before.dim()) if other != axis]
    is_blocked = before.any(others) & ~after.any(others)
    return is_blocked.sum(dtype=torch.float32).reshape(1)


def sample_of(tensor: Tensor) -> Tensor | None:
    """A copy of evenly spaced elements: of all, if the tensor is small."""
    values = _real_values(tensor)
    if values is None or not values.numel():
        return None
    size, sample = values.numel(), values.flatten()
    if size > SAMPLED_ELEMENTS:
        stride = math.ceil(size / SAMPLED_ELEMENTS)
        while math.gcd(stride, size) > 1:  # or the sample would keep to a few columns
            stride += 1
        sample = sample[::stride]
    return sample.float() if sample.element_size() < 4 else sample.clone()


def _real_values(tensor: Tensor) -> Tensor | None:
    values = readable(tensor)
    if values is not None and values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values
