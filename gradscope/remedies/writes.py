"""Remedies for a write in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class OutOfPlace(Remedy):
    spelling: str  # of the same operation when it makes a new tensor

    @property
    def help(self) -> str:
        return f"make a new tensor instead: {self.spelling}"


@dataclass(frozen=True)
class DropInplace(Remedy):
    """`inplace=True` or `out=`, on the module that `name` gives or else on the call."""

    argument: Literal["inplace=True", "out="] = "inplace=True"

    @property
    def help(self) -> str:
        if self.name:
            return f"remove {self.argument} from `{self.name}`"
        return f"remove {self.argument} from this call, and use its result"


@dataclass(frozen=True)
class CloneSaved(Remedy):
    """The write has to stay, so backward needs a copy of its own."""

    write: Literal["unseen", "max_norm", "element", "rows", "refill"]

    @property
    def help(self) -> str:
        tensor = self.subject()
        wordings = {
            "unseen": f"give this operation its own copy: pass it a .clone() of {tensor}",
            "max_norm": "max_norm rescales the table on each lookup: do the lookup first,"
            f" or use a .clone() of {tensor} in the earlier operation",
            "element": f"write into a copy: put `{self.name} = {self.name}.clone()` before this line",
            "rows": f"add .clone() to what is read from {tensor}, so that backward keeps a copy",
            "refill": f"let the earlier operation use a .clone() of {tensor}, or write after the backward call",
        }
        return wordings[self.write]


@dataclass(frozen=True)
class MoveStep(Remedy):
    """The optimizer that `name` gives steps between a forward pass and a backward call over it."""

    has_own_loss: bool = False  # another backward call gives it the gradients that it applies

    @property
    def help(self) -> str:
        step = f"{self.name}.step()"
        if self.has_own_loss:
            return (
                f"run the forward pass again after {step}, and compute the later loss from that; or, if both losses"
                f" are meant to train these weights, call {step} after the last backward call"
            )
        return f"call {step} after the backward call"


@dataclass(frozen=True)
class CloneView(Remedy):
    @property
    def help(self) -> str:
        return f"make {self.subject('the view')} a tensor of its own: add .clone() where it is made"


@dataclass(frozen=True)
class MoveWrite(Remedy):
    @property
    def help(self) -> str:
        return f"change {self.subject('the weight')} after the backward call, or before the forward pass"


@dataclass(frozen=True)
class WriteWithoutGrad(Remedy):
    @property
    def help(self) -> str:
        return f"change {self.subject('the weight')} under `with torch.no_grad():`"
