"""Remedies for an optimizer that does not hold the tensors that get the gradients."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.places import Span
from gradscope.remedies import Remedy


@dataclass(frozen=True)
class MakeOptimizerLater(Remedy):
    """The optimizer that `name` gives is made before some of the model's parameters."""

    optimizer_frames: tuple[Span, ...]  # the call stack that makes it
    parameter_frames: tuple[Span, ...]  # the call stack that makes the late parameters

    @property
    def help(self) -> str:
        return (
            f"make {self.subject('the optimizer')} after the model has its final parameters; to change a weight's"
            " values, use copy_() under torch.no_grad()"
        )


@dataclass(frozen=True)
class OptimizeRunningModel(Remedy):
    """The model that `name` gives runs, and the optimizer at the cause holds a copy of it."""

    @property
    def help(self) -> str:
        if self.name:
            return f"build the optimizer from `{self.name}.parameters()`, since `{self.name}` is the model that runs"
        return "build the optimizer from the parameters of the model that runs"


@dataclass(frozen=True)
class WrapParameterLast(Remedy):
    @property
    def help(self) -> str:
        return "wrap it in nn.Parameter as the last step, after any .to(), .cuda() or arithmetic"


@dataclass(frozen=True)
class AssignToParameters(Remedy):
    @property
    def help(self) -> str:
        return "assign to the tensors of model.parameters(); state_dict(), .data and .detach() give other tensors"


@dataclass(frozen=True)
class ReplaceResizedParameter(Remedy):
    """The statement at the cause gives a parameter another shape through `.data`."""

    @property
    def help(self) -> str:
        return (
            "assign a new nn.Parameter instead of resizing the old one through .data,"
            " and make the optimizer again afterwards"
        )
