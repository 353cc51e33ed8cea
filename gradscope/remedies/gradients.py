"""Remedies for what happens to gradients between the backward call and the step."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.places import Span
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
class ClearInClosure(Remedy):
    @property
    def help(self) -> str:
        return (
            f"call {self.name}.zero_grad() at the start of the closure; a call before or after the step is not enough"
        )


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
class AddStep(Remedy):
    backward_frames: tuple[Span, ...] = ()  # the call stack of the optimizer's backward call, if it has only one

    @property
    def help(self) -> str:
        if self.backward_frames:
            return f"call {self.name}.step() after the backward call"
        return f"call {self.name}.step() after the backward call that is meant for it"


@dataclass(frozen=True)
class StepOwnOptimizer(Remedy):
    """The step at the cause belongs to another optimizer, which has a step of its own elsewhere."""

    other: str

    @property
    def help(self) -> str:
        return f"step `{self.name}` here instead of `{self.other}`, which already steps on another line"


@dataclass(frozen=True)
class CallBackward(Remedy):
    """`name` is a `backward` method that the statement at the cause only mentions."""

    @property
    def help(self) -> str:
        return f"add the parentheses: `{self.name}()`"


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
