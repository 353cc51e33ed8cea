"""Small summaries of large tensors, left on their device. Call these under `suspended()`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from gradscope.capture.torchapi import readback

CHUNK = 2**18  # elements; it bounds the memory that a fingerprint needs
SAMPLED_ELEMENTS = 256
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_PRIME = 2**31 - 1


def dense_values(tensor: Tensor | None) -> Tensor | None:
    """The real values of a dense tensor; None if it has none that can be read."""
    if tensor is None or tensor.is_sparse:
        return None
    values = readback.readable(tensor)
    if values is None or not values.numel():
        return None
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values


def fingerprint(tensor: Tensor | None) -> Tensor | None:
    """A 64-bit hash of all the bits of a tensor. It is 0 for a tensor of zeros, and None if there is none to read."""
    values = dense_values(tensor)
    if values is None:
        return None
    bits = values.resolve_neg().reshape(-1).view(_INTEGERS[values.element_size()])
    if bits.numel() <= CHUNK:
        return _hash(bits)
    total, *parts = map(_hash, torch.split(bits, CHUNK))
    for part in parts:
        total = total * _MIXERS[0] + part
    return total


def _hash(bits: Tensor) -> Tensor:
    return (bits * _multipliers_for(bits.numel(), bits.device)).sum()


def sample(tensor: Tensor | None) -> Tensor | None:
    """A copy of some elements, which are the same ones for all tensors of one size."""
    values = dense_values(tensor)
    if values is None:
        return None
    return values.take(_sampled_indices(values.numel(), values.device))


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two samples can be compared. A script may cast, move or resize a weight between them."""
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


@functools.lru_cache(maxsize=256)
def _multipliers_for(size: int, device: torch.device) -> Tensor:
    return _multipliers(1 << (size - 1).bit_length(), device)[:size]


@functools.lru_cache(maxsize=64)
def _multipliers(size: int, device: torch.device) -> Tensor:
    """Odd numbers that look random, so that changes to different elements do not cancel."""
    numbers = torch.arange(1, size + 1, device=device)
    for mixer in _MIXERS:
        numbers = numbers * mixer
        numbers = numbers ^ (numbers >> 29)
    return numbers | 1


@functools.lru_cache(maxsize=256)
def _sampled_indices(size: int, device: torch.device) -> Tensor:
    # A prime stride visits no element twice, and does not stay in one column.
    return torch.arange(min(size, SAMPLED_ELEMENTS), device=device) * (_PRIME % size) % size
