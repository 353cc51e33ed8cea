"""Remedies that change a backward call, or what two of them share."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class DetachShared(Remedy):
    """A value enters a loss that is not meant to train the weights behind it."""

    untrained: str  # those weights, in words

    @property
    def help(self) -> str:
        change = f"use `{self.name}.detach()`" if self.name else "detach the shared tensor"
        return f"{change} here: this loss is not meant to train {self.untrained}"


@dataclass(frozen=True)
class AddLosses(Remedy):
    @property
    def help(self) -> str:
        return "add the losses and call backward once; the gradients are the same"


@dataclass(frozen=True)
class RetainFirst(Remedy):
    same_line: bool = False

    @property
    def help(self) -> str:
        if self.same_line:
            return "pass retain_graph=True, since this line runs over the same graph again"
        return "pass retain_graph=True to this call, and to any later one over this graph but the last"


@dataclass(frozen=True)
class CreateGraph(Remedy):
    """A gradient is part of a loss, and was taken without a graph of its own."""

    @property
    def help(self) -> str:
        return "take this gradient with torch.autograd.grad(..., create_graph=True), so that it can be differentiated"


@dataclass(frozen=True)
class NonReentrant(Remedy):
    @property
    def help(self) -> str:
        return "pass use_reentrant=False"


@dataclass(frozen=True)
class BindLoopVariable(Remedy):
    """A checkpointed closure reads a variable that the loop rebinds."""

    @property
    def help(self) -> str:
        return "pass the module itself to checkpoint, or bind it in the lambda: `lambda x, layer=layer: ...`"
