"""Notes the loss of every backward call, the failing one too. The record keeps only one for each iteration."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from gradscope.capture.torchapi import internals
from gradscope.capture.tracer import Tracer


def note_losses(folder: str) -> None:
    running: list[object] = []  # a reentrant checkpoint makes calls within the user's, and theirs are no losses

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not Tracer.attached or running or internals.is_compiling() or internals.is_transformed():
                return original(outputs, *args, **kwargs)
            rank = internals.distributed_rank() or 0
            with open(os.path.join(folder, str(rank)), "a", encoding="ascii") as file:
                file.write(f"{Tracer.attached[-1].iterations} {_total(outputs)!r}\n")
            running.append(None)
            try:
                return original(outputs, *args, **kwargs)
            finally:
                running.pop()

        return run_backward

    for owner in (torch.autograd, torch.autograd.graph):
        if hasattr(owner, internals.ENGINE_SEAM):
            setattr(owner, internals.ENGINE_SEAM, noting(getattr(owner, internals.ENGINE_SEAM)))


def _total(outputs: Any) -> float:
    with internals.unobserved():
        values = [internals.readable(one) for one in outputs if isinstance(one, torch.Tensor)]
        return sum((complex(one.sum().item()).real for one in values if one is not None), 0.0)
