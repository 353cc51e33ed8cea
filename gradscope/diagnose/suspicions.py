"""What a rule for a silent fault is made of.

A rule detects suspicions, which have no wording and no severity. The judge turns those of all ranks into verdicts.
The rule then describes each verdict that was not dismissed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from gradscope.diagnose.evidence import Evidence
from gradscope.findings import Finding, Severity
from gradscope.record.gaps import GapKind
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.record.status import ParameterStatus

Details = TypeVar("Details")


@dataclass(frozen=True)
class Excuse:
    """Evidence that a suspicion is harmless or intended."""

    outcome: Literal["dismissed", "note"]
    reason: str  # shown to the user; it completes "because ..."


@dataclass(frozen=True)
class ParameterExcuse:
    """An excuse that the judge tests on each parameter of a suspicion, in the records of all ranks."""

    excuse: Excuse
    holds: Callable[[ParameterStatus], bool]


@dataclass(frozen=True)
class Suspicion(Generic[Details]):
    """One possible fault in one record. Its place, or else its parameters, identify it on other ranks."""

    details: Details  # whatever `describe` needs
    span: Span | None = None
    parameters: Collection[ParameterId] = ()  # that it harms
    seen: int = 1
    chances: int = 0  # how often it could have been seen, in the rule's unit; 0 if that is not known
    iteration: int | None = None  # when it was first seen
    excuses: Sequence[Excuse] = ()
    proven: bool = False  # a result is certainly wrong, which makes it an error
    explains: Collection[ParameterId] = ()  # other parameters, whose symptoms follow from it


@dataclass(frozen=True)
class Rule(Generic[Details]):
    """One kind of silent fault. A code may have several."""

    code: str
    kind: str  # unique among all rules: "never-cleared"
    suspects: str  # for `report --dismissed`: "gradients that are not cleared between updates"
    topic: str  # a few words for the list of what was checked; related rules share them
    detect: Callable[[Evidence], Iterable[Suspicion[Details]]]
    describe: Callable[[Evidence, Verdict[Details]], Finding]
    unit: str = "iteration"  # of `seen` and `chances`
    least_seen: int = 1
    excuses: tuple[ParameterExcuse, ...] = ()
    # It claims that something never happened, which neither a short failed run nor one without operations can show.
    rests_on_absence: bool = False
    blinded_by: tuple[GapKind, ...] = ()  # with such a gap in the record, its suspicions are dismissed
    # Codes or kinds that can be its root cause. Such a finding replaces this one if it covers the same parameters,
    # or, where this one has no parameters, if it ended the script.
    follows_from: tuple[str, ...] = ()
    applies: Callable[[Evidence], bool] = lambda _: True  # whether the run had anything for it to check


@dataclass(frozen=True)
class Verdict(Generic[Details]):
    """The judge's decision. The finding gets its severity, counts and parameters from here."""

    rule: Rule[Details]
    suspicion: Suspicion[Details]
    severity: Severity
    parameters: frozenset[ParameterId]  # those of the suspicion that this verdict is about
    excuse: Excuse | None  # the one that decided it
    record: int  # the index of the record that the suspicion came from
    seen_in: tuple[int, ...]  # all the records that agree

    @property
    def code(self) -> str:
        return self.rule.code

    @property
    def details(self) -> Details:
        return self.suspicion.details

    @property
    def dismissed(self) -> bool:
        return self.excuse is not None and self.excuse.outcome == "dismissed"


def excuses_that_hold(*candidates: tuple[Excuse, object]) -> list[Excuse]:
    """Of pairs of an excuse and a condition, the excuses whose condition is true."""
    return [excuse for excuse, condition in candidates if condition]
