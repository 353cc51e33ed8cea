"""Keeps an experiment repeatable, and apart from the program's own state."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NoReturn, Protocol

import torch
from torch import Generator, Tensor

from gradscope.capture.torchapi import internals


class Inconclusive(Exception):
    """An experiment cannot give an answer. The message says why, to the user."""


def failure_text(error: Exception) -> str:
    if isinstance(error, Inconclusive):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


class RandomSource(Protocol):
    def get_state(self) -> Tensor: ...

    def set_state(self, state: Tensor, /) -> object: ...


class _DeviceGenerator:
    """The default generator of an accelerator, which most backends show only through two functions."""

    def __init__(self, backend: ModuleType) -> None:
        self.get_state = backend.get_rng_state
        self.set_state = backend.set_rng_state


class TorchRandomState:
    """The state of some of torch's generators."""

    def __init__(self, generators: Iterable[RandomSource]) -> None:
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


class RandomState(TorchRandomState):
    """Also the global generators of Python and NumPy, which the user's own code may draw from."""

    def __init__(self, generators: Iterable[RandomSource]) -> None:
        super().__init__(generators)
        self._python = random.getstate()
        self._numpy: Any = sys.modules.get("numpy.random")
        self._numpy_state = self._numpy and self._numpy.get_state()

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)


def default_generators(device_types: Iterable[str]) -> list[RandomSource]:
    generators: list[RandomSource] = [torch.default_generator]
    for device_type in device_types:
        backend = getattr(torch, device_type, None)
        if device_type == "cuda":
            generators += torch.cuda.default_generators
        elif backend is not None and hasattr(backend, "get_rng_state"):
            generators.append(_DeviceGenerator(backend))
    return generators


class Noise:
    """Random tensors from a generator of the experiment's own."""

    def __init__(self) -> None:
        self._generator = Generator().manual_seed(0)

    def normal(self, like: Tensor) -> Tensor:
        dtype = torch.complex64 if like.is_complex() else torch.float32
        return torch.randn(like.shape, generator=self._generator, dtype=dtype, device="cpu").to(like)

    def shuffled(self, tensor: Tensor) -> Tensor:
        order = torch.randperm(tensor.numel(), generator=self._generator, device="cpu")
        return tensor.reshape(-1)[order.to(tensor.device)].reshape(tensor.shape)


@contextmanager
def isolated(generators: Sequence[RandomSource], device_types: Iterable[str]) -> Iterator[None]:
    """Run without autocast and without talking to other ranks, and leave the generators as they were."""
    with ExitStack() as stack:
        stack.callback(RandomState(generators).restore)
        for device in device_types:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # The other ranks may not be doing the same experiment, so a collective could wait for ever.
            stack.enter_context(internals.before_collectives(_refuse_collective))
        yield


@contextmanager
def frozen(weights: Iterable[Tensor]) -> Iterator[None]:
    """Keep gradients from these leaves: the backward of a reversible layer fills `.grad` by itself."""
    trainable = [weight for weight in weights if internals.is_plain(weight) and weight.is_leaf and weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def _refuse_collective(*_arguments: object) -> NoReturn:
    raise Inconclusive("it communicates with other ranks")
