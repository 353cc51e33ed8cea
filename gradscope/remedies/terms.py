"""Remedies for a term of the loss that trains too little, or too much."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.places import Span
from gradscope.remedies import Remedy


@dataclass(frozen=True)
class KeepLocalShard(Remedy):
    """`name` is the list that `all_gather` fills. It is empty where there is no such list to assign to."""

    local: str = ""  # the tensor that this process sends

    @property
    def help(self) -> str:
        differentiable = "gather with torch.distributed.nn.functional.all_gather"
        if not self.name:
            return f"{differentiable}, with grad mode on and nothing detached"
        return (
            f"put the local tensor back after the call, `{self.name}[dist.get_rank()] = {self.local}`,"
            f" or {differentiable}"
        )


@dataclass(frozen=True)
class UseAttached(Remedy):
    """`name` is a cut value that another loss needs as it is. The cause is where this loss reads it."""

    original: str = ""  # the same value with its graph, if the source names one

    @property
    def help(self) -> str:
        if self.original:
            return f"use `{self.original}` here in place of `{self.name}`, which the other loss still needs"
        return f"compute {self.subject('the value')} again for this loss, with its graph; the other loss needs the cut"


@dataclass(frozen=True)
class DetachWeight(Remedy):
    """`name` is the factor of a log-probability in the product at the cause."""

    products: tuple[tuple[Span, int], ...] = ()  # each with 0 if the weight is its left factor, or else 1
    has_own_loss: bool = True  # another term trains what computes it

    @property
    def help(self) -> str:
        text = "detach the weight in this product only"
        if len(self.products) > 1:
            text = "detach the weight in each of these products, and nowhere else"
        if self.name:
            text += f": `{self.name}.detach()`"
        if not self.has_own_loss:
            text += "; then train the value with a loss of its own, such as its squared error"
        return text
