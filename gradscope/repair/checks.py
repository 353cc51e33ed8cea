"""Compares the trial of a candidate with the trial that showed the finding."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.phrases import listed
from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.record.model import Record
from gradscope.record.status import ParameterStatus, parameter_statuses
from gradscope.repair.edits import SAME_TRAINING, UnchangedUntil
from gradscope.trial.result import Trial

LOSS_TOLERANCE = 1e-5
_NORM_TOLERANCE = 2e-3  # the record rounds norms to four digits


@dataclass(frozen=True)
class Check:
    passed: bool
    text: str


def new_findings(finding: Finding, before: Trial, after: Trial) -> list[Finding]:
    """What `after` shows beyond the others of `before`. The finding itself is among them if it is still there."""
    known = Counter(before.report.key_of(other) for other in before.report.findings if other is not finding)
    found = []
    for other in after.report.findings:
        key = after.report.key_of(other)
        known[key] -= 1
        # A fault that has become a note, because it is caught or bounded now, has not gone.
        if known[key] < 0 and (other.severity != "note" or other.code == finding.code):
            found.append(other)
    return found


def check_findings(finding: Finding, before: Trial, after: Trial) -> Check:
    fresh = new_findings(finding, before, after)
    if not fresh:
        return Check(True, "the finding is gone, and no new one appears")
    if after.report.key_of(fresh[0]) == before.report.key_of(finding):
        return Check(False, "the finding is still there")
    return Check(False, f"the program then shows {fresh[0].code}: {fresh[0].title}")


def check_ending(finding: Finding, before: Trial, after: Trial) -> Check:
    status, iterations = after.report.exit_status, counted(after.report.iterations, "iteration")
    if after.stalled:
        return Check(False, f"the program stopped making progress after {iterations}")
    if after.report.internal_errors:
        return Check(False, f"the trace is incomplete: {after.report.internal_errors[0]}")
    if status == 0 and after.reached_limit:
        return Check(True, f"the program ran for {iterations}; the rest of it was not run")
    if status == 0 and after.report.iterations < before.report.iterations and before.reached_limit:
        return Check(False, f"the program would end after only {iterations}")
    if status == 0:
        return Check(True, f"the program ran to its end, in {iterations}")
    ends_alike = status == before.report.exit_status and _last_line(after) == _last_line(before)
    if ends_alike and not finding.fatal and after.report.iterations >= before.report.iterations:
        return Check(True, f"the program ran for {iterations}, and then failed as it did before")
    return Check(False, f"the program failed: {_last_line(after) or f'exit status {status}'}")


def check_parameters(finding: Finding, before: Trial, after: Trial) -> Check:
    count = 0
    for old, new in _paired_records(before, after):
        evidence, statuses, patched = Evidence(old), parameter_statuses(old), parameter_statuses(new)
        reached = sorted({index for call in old.calls for index in call.parameters})
        owed = {index: statuses[index] for index in reached if _should_learn(finding, statuses[index])}
        count += len(owed)
        lost = [index for index, status in owed.items() if not _keeps_gradient(status, list(owed.values()), patched)]
        if lost:
            return Check(False, f"{listed(list(map(evidence.parameter_name, lost)))} would no longer get a gradient")
        # An update with NaN counts as a move, even of a parameter whose true gradient is zero.
        spoiled = finding.parameters if finding.code == "nonfinite" else ()
        still = [index for index, status in owed.items() if index not in spoiled and not _keeps_moving(status, patched)]
        if still:
            return Check(False, f"{listed(list(map(evidence.parameter_name, still)))} would no longer be updated")
    if not count:
        return Check(True, "no loss had reached a parameter before, so none can have lost its gradient")
    return Check(True, f"each parameter that the loss reached before still gets a gradient ({count})")


def check_numbers(finding: Finding, unchanged: UnchangedUntil, before: Trial, after: Trial) -> Check:
    """The losses and gradient norms are the same as far as they must be. What differs after that is stated."""
    has_crashed = bool(before.report.exit_status or finding.fatal)
    difference = _different_loss(unchanged, before, after) or _different_norm(unchanged, before, after, has_crashed)
    if difference is not None:
        return Check(False, difference)
    count = 0
    for iteration, old, new in _paired_losses(before, after):
        if not is_close(old, new, LOSS_TOLERANCE):
            earlier = f"; the earlier ones are unchanged ({count})" if count else ""
            change = f"in iteration {iteration}, {old:.6g} becomes {new:.6g}"
            return Check(True, f"the patch is meant to change the losses, and does: {change}{earlier}")
        count += 1
    if not count:
        return Check(True, "the program had no comparable loss without the patch, so none was compared")
    return Check(True, f"the losses that were computed without the patch are unchanged ({count})")


def is_same_training(trial: Trial, other: Trial) -> bool:
    """Whether the other trial is as long and as healthy, with the same losses and gradients."""
    keys = [Counter(map(report.key_of, report.findings)) for report in (trial.report, other.report)]
    endings = {(report.exit_status, report.iterations) for report in (trial.report, other.report)}
    if keys[1] - keys[0] or len(endings) > 1 or other.report.internal_errors:
        return False
    return not (_different_loss(SAME_TRAINING, trial, other) or _different_norm(SAME_TRAINING, trial, other, False))


def is_close(old: float, new: float, tolerance: float) -> bool:
    return math.isclose(old, new, rel_tol=tolerance, abs_tol=1e-9) or (math.isnan(old) and math.isnan(new))


def _different_loss(unchanged: UnchangedUntil, before: Trial, after: Trial) -> str | None:
    for rank, losses in before.losses.items():
        patched, calls = after.losses.get(rank, []), Counter[int]()
        for at, (iteration, loss) in enumerate(losses):
            calls[iteration] += 1
            # Once the gradients may differ, so may a loss that follows a step within the iteration, as in a GAN.
            may_differ = iteration > unchanged.gradients and calls[iteration] > _calls_before_step(before, iteration)
            if iteration > unchanged.losses or may_differ:
                break
            if at >= len(patched):
                return f"a backward call of iteration {iteration} would no longer be made"
            if not is_close(loss, patched[at][1], LOSS_TOLERANCE):
                return f"the loss of iteration {iteration} would be {patched[at][1]:.6g}, not {loss:.6g}"
    return None


def _calls_before_step(trial: Trial, iteration: int) -> float:
    """How many backward calls an iteration makes before its first step; infinite if none follows that step."""
    kinds = [event.kind for at, event in trial.report.records[0].timeline if at == iteration]
    if "step" not in kinds or "backward" not in kinds[kinds.index("step") :]:
        return math.inf
    return kinds[: kinds.index("step")].count("backward")


def _different_norm(unchanged: UnchangedUntil, before: Trial, after: Trial, has_crashed: bool) -> str | None:
    for old, new in _paired_records(before, after):
        norms = {sample.iteration: sample.gradient_norms for sample in new.samples}
        for sample in old.samples:
            # The iteration that crashed has only part of its gradients.
            if sample.iteration > unchanged.gradients or (has_crashed and sample.iteration >= old.iterations):
                continue
            for module, norm in sample.gradient_norms.items():
                patched = norms.get(sample.iteration, {}).get(module)
                if norm is not None and patched is not None and not is_close(norm, patched, _NORM_TOLERANCE):
                    return f"the gradient of `{module}` in iteration {sample.iteration} would change"
    return None


def _paired_losses(before: Trial, after: Trial) -> Iterator[tuple[int, float, float]]:
    """The iteration and the two losses of each backward call, until the trials make different calls."""
    for rank, losses in before.losses.items():
        patched = after.losses.get(rank, [])
        old_calls, new_calls = (Counter(iteration for iteration, _ in rows) for rows in (losses, patched))
        for (iteration, old), (patched_iteration, new) in zip(losses, patched, strict=False):
            if iteration != patched_iteration or new_calls[iteration] < old_calls[iteration]:
                break
            yield iteration, old, new


def _paired_records(before: Trial, after: Trial) -> Iterator[tuple[Record, Record]]:
    for at, old in enumerate(before.report.records):
        alike = [new for new in after.report.records if new.process.rank == old.process.rank]
        if alike:
            yield old, alike[min(at, len(alike) - 1)]
        else:
            yield old, Record()


def _should_learn(finding: Finding, status: ParameterStatus) -> bool:
    """Unless something updates them, neither the weights behind a stale constant should, nor short-lived ones."""
    is_lasting = status.facts.declared and status.facts.instances == 1
    return status.trained or (is_lasting and finding.code != "stale-graph")


def _keeps_gradient(status: ParameterStatus, owed: list[ParameterStatus], patched: list[ParameterStatus]) -> bool:
    if twins := _twins(status, patched):
        return any(_is_fed(twin) and (twin.facts.peak_norm or not status.facts.peak_norm) for twin in twins)
    # A patch can change a name, as nn.ModuleDict does. Then only the count is left to go by.
    needed = [other for other in owed if other.facts.shape == status.facts.shape]
    fed = [other for other in patched if other.facts.shape == status.facts.shape and _is_fed(other)]
    return len(fed) >= len(needed)


def _keeps_moving(status: ParameterStatus, patched: list[ParameterStatus]) -> bool:
    twins = _twins(status, patched)
    return not (status.facts.moved and status.facts.optimizers and twins) or any(twin.facts.moved for twin in twins)


def _twins(status: ParameterStatus, patched: list[ParameterStatus]) -> list[ParameterStatus]:
    identity = status.facts.name, status.facts.shape
    return [other for other in patched if (other.facts.name, other.facts.shape) == identity]


def _is_fed(status: ParameterStatus) -> bool:
    return status.got_gradient or (status.facts.exposed and status.facts.reached > 0)


def _last_line(trial: Trial) -> str:
    return trial.stderr.rpartition("\n")[2].strip()[:200]
