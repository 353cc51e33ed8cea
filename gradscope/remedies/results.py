"""Remedies for what a call or a function returns."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class AssignResult(Remedy):
    """A module is called on the variable that `name` gives, as if it worked in place."""

    call: str

    @property
    def help(self) -> str:
        return f"assign the result, since the call does not work in place: `{self.name} = {self.call}`"


@dataclass(frozen=True)
class ReturnNone(Remedy):
    """A custom backward returns nothing for the last arguments of its forward, which are not tensors."""

    missing: int

    @property
    def help(self) -> str:
        return f"return one value for each argument of forward: add `{', None' * self.missing}` to this line"


@dataclass(frozen=True)
class FuseLogarithm(Remedy):
    """`name` is the function whose result goes into a logarithm."""

    fused: str

    @property
    def help(self) -> str:
        return f"use {self.fused} in place of {self.name} followed by log"
