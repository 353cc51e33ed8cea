"""Decides whether a patch is offered: the gradients must be unchanged, and the peak must fall."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradscope.memory.context import LEAST_SAVING
from gradscope.quantities import bytes_text, counted
from gradscope.record.memory import GradientDigest, MemoryProfile
from gradscope.render.memory.breakdown import measured_record
from gradscope.trial.result import Trial

# Recomputing may add gradients in another order, and accelerators do so anyway. Training amplifies the rounding.
FIRST_TOLERANCE = 1e-5
LATER_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Passed:
    peak: int
    step_seconds: float | None
    checks: tuple[str, ...]


def ran_well(trial: Trial) -> bool:
    return trial.report.exit_status == 0


def compare(baseline: Trial, patched: Trial) -> Passed | str:
    """What was measured and checked, or why the patch is not offered."""
    before, after = _profile(baseline), _profile(patched)
    if after is not None and after.failed:
        return "the program runs out of memory with it"
    if before is None or after is None or not ran_well(patched):
        return f"the program fails with it: {_last_line(patched)}"
    if errors := baseline.report.internal_errors + patched.report.internal_errors:
        return f"it could not be checked, since gradscope failed: {errors[0]}"
    known = {finding.code for finding in baseline.alarms}
    if not before.failed and (new := [alarm.code for alarm in patched.alarms if alarm.code not in known]):
        return f"it causes a new finding, {new[0]}"
    if len(after.gradients) < len(before.gradients) or not _are_close(before.gradients, after.gradients):
        return "the gradients change"
    if before.failed:
        checks = [f"the program no longer runs out of memory in {counted(patched.report.iterations, 'iteration')}"]
    elif after.peak > (1 - LEAST_SAVING) * before.peak:
        return f"the peak is {bytes_text(after.peak)} with it, and {bytes_text(before.peak)} without"
    else:
        checks = []
    checks.append(_gradients_text(before, after))
    if not before.failed and before.buffers != after.buffers and _are_identical(before.gradients, after.gradients):
        checks.append("buffers change: BatchNorm, for one, updates its running statistics again when it is recomputed")
    return Passed(after.peak, after.step_seconds, tuple(checks))


def _profile(trial: Trial) -> MemoryProfile | None:
    record = measured_record(trial.report)
    return None if record is None else record.memory


def _last_line(trial: Trial) -> str:
    failures = [failure for record in trial.records for failure in record.failures if failure.fatal]
    if failures:
        return failures[0].message.partition("\n")[0]
    return f"its exit status is {trial.report.exit_status}"


def _gradients_text(before: MemoryProfile, after: MemoryProfile) -> str:
    if not before.gradients:
        if before.failed:
            return "the gradients could not be compared, since no backward call finishes without the patch"
        return "the program computes no gradients"
    calls = counted(len(before.gradients), "backward call")
    if _are_identical(before.gradients, after.gradients):
        return f"the gradients are unchanged in {calls}"
    return f"the gradients are unchanged up to rounding in {calls}"


def _are_identical(before: list[GradientDigest], after: list[GradientDigest]) -> bool:
    return after[: len(before)] == before


def _are_close(before: list[GradientDigest], after: list[GradientDigest]) -> bool:
    tolerance = FIRST_TOLERANCE
    for old, new in zip(before, after, strict=False):
        if len(old.norms) != len(new.norms):
            return False
        # A gradient that is zero in exact arithmetic, such as that of an attention key's bias, is all rounding.
        floor = FIRST_TOLERANCE * max(filter(None, old.norms), default=0.0)
        for first, second in zip(old.norms, new.norms, strict=True):
            if first is None or second is None:
                if first is not second:
                    return False
            elif not math.isclose(first, second, rel_tol=tolerance, abs_tol=floor):
                return False
        tolerance = LATER_TOLERANCE
    return True
