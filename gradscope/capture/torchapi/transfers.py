"""Brings small tensors to the host. Off the CPU that waits for the device, so one transfer carries all it can."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradscope.capture.torchapi.internals import no_autocast

Receiver = Callable[[list[Any]], object]

MOST_WAITING = 10_000  # beyond this, waiting for the device costs less than the queue
_is_cpu = attrgetter("is_cpu")


class RefusedRead(Exception):
    """The host may not wait for the device now. Only the values that were asked for are lost."""


class _Queue:
    """What waits for the next transfer. The engine's device threads add to it too."""

    waiting: deque[tuple[Sequence[Tensor], Receiver]] = deque()  # noqa: RUF012 - there is one for the process
    may_wait = True


def read(tensors: Sequence[Tensor]) -> list[Any]:
    """The values of small tensors: a number for each scalar, and a flat list for each vector.

    One transfer serves each device, however many tensors there are. It also delivers what `read_later` was given.
    """
    if all(map(_is_cpu, tensors)):
        return [tensor.tolist() for tensor in tensors]
    return _read_with_queue(tensors)


def read_later(tensors: Sequence[Tensor], receive: Receiver) -> None:
    """Give `receive` what `read` would: at once on the CPU, and else with the next transfer, at no further wait.

    Each backward call has one transfer before it and one after. `receive` must not raise, and must hold no graph.
    If the read is refused, it is never called.
    """
    if all(map(_is_cpu, tensors)):
        receive([tensor.tolist() for tensor in tensors])
        return
    _Queue.waiting.append((tensors, receive))
    if len(_Queue.waiting) > MOST_WAITING:
        deliver()


def deliver() -> None:
    """Make the transfer that `read_later` is waiting for, if there is any."""
    if _Queue.waiting:
        _read_with_queue([])


@contextmanager
def without_waiting() -> Iterator[None]:
    """Refuse every read from a device, which may be stuck."""
    _Queue.may_wait = False
    try:
        yield
    finally:
        _Queue.may_wait = True


def may_wait() -> bool:
    return _Queue.may_wait


def _read_with_queue(tensors: Sequence[Tensor]) -> list[Any]:
    queued = []
    while _Queue.waiting:
        queued.append(_Queue.waiting.popleft())
    values = iter(_transfer([*tensors, *(tensor for batch, _ in queued for tensor in batch)]))
    own = list(islice(values, len(tensors)))
    for batch, receive in queued:
        receive(list(islice(values, len(batch))))
    return own


def _transfer(tensors: list[Tensor]) -> list[Any]:
    if not _Queue.may_wait:
        raise RefusedRead("the process was being terminated")
    by_device: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for index, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, {}).setdefault(tensor.dtype, []).append(index)
    results: list[Any] = [None] * len(tensors)
    for by_dtype in by_device.values():
        with no_autocast():
            vectors = [torch.cat([tensors[index].reshape(-1) for index in indices]) for indices in by_dtype.values()]
        for indices, vector in zip(by_dtype.values(), _to_host(vectors), strict=True):
            numbers = iter(vector.tolist())
            for index in indices:
                tensor = tensors[index]
                results[index] = list(islice(numbers, tensor.numel())) if tensor.dim() else next(numbers)
    return results


def _to_host(vectors: list[Tensor]) -> list[Tensor]:
    """Copy vectors of different dtypes as one run of bytes. No dtype holds them all, and MPS has no float64."""
    as_bytes = [vector.view(torch.uint8) for vector in vectors]
    try:
        on_host = torch.cat(as_bytes).cpu()
    except RuntimeError as error:
        raise RefusedRead(str(error).partition("\n")[0]) from None
    parts = torch.split(on_host, [len(part) for part in as_bytes])
    return [part.clone().view(vector.dtype) for part, vector in zip(parts, vectors, strict=True)]
