"""Remedies for what a loss is given: tensors of the wrong shape, or values on the wrong scale."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.places import Span
from gradscope.remedies import Remedy


@dataclass(frozen=True)
class Reshaping:
    """A call to append to one operand."""

    operand: Span
    text: str  # the operand as the script spells it; empty if it is long
    suffix: str  # ".squeeze(1)"
    place: str = ""  # its file and line, where that is not the finding's own


@dataclass(frozen=True)
class MatchShapes(Remedy):
    shape: str  # that all should have
    changes: tuple[Reshaping, ...]

    @property
    def help(self) -> str:
        steps = []
        for change in self.changes:
            step = f"use `{change.text}{change.suffix}`"
            if not change.text:
                step = f"apply `{change.suffix}` to the other operand"
            steps.append(f"{step} at {change.place}" if change.place else step)
        return f"give the per-sample values one shape, {self.shape}: {', and '.join(steps)}"


@dataclass(frozen=True)
class RemoveActivation(Remedy):
    """The activation at the cause is needed by nothing that ran, other than the consumer."""

    activation: str
    consumer: str

    @property
    def help(self) -> str:
        return (
            f"remove the {self.activation}, so that `{self.consumer}` gets the logits;"
            " apply it separately wherever you need probabilities, as for predictions"
        )


@dataclass(frozen=True)
class RemoveSecondActivation(Remedy):
    activation: str
    consumer: Span

    @property
    def help(self) -> str:
        return f"remove the second {self.activation}: {self.subject('its input')} already holds probabilities"


@dataclass(frozen=True)
class UseLogSoftmax(Remedy):
    """The softmax at the cause is needed by nothing that ran, other than the consumer."""

    @property
    def help(self) -> str:
        return "use log_softmax in place of the softmax, and take .exp() of it wherever you need probabilities"


@dataclass(frozen=True)
class ConvertArgument(Remedy):
    """Put one argument on the scale that its consumer expects, and leave the tensor as it is for other code."""

    argument: Span | None
    suffix: str  # ".log_softmax(-1)"
    consumer: str
    wanted: str  # "log-probabilities"

    @property
    def help(self) -> str:
        if self.name:
            return f"give `{self.consumer}` {self.wanted}: pass `{self.name}{self.suffix}`"
        return f"give `{self.consumer}` {self.wanted}: apply `{self.suffix}` to the argument"


@dataclass(frozen=True)
class PassAs(Remedy):
    """Give a distribution its parameter under the other keyword."""

    call: Span | None
    keyword: str

    @property
    def help(self) -> str:
        return f"pass {self.subject('the values')} to the distribution as `{self.keyword}=`"
