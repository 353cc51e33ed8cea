"""Tries the candidates for a finding, best first, until one passes the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradscope.errors import GradscopeError
from gradscope.findings import Finding
from gradscope.remedies import Remedy
from gradscope.remedies.writes import OutOfPlace
from gradscope.repair import unseen
from gradscope.repair.checks import (
    Check,
    check_ending,
    check_findings,
    check_numbers,
    check_parameters,
    new_findings,
)
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, SetKeyword, UnchangedUntil
from gradscope.repair.patches import keeping_writes, patches_for
from gradscope.repair.pruning import Patch
from gradscope.repair.reference import Reference
from gradscope.repair.workspace import Workspace
from gradscope.trial.result import Overlay, Trial

MOST_TRIALS = 12  # for one finding
MOST_LINKS = 4  # patches that are checked only together
ITERATIONS_PAST_FAULT = 20


@dataclass(frozen=True)
class Repair:
    patches: tuple[Patch, ...]
    checks: tuple[str, ...]
    trial: Trial  # with the patch in place


class Search:
    def __init__(self, run: Callable[[Overlay, int], Trial], workspace: Workspace, say: Callable[[str], None]) -> None:
        self._run = run
        self._workspace = workspace
        self._say = say
        self._repeats: dict[int, tuple[Trial, Trial]] = {}
        self._references: dict[int, tuple[Finding, Reference]] = {}
        self.trials = self.withheld = 0  # for the latest finding

    def repair(self, finding: Finding, before: Trial) -> Repair | None:
        self.trials = self.withheld = 0
        return self._repair(finding, before, MOST_LINKS)

    def _repair(self, finding: Finding, before: Trial, links: int) -> Repair | None:
        uncovering = []
        for rank, (candidate, after) in enumerate(self._tried(finding, before)):
            checks = _outcome(finding, before, after)
            if all(check.passed for check in checks):  # the last checks can cost another run
                checks.append(self._numbers(finding, candidate, before, after))
            if all(check.passed for check in checks):
                checks += self._writes(finding, candidate, before, after)
            if self._accepts(checks):
                return Repair((self._patch(candidate, before, after),), tuple(check.text for check in checks), after)
            fresh = new_findings(finding, before, after)
            if not (fresh and links > 1 and _may_have_hidden(finding, candidate, before, fresh[0], after)):
                continue
            # The help's own patch, made on each line that has the fault, is better than another that hides them all.
            if rank > 0 or not _are_alike(finding, fresh[0]):
                uncovering.append((candidate, after))
            elif repair := self._with_hidden(finding, candidate, before, after, links):
                return repair
        # One fault can hide the next. Their patches then stand or fall together.
        for candidate, after in uncovering:
            if repair := self._with_hidden(finding, candidate, before, after, links):
                return repair
        return None

    def _with_hidden(
        self, finding: Finding, candidate: Candidate, before: Trial, after: Trial, links: int
    ) -> Repair | None:
        # Compared before the later patches, whose own limits may allow more change than this one's.
        numbers = self._numbers(finding, candidate, before, after)
        if not numbers.passed:
            return None
        patches, comparable = [self._patch(candidate, before, after)], after
        while fresh := new_findings(finding, before, after):
            if len(patches) >= links or not _may_have_hidden(finding, candidate, before, fresh[0], after):
                return None
            self._say(
                f"going on to {fresh[0].code}, with this in place: {'; '.join(patch.summary for patch in patches)}"
            )
            rest = self._repair(fresh[0], after, links - len(patches))
            if rest is None:
                return None
            if comparable is after and fresh[0].code == finding.code:  # the reference is free of that fault too
                comparable = rest.trial
            patches, after = [*patches, *rest.patches], rest.trial
        checks = [*_outcome(finding, before, after), numbers, *self._writes(finding, candidate, before, comparable)]
        if not self._accepts(checks):
            return None
        return Repair(tuple(patches), tuple(check.text for check in checks), after)

    def _patch(self, candidate: Candidate, before: Trial, after: Trial) -> Patch:
        files = [file for file, content in after.overlay.items() if before.overlay.get(file) != content]
        old = {file: before.overlay.get(file) or self._workspace.original(file) for file in files}
        return Patch(candidate.summary, old, {file: after.overlay[file] for file in files})

    def _accepts(self, checks: list[Check]) -> bool:
        objection = next((check.text for check in checks if not check.passed), None)
        if objection is not None:
            self._say(f"  rejected: {objection}")
        return objection is None

    def _tried(self, finding: Finding, before: Trial) -> Iterator[tuple[Candidate, Trial]]:
        for candidate, overlay in self._patches(finding, before):
            if self.trials == MOST_TRIALS:
                return
            self.trials += 1
            self._say(f"trying: {candidate.summary}")
            yield candidate, self._run(overlay, _limit(finding, before))

    def _patches(self, finding: Finding, before: Trial) -> Iterator[tuple[Candidate, Overlay]]:
        """A rule that fails must not take with it the patches that are already checked."""
        try:
            context = RepairContext(finding, before.report.records[finding.record])
            for candidate, overlay in patches_for(context, before, self._workspace):
                reason = unseen.objection(context, candidate, before.reached_limit)
                if reason is None:
                    yield candidate, overlay
                else:
                    self.withheld += 1
                    self._say(f"not tried: {candidate.summary}")
                    self._say(f"  since {reason}")
        except GradscopeError:
            raise
        except Exception as error:
            self._say(f"a fault in gradscope ended the search for candidates: {error!r}")

    def _numbers(self, finding: Finding, candidate: Candidate, before: Trial, after: Trial) -> Check:
        check = check_numbers(finding, candidate.unchanged, before, after)
        if check.passed:
            return check
        if id(before) not in self._repeats:
            self._repeats[id(before)] = before, self._run(before.overlay, before.max_iterations)
        again = self._repeats[id(before)][1]
        # Rounding on a GPU can make two runs drift apart that agree at first.
        first = UnchangedUntil(min(candidate.unchanged.losses, 1), min(candidate.unchanged.gradients, 1))
        for unchanged in (candidate.unchanged, first):
            if check_numbers(finding, unchanged, before, again).passed:
                return check_numbers(finding, unchanged, before, after)
        return Check(True, "the losses were not compared, as they differ between two runs without the patch")

    def _writes(self, finding: Finding, candidate: Candidate, before: Trial, after: Trial) -> list[Check]:
        # A write that torch refuses has never happened, so no run can keep it.
        if candidate.alias_risk is None or finding.code != "modified-inplace":
            return []
        if id(finding) not in self._references:
            overlay = keeping_writes(finding, before, self._workspace)
            self._references[id(finding)] = finding, Reference(self._run, overlay, _limit(finding, before))
        return [self._references[id(finding)][1].check(candidate.alias_risk, after)]


def _limit(finding: Finding, before: Trial) -> int:
    return max(before.max_iterations, (finding.iteration or 0) + ITERATIONS_PAST_FAULT)


def _outcome(finding: Finding, before: Trial, after: Trial) -> list[Check]:
    return [check(finding, before, after) for check in (check_findings, check_ending, check_parameters)]


def _may_have_hidden(finding: Finding, candidate: Candidate, before: Trial, fresh: Finding, after: Trial) -> bool:
    """Whether the fresh finding may have been there all along, rather than come of the patch."""
    retains = any(
        isinstance(edit, SetKeyword) and edit.name == "retain_graph" and edit.value for edit in candidate.edits
    )
    if after.report.key_of(fresh) == before.report.key_of(finding) and _operand(fresh) == _operand(finding):
        return False
    # Detaching can cut a graph, and rebinding a name can carry one into the next iteration.
    is_carried = isinstance(finding.remedy, OutOfPlace) and fresh.code == "stale-graph"
    may_be_caused = fresh.code == "graph-cut" or is_carried
    return _are_alike(finding, fresh) or (finding.fatal and not retains and not may_be_caused)


def _are_alike(finding: Finding, other: Finding) -> bool:
    return other.code == finding.code and type(other.remedy) is type(finding.remedy)


def _operand(finding: Finding) -> str:
    return finding.remedy.name if isinstance(finding.remedy, Remedy) else ""
