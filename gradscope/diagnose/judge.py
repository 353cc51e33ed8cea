"""Decides what is reported: pools the ranks, applies excuses, sets severities, and tells causes from symptoms."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict
from gradscope.findings import SEVERITIES, Finding, Severity
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId
from gradscope.record.keys import ParameterKey, PlaceKey, place_key
from gradscope.record.status import ParameterStatus

ITERATIONS_FOR_ABSENCE = 3


@dataclass(frozen=True)
class Described:
    """A finding, and the verdict behind it. A finding about an exception has none."""

    finding: Finding
    verdict: Verdict[Any] | None = None


class Judge:
    def __init__(self, evidences: Sequence[Evidence], ended_well: bool) -> None:
        self._evidences = evidences
        self._ended_well = ended_well
        self._statuses: dict[ParameterKey, list[ParameterStatus]] = {}
        for evidence in evidences:
            for key, status in zip(evidence.parameter_keys, evidence.statuses, strict=True):
                self._statuses.setdefault(key, []).append(status)

    def weigh(self, rule: Rule[Any], suspicions: Iterable[tuple[int, Suspicion[Any]]]) -> list[Verdict[Any]]:
        """The verdicts on one rule's suspicions, each of which comes with the index of its record."""
        by_subject: dict[Hashable, dict[int, list[Suspicion[Any]]]] = {}
        for record, suspicion in suspicions:
            by_subject.setdefault(self._subject(record, suspicion), {}).setdefault(record, []).append(suspicion)
        verdicts = []
        for by_record in by_subject.values():
            verdicts += self._pool(rule, by_record)
        return verdicts

    def blindness(self, rule: Rule[Any], record: int) -> Excuse | None:
        """Why a rule cannot trust what it finds in a record, if there is a reason."""
        for gap in self._evidences[record].record.gaps:
            if gap.kind in rule.blinded_by or (rule.rests_on_absence and gap.kind == "operations"):
                return Excuse("dismissed", f"the record is incomplete ({gap.message or gap.kind})")
        observed = max(evidence.record.observed_iterations for evidence in self._evidences)
        if rule.rests_on_absence and not self._ended_well and observed < ITERATIONS_FOR_ABSENCE:
            return Excuse("dismissed", f"the run stopped after {counted(observed, 'iteration')}")
        return None

    def settle(self, described: Sequence[Described]) -> tuple[list[Finding], list[Verdict[Any]]]:
        """Separate the findings to report from the verdicts that are only symptoms of another finding."""
        standing, symptoms = list(described), []
        for candidate in reversed(described):  # where two could explain each other, the earlier rule stays
            if candidate.verdict is None:
                continue
            others = [other for other in standing if other is not candidate]
            if root := self._root_of(candidate.finding, candidate.verdict, others):
                standing = others
                excuse = Excuse("dismissed", f"it follows from the {root.code} finding: {root.title}")
                symptoms.append(replace(candidate.verdict, excuse=excuse))
        return [entry.finding for entry in standing], symptoms[::-1]

    def _subject(self, record: int, suspicion: Suspicion[Any]) -> Hashable:
        evidence = self._evidences[record]
        if suspicion.span is not None:
            return place_key(evidence.record, suspicion.span)
        return self._keys(record, suspicion.parameters)

    def _keys(self, record: int, parameters: Iterable[ParameterId]) -> frozenset[ParameterKey]:
        return frozenset(self._evidences[record].parameter_keys[index] for index in parameters)

    def _pool(self, rule: Rule[Any], by_record: dict[int, list[Suspicion[Any]]]) -> list[Verdict[Any]]:
        """The verdicts on one subject. A fault in any process is a fault, so the worst record speaks for all."""
        verdicts = {
            record: [verdict for suspicion in suspicions for verdict in self._decide(rule, record, suspicion)]
            for record, suspicions in by_record.items()
        }
        worst = min(verdicts.values(), key=lambda found: min(map(_mildness, found)))
        agreeing = tuple(record for record, found in verdicts.items() if not all(v.dismissed for v in found))
        return [replace(verdict, seen_in=agreeing) for verdict in worst]

    def _decide(self, rule: Rule[Any], record: int, suspicion: Suspicion[Any]) -> Iterator[Verdict[Any]]:
        """One verdict for each group of the suspicion's parameters that fare alike."""
        common = list(suspicion.excuses)
        if blindness := self.blindness(rule, record):
            common.append(blindness)
        if suspicion.seen < rule.least_seen:
            common.append(Excuse("dismissed", f"it was seen in only {counted(suspicion.seen, rule.unit)}"))
        groups: dict[str, tuple[Excuse | None, set[ParameterId]]] = {}
        for index in sorted(suspicion.parameters):
            excuse = _strongest([*common, *self._excuses_of(rule, record, index)])
            groups.setdefault(excuse.outcome if excuse else "", (excuse, set()))[1].add(index)
        for excuse, parameters in list(groups.values()) or [(_strongest(common), set())]:
            severity = _severity(suspicion, excuse)
            yield Verdict(rule, suspicion, severity, frozenset(parameters), excuse, record, (record,))

    def _excuses_of(self, rule: Rule[Any], record: int, parameter: ParameterId) -> list[Excuse]:
        statuses = self._statuses[self._evidences[record].parameter_keys[parameter]]
        return [shared.excuse for shared in rule.excuses if any(map(shared.holds, statuses))]

    def _root_of(self, finding: Finding, verdict: Verdict[Any], others: list[Described]) -> Finding | None:
        """The finding that accounts for this one: a crash at its line, or causes that cover all its parameters."""
        harmed = self._keys(verdict.record, verdict.parameters)
        unexplained = set(harmed)
        for other in others:
            root = other.finding
            if root.fatal and not _crashes_all(root, verdict, others):
                continue
            if root.code == "out-of-memory":  # it is never a cause
                continue
            if root.fatal and root.cause and self._place(root) == self._place(finding):
                return root
            if root.severity == "note":
                continue
            names = {root.code}
            if other.verdict is not None:
                names.add(other.verdict.rule.kind)
            can_cause = not names.isdisjoint(verdict.rule.follows_from)
            if root.fatal and can_cause and not harmed:
                return root
            if harmed and (can_cause or (root.fatal and root.code != finding.code)):
                unexplained -= self._keys(root.record, root.parameters)
                if not unexplained:
                    return root
        return None

    def _place(self, finding: Finding) -> PlaceKey | None:
        if finding.cause is None:
            return None
        return place_key(self._evidences[finding.record].record, finding.cause.span)


def _crashes_all(crash: Finding, verdict: Verdict[Any], others: list[Described]) -> bool:
    """Whether every process that shows a verdict crashed in this way. A crash explains nothing in another process."""
    alike = [other.finding for other in others if other.finding.fatal and other.finding.code == crash.code]
    return set(verdict.seen_in) <= {finding.record for finding in alike}


def _strongest(excuses: list[Excuse]) -> Excuse | None:
    return min(excuses, key=lambda excuse: excuse.outcome != "dismissed", default=None)


def _severity(suspicion: Suspicion[Any], excuse: Excuse | None) -> Severity:
    if excuse is not None:
        return "note"
    if suspicion.proven:
        return "error"
    return "warning"


def _mildness(verdict: Verdict[Any]) -> tuple[bool, int]:
    return verdict.dismissed, SEVERITIES.index(verdict.severity)
