"""Remedies for a write in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradscope.remedies import Remedy


@dataclass(frozen=True)
class OutOfPlace(Remedy):
    spelling: str  # of the same operation when it makes a new tensor
    of_view: bool = False

    @property
    def help(self) -> str:
        text = f"make a new tensor instead: {self.spelling}"
        if self.of_view:
            text += "; or .clone() the view where it is made"
        return text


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

    write: Literal["unseen", "max_norm", "element", "refill"]

    @property
    def help(self) -> str:
        tensor = self.subject()
        wordings = {
            "unseen": f"give this operation its own copy: pass it a .clone() of {tensor}",
            "max_norm": "max_norm rescales the table on each lookup: do the lookup first,"
            f" or use a .clone() of {tensor} in the earlier operation",
            "element": f"write into a copy of {tensor}, or .clone() what is read from it",
            "refill": f"write after the backward call, or let the earlier operation use a .clone() of {tensor}",
        }
        return wordings[self.write]


@dataclass(frozen=True)
class MoveStep(Remedy):
    """The optimizer that `name` gives steps between a forward pass and a backward call over it."""

    @property
    def help(self) -> str:
        return (
            f"call {self.name}.step() after the last backward call over this graph,"
            " or run the forward pass again after the step"
        )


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
