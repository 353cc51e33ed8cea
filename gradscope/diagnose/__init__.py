"""Turns the records of a run into a report: explains its exceptions, then detects, judges and describes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from msgspec import structs

from gradscope.diagnose import checks
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.judge import Described, Judge
from gradscope.diagnose.registry import CRASH_RULES, SILENT_RULES
from gradscope.diagnose.rules.out_of_memory import blame_leaks
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict
from gradscope.diagnose.term_table import term_table
from gradscope.findings import SEVERITIES, Check, Dismissal, Finding, Report, TermTable
from gradscope.process.tracebacks import print_if_debugging
from gradscope.record.facts import Failure
from gradscope.record.keys import FindingKey
from gradscope.record.model import Record


def diagnose(records: Sequence[Record], exit_status: int | None) -> Report:
    """One report for all the processes of a run. A finding that several of them share is given once."""
    active = [record for record in records if record.nodes or record.failures or record.internal_errors]
    return _Diagnosis(active or records[:1], exit_status).report()


class _Diagnosis:
    def __init__(self, records: Sequence[Record], exit_status: int | None) -> None:
        self._records = list(records)
        self._exit_status = exit_status
        self._evidences = [Evidence(record) for record in records]
        for evidence in self._evidences:
            evidence.peers = [other for other in self._evidences if other is not evidence]
        self._judge = Judge(self._evidences, ended_well=exit_status == 0)
        self._rule_errors: dict[int, str] = {}  # the first, by record
        self._topics: dict[str, bool] = {}  # whether every rule that applies could check it

    def report(self) -> Report:
        crashes = [Described(finding) for finding in self._crashes()]
        verdicts = [verdict for rule in SILENT_RULES for verdict in self._judge.weigh(rule, self._detect(rule))]
        findings, symptoms = self._judge.settle(
            [
                *(crash for crash in crashes if crash.finding.fatal),
                *self._describe(verdicts),
                *(crash for crash in crashes if not crash.finding.fatal),
            ]
        )
        findings = blame_leaks(findings, self._evidences)
        dismissed = [verdict for verdict in verdicts if verdict.dismissed] + symptoms
        terms = TermTable()
        with self._guarded(0):
            terms = term_table(self._evidences[0])
        table = self._checks()
        for index, error in self._rule_errors.items():
            record = self._records[index]
            self._records[index] = structs.replace(record, internal_errors=[*record.internal_errors, error])
        return Report(
            tuple(self._records),
            self._without_repeats(findings),
            exit_status=self._exit_status,
            dismissed=tuple(dict.fromkeys(map(self._dismissal, dismissed))),
            checks=table,
            checked=tuple(topic for topic, checked in self._topics.items() if checked),
            unchecked=tuple(topic for topic, checked in self._topics.items() if not checked),
            terms=terms,
        )

    @contextmanager
    def _guarded(self, record: int) -> Iterator[None]:
        """Note a rule's failure and go on, so that it does not take the other rules' findings with it."""
        try:
            yield
        except Exception as error:
            print_if_debugging(error)
            self._rule_errors.setdefault(record, f"a rule failed with {type(error).__name__}: {error}")

    def _checks(self) -> tuple[Check, ...]:
        if all(record.experiments is None for record in self._records):
            return ()
        table = []
        for name in checks.NAMES:
            self._topics.pop(name, None)  # the table says more than the list of topics
            rows = [Check(name, "inconclusive", "gradscope failed to judge the result")] * len(self._evidences)
            for index, evidence in enumerate(self._evidences):
                with self._guarded(index):
                    rows[index] = checks.check_of(name, evidence)
            table.append(checks.gravest(rows))
        return tuple(table)

    def _crashes(self) -> Iterator[Finding]:
        for index, record in enumerate(self._records):
            for failure in record.failures:
                if finding := self._explain(index, failure):
                    yield replace(_as_it_ended(finding, failure), record=index, ranks=self._ranks([index]))

    def _explain(self, record: int, failure: Failure) -> Finding | None:
        for explain in CRASH_RULES:
            with self._guarded(record):
                if finding := explain(self._evidences[record], failure):
                    return finding
        return None

    def _detect(self, rule: Rule[Any]) -> list[tuple[int, Suspicion[Any]]]:
        suspicions = []
        for index, evidence in enumerate(self._evidences):
            checked = False
            with self._guarded(index):
                if not rule.applies(evidence):
                    continue
                suspicions += [(index, suspicion) for suspicion in rule.detect(evidence)]
                checked = self._judge.blindness(rule, index) is None
            self._topics[rule.topic] = checked and self._topics.get(rule.topic, True)
        return suspicions

    def _describe(self, verdicts: list[Verdict[Any]]) -> list[Described]:
        described = []
        for verdict in verdicts:
            if not verdict.dismissed:
                with self._guarded(verdict.record):
                    finding = verdict.rule.describe(self._evidences[verdict.record], verdict)
                    described.append(Described(self._as_judged(finding, verdict), verdict))
        return described

    def _as_judged(self, finding: Finding, verdict: Verdict[Any]) -> Finding:
        suspicion, notes = verdict.suspicion, finding.notes
        if verdict.excuse is not None:
            notes += (f"this is not a warning, because {verdict.excuse.reason}",)
        return replace(
            finding,
            severity=verdict.severity,
            notes=notes,
            count=suspicion.seen,
            chances=suspicion.chances,
            unit=verdict.rule.unit,
            iteration=suspicion.iteration,
            parameters=tuple(sorted({*verdict.parameters, *suspicion.explains})),
            record=verdict.record,
            ranks=self._ranks(verdict.seen_in),
        )

    def _ranks(self, records: Sequence[int]) -> tuple[int, ...]:
        if len(self._records) == 1:
            return ()
        ranks = set()
        for index in records:
            rank = self._records[index].process.rank
            ranks.add(index if rank is None else rank)
        return tuple(sorted(ranks))

    def _without_repeats(self, findings: list[Finding]) -> tuple[Finding, ...]:
        """Order the findings by importance, and keep the first of those that have one key."""
        kept: dict[FindingKey, Finding] = {}
        for finding in sorted(findings, key=lambda finding: (not finding.fatal, SEVERITIES.index(finding.severity))):
            key = finding.key(self._records[finding.record])
            first = kept.setdefault(key, finding)
            kept[key] = replace(first, ranks=tuple(sorted({*first.ranks, *finding.ranks})))
        return tuple(kept.values())

    def _dismissal(self, verdict: Verdict[Any]) -> Dismissal:
        assert verdict.excuse is not None
        names = tuple(self._evidences[verdict.record].owners(verdict.parameters))
        reason, span = verdict.excuse.reason, verdict.suspicion.span
        return Dismissal(verdict.code, verdict.rule.suspects, reason, span, names, verdict.record)


def _as_it_ended(finding: Finding, failure: Failure) -> Finding:
    finding = replace(finding, count=failure.count, iteration=failure.iteration, fatal=failure.fatal)
    if failure.fatal:
        return finding
    return replace(finding, severity="note", notes=("the script caught this error and continued", *finding.notes))
