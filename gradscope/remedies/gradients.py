"""Remedies for what happens to gradients between the backward call and the step."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class AddZeroGrad(Remedy):
    """`name` is the optimizer's, and empty for weights that are updated by hand."""

    after_other_loss: bool = False  # the gradients come from the loss of another optimizer

    @property
    def help(self) -> str:
        clear = f"call {self.name}.zero_grad()" if self.name else "set each .grad to None"
        if self.after_other_loss:
            return f"{clear} just before the backward call of its own loss"
        return f"{clear} once for each update, before the backward call or after the update"


@dataclass(frozen=True)
class MoveZeroGrad(Remedy):
    @property
    def help(self) -> str:
        return f"call {self.name}.zero_grad() only after {self.name}.step()"


@dataclass(frozen=True)
class StepAfterBackward(Remedy):
    @property
    def help(self) -> str:
        return "call backward first, then step"


@dataclass(frozen=True)
class CloneGrad(Remedy):
    assigned: bool = False  # to the .grad of another parameter

    @property
    def help(self) -> str:
        if self.assigned:
            return "assign a copy: .grad.clone()"
        return "keep a copy with .grad.clone(), or take the gradients with torch.autograd.grad"


@dataclass(frozen=True)
class RegisterModules(Remedy):
    """`name` is a plain container of modules or parameters."""

    @property
    def help(self) -> str:
        return "hold modules in nn.ModuleList or nn.ModuleDict, and parameters in nn.ParameterList"
