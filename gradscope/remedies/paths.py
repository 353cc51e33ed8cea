"""Remedies that restore the gradient's path through one expression."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class RebindInsteadOfData(Remedy):
    @property
    def help(self) -> str:
        return "bind the name to the new tensor instead; autograd does not record an assignment to .data"


@dataclass(frozen=True)
class UnwrapParameter(Remedy):
    @property
    def help(self) -> str:
        return (
            "use the computed tensor as it is, since a Parameter starts a new graph;"
            " torch.func.functional_call runs a module with it"
        )


@dataclass(frozen=True)
class EnableGrad(Remedy):
    """The finding's `cut` site runs with grad mode off, and its `switched` site turns it off."""

    @property
    def help(self) -> str:
        return (
            f"compute {self.subject('this')} with grad mode on, or under torch.enable_grad();"
            " to keep weights fixed, use requires_grad_(False) on them"
        )


@dataclass(frozen=True)
class ClearCache(Remedy):
    """The cache that `name` gives is filled with grad mode off, and used in training."""

    @property
    def help(self) -> str:
        return f"fill {self.subject('the cache')} only while torch.is_grad_enabled(), or clear it after evaluation"


@dataclass(frozen=True)
class StraightThrough(Remedy):
    op: str  # whose derivative is zero, such as "round"

    @property
    def help(self) -> str:
        return f"use a straight-through estimator, `x + (x.{self.op}() - x).detach()`, or a smooth approximation"


@dataclass(frozen=True)
class ConnectedZero(Remedy):
    """A constant zero stands in for the loss. `name` is a tensor in scope there that has a graph."""

    @property
    def help(self) -> str:
        if self.name:
            return f"use a zero that is part of the graph, `{self.name}.sum() * 0.0`, or skip such a batch"
        return "use a zero that is part of the graph, such as the model's output.sum() * 0.0, or skip such a batch"


@dataclass(frozen=True)
class ScalarSeed(Remedy):
    """The gradient that `name` gives has one element, and the output has no dimensions."""

    @property
    def help(self) -> str:
        return "make the gradient a tensor with no dimensions, such as torch.tensor(1.0)"


@dataclass(frozen=True)
class DropOnceDifferentiable(Remedy):
    """`name` is the class of the custom Function."""

    @property
    def help(self) -> str:
        return (
            f"remove @once_differentiable from the backward of {self.subject('the Function')}; that backward must"
            " then compute with torch operations, on saved inputs and outputs only"
        )


@dataclass(frozen=True)
class KeepPositive(Remedy):
    """The argument of the call at the cause reaches zero or falls below it."""

    alternative: str = ""  # a further way, in words

    @property
    def help(self) -> str:
        text = "keep its argument above zero: apply .clamp(min=1e-8) to it inside the call"
        if self.alternative:
            return f"{text}; {self.alternative}"
        return text


@dataclass(frozen=True)
class ClampInside(Remedy):
    """The argument of the call at the cause reaches 1 or -1."""

    @property
    def help(self) -> str:
        return "clamp its argument strictly inside the range: `clamp(-1 + 1e-6, 1 - 1e-6)`"
