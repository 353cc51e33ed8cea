"""Remedies for clips, and for gradients that the ranks do not average."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class MoveClip(Remedy):
    """`name` is the optimizer's, and empty for weights that are updated by hand."""

    in_lightning: bool = False

    @property
    def help(self) -> str:
        if self.in_lightning:
            return "clip in on_before_optimizer_step(), or pass gradient_clip_val to the Trainer"
        return f"clip after the backward call and before {f'{self.name}.step()' if self.name else 'the update'}"


@dataclass(frozen=True)
class UnscaleBeforeClip(Remedy):
    """`name` is the optimizer's."""

    scaler: str = "scaler"

    @property
    def help(self) -> str:
        return f"call {self.scaler}.unscale_({self.name}) before the clip, once for each step"


@dataclass(frozen=True)
class ListIterator(Remedy):
    """`name` holds an iterator over parameters."""

    @property
    def help(self) -> str:
        return f"make {self.subject('the iterator')} a list, with list(...), before anything iterates over it"


@dataclass(frozen=True)
class ClipInPlace(Remedy):
    """`name` is the method that returns a new tensor."""

    @property
    def help(self) -> str:
        return f"change the gradient in place, with {self.name}_()"


@dataclass(frozen=True)
class CallWrapper(Remedy):
    """`name` is the DistributedDataParallel wrapper."""

    @property
    def help(self) -> str:
        return f"call {self.subject('the wrapper')} itself in training; only its forward pass arranges the averaging"
