"""Remedies for a module, or a dropout call, that is in the wrong mode."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.places import Span
from gradscope.remedies import Remedy


@dataclass(frozen=True)
class RestoreTrainMode(Remedy):
    after: Span | None  # the statement that holds the evaluation
    place: str

    @property
    def help(self) -> str:
        return f"call `{self.name}.train()` when the evaluation at {self.place} is done, before training goes on"


@dataclass(frozen=True)
class EvaluateInEvalMode(Remedy):
    around: Span | None  # the statement that holds the evaluation

    @property
    def help(self) -> str:
        return f"call `{self.name}.eval()` before the evaluation and `{self.name}.train()` after it"


@dataclass(frozen=True)
class PassTrainingFlag(Remedy):
    """`name` is the flag as the script can spell it at the call, or empty where no module is at hand."""

    keyword: str = "training"  # or "dropout_p", for a function that has no flag

    @property
    def help(self) -> str:
        flag = self.name or "self.training"
        advice = f"pass `training={flag}`"
        if self.keyword == "dropout_p":
            advice = f"pass the rate only in training: `dropout_p=rate if {flag} else 0.0`"
        if not self.name:
            advice += ", handing the flag down from the calling module"
        return advice
