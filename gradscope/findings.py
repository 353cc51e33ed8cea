"""What the rules conclude, as plain data for the renderers and for repair."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from gradscope.record.graph import Graph, ParameterId
from gradscope.record.keys import FindingKey, finding_key
from gradscope.record.model import Record
from gradscope.record.places import Span
from gradscope.remedies import Remedy

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CheckStatus = Literal["passed", "failed", "inconclusive", "not applicable"]
CHECK_STATUSES: tuple[CheckStatus, ...] = ("failed", "inconclusive", "passed", "not applicable")
Role = Literal[
    "made", "stored", "entered", "freed", "needed", "saved", "written", "cut", "switched", "used", "born",
    "backward", "cleared", "stepped", "optimizer", "taken",
]  # fmt: skip


class Inference(str):
    """A note or a help which says that the cause, or a link on the way to it, was not observed."""


@dataclass(frozen=True)
class Site:
    span: Span
    label: str  # plain text; names stand in `backticks`
    role: Role
    iteration: int | None = None
    frames: tuple[Span, ...] = ()  # the user's call stack there, outermost first

    @property
    def file(self) -> str:
        return self.span.file

    @property
    def line(self) -> int:
        return self.span.line


@dataclass(frozen=True)
class Highlight:
    """A node that the picture must show. `nonfinite` first produces the value, and `spread` receives it."""

    node: int
    kind: Literal["failing", "origin", "carrier", "shared", "saved", "nonfinite", "spread", "flat", "held"]
    label: str = ""


@dataclass(frozen=True)
class Annotation:
    """A box that is no autograd node: a write that hits `node`, or a cut or unused value that should have fed it.

    `end` is a cut that comes after `node`, and `holder` what keeps it alive.
    """

    kind: Literal["write", "cut", "end", "unused", "holder"]
    label: str
    span: Span | None = None
    node: int | None = None
    source: str = ""  # what lies beyond a cut, such as "model.encoder"


@dataclass(frozen=True)
class GraphExcerpt:
    """The graph behind a finding, and what to point at in it."""

    graph: Graph
    iteration: int
    survivors: dict[int, str] = field(default_factory=dict)  # node -> its box: "iteration 1", "before the loop"
    highlights: tuple[Highlight, ...] = ()
    annotations: tuple[Annotation, ...] = ()


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    title: str
    cause: Site | None
    sites: tuple[Site, ...] = ()  # the other places, in order of time
    names: tuple[str, ...] = ()
    remedy: Remedy | str = ""  # plain text where the change is not a mechanical one
    notes: tuple[str, ...] = ()
    count: int = 1
    iteration: int | None = None  # when it first happened
    fatal: bool = False  # it ended the script
    parameters: tuple[ParameterId, ...] = ()  # that it concerns
    excerpt: GraphExcerpt | None = None
    record: int = 0  # an index into `Report.records`, for `excerpt` and `parameters`
    ranks: tuple[int, ...] = ()  # that showed it, in a run of several processes
    chances: int = 0  # how often it could have been seen; 0 if that is not known
    unit: str = "iteration"  # of `count` and `chances`
    unobserved: bool = False  # it happened in an iteration that `--sample` skipped

    def key(self, record: Record) -> FindingKey:
        """What identifies it on other ranks and in other runs. `record` is the one that it was found in."""
        return finding_key(record, self.code, self.cause.span if self.cause else None, self.names)

    @property
    def is_inferred(self) -> bool:
        """Whether its cause was worked out, or is unknown, and was not seen as the program ran."""
        return self.cause is None or any(isinstance(text, Inference) for text in (self.remedy, *self.notes))

    @property
    def help(self) -> str:
        return self.remedy if isinstance(self.remedy, str) else self.remedy.help


@dataclass(frozen=True)
class Dismissal:
    """A suspicion that was not reported, and why."""

    code: str
    suspected: str
    reason: str
    span: Span | None = None
    names: tuple[str, ...] = ()
    record: int = 0  # an index into `Report.records`


@dataclass(frozen=True)
class TermRow:
    """One term of a loss, and what it does to each module."""

    name: str
    span: Span | None
    backward: Span | None
    effects: tuple[str, ...]  # for each column: "trains", "used", "discarded", "cut", or nothing
    cuts: tuple[Span, ...] = ()  # that lie between it and a module that it does not train


@dataclass(frozen=True)
class TermTable:
    modules: tuple[str, ...] = ()
    rows: tuple[TermRow, ...] = ()
    left_out: int = 0  # rows


@dataclass(frozen=True)
class Check:
    """What became of one experiment of `gradscope check`."""

    name: str
    status: CheckStatus
    detail: str  # it may have several lines
    is_listing: bool = False  # it shows measurements, and judges nothing


@dataclass(frozen=True)
class Report:
    records: tuple[Record, ...]  # one for each process that used autograd; never empty
    findings: tuple[Finding, ...]  # most important first
    silenced: int = 0
    exit_status: int | None = None  # None when the run has not ended, or was killed
    ineffective: tuple[str, ...] = ()  # comments and settings that can have no effect
    dismissed: tuple[Dismissal, ...] = ()
    checked: tuple[str, ...] = ()  # the topics of the rules that had something to check
    unchecked: tuple[str, ...] = ()  # those that the run was too short for, or its record too incomplete
    terms: TermTable = TermTable()  # of the first record
    checks: tuple[Check, ...] = ()  # empty unless the run was one of `gradscope check`

    def key_of(self, finding: Finding) -> FindingKey:
        return finding.key(self.records[finding.record])

    @property
    def alarms(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def iterations(self) -> int:
        return max(record.iterations for record in self.records)

    @property
    def nodes(self) -> int:
        return sum(record.nodes for record in self.records)

    @property
    def internal_errors(self) -> list[str]:
        return list(dict.fromkeys(error for record in self.records for error in record.internal_errors))

    @property
    def limits(self) -> list[str]:
        return list(dict.fromkeys(gap.message for record in self.records for gap in record.gaps if gap.message))


@dataclass(frozen=True)
class Answer:
    """Why one parameter, or several that fare alike, does or does not learn."""

    subject: str
    verdict: str
    lines: tuple[tuple[str, str], ...]  # topic and text
    measurements: dict[str, Any] = field(default_factory=dict)  # as `--format json` gives them
