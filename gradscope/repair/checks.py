"""Compares the run of a candidate with the run that showed the finding."""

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
from gradscope.record.training import Parameter
from gradscope.repair.edits import UnchangedUntil
from gradscope.trial.result import Trial

LOSS_TOLERANCE = 1e-5
_NORM_TOLERANCE = 2e-3  # the record rounds norms to four digits


@dataclass(frozen=True)
class Check:
    passed: bool
    text: str


def new_findings(finding: Finding, before: Trial, after: Trial) -> list[Finding]:
    """What `after` shows beyond the others of `before`. The finding itself is among them if it is still there."""
    known = Counter(identity(other, before) for other in before.report.findings if other is not finding)
    found = []
    for each in after.report.findings:
        known[identity(each, after)] -= 1
        # A fault that has become a note, because it is caught or bounded now, has not gone.
        if known[identity(each, after)] < 0 and (each.severity != "note" or each.code == finding.code):
            found.append(each)
    return found


def identity(finding: Finding, trial: Trial) -> tuple[str, ...]:
    """By the text of its line, since a patch moves lines."""
    if finding.cause is None:
        return finding.code, finding.title
    span = finding.cause.span
    lines = trial.report.records[finding.record].sources.get(span.file, "").split("\n")
    return finding.code, span.file, span.function, "".join(lines[span.line - 1 : span.line]).strip()


def check_findings(finding: Finding, before: Trial, after: Trial) -> Check:
    fresh = new_findings(finding, before, after)
    if not fresh:
        return Check(True, "the finding is gone, and no new one appears")
    if identity(fresh[0], after) == identity(finding, before):
        return Check(False, "the finding is still there")
    return Check(False, f"the program then shows {fresh[0].code}: {fresh[0].title}")


def check_ending(finding: Finding, before: Trial, after: Trial) -> Check:
    status, iterations = after.report.exit_status, counted(after.report.iterations, "iteration")
    if after.stalled:
        return Check(False, f"the program stopped making progress after {iterations}")
    if after.report.internal_errors:
        return Check(False, f"the trace is incomplete: {after.report.internal_errors[0]}")
    if status == 0:
        return Check(True, f"the program ran {'for' if after.reached_limit else 'to its end, in'} {iterations}")
    ends_alike = status == before.report.exit_status and _last_line(after) == _last_line(before)
    if ends_alike and not finding.fatal and after.report.iterations >= before.report.iterations:
        return Check(True, f"the program ran for {iterations}, and then failed as it did before")
    return Check(False, f"the program failed: {_last_line(after) or f'exit status {status}'}")


def check_parameters(finding: Finding, before: Trial, after: Trial) -> Check:
    count, lost, still = 0, [], []
    for old, new in _paired_records(before, after):
        evidence = Evidence(old)
        owed = [
            index
            for index in sorted({index for call in old.calls for index in call.parameters})
            # The weights behind a stale constant were never meant to learn, unless something updates them.
            if evidence.is_trained(index) or (old.parameters[index].declared and finding.code != "stale-graph")
        ]
        count += len(owed)
        fed = Counter(parameter.shape for parameter in new.parameters if _is_fed(parameter))
        needed = Counter(old.parameters[index].shape for index in owed)
        for index in owed:
            previous = old.parameters[index]
            twins = [other for other in new.parameters if (other.name, other.shape) == (previous.name, previous.shape)]
            is_fed = any(_is_fed(twin) and (twin.peak_norm or not previous.peak_norm) for twin in twins)
            # A patch can change a name, as nn.ModuleDict does. Then only the count is left to go by.
            if (twins and not is_fed) or fed[previous.shape] < needed[previous.shape] * (not twins):
                lost.append(evidence.parameter_name(index))
            elif previous.moved and previous.optimizers and twins and not any(twin.moved for twin in twins):
                still.append(evidence.parameter_name(index))
    if lost or still:
        return Check(False, f"{listed(lost or still)} would no longer {'get a gradient' if lost else 'be updated'}")
    if not count:
        return Check(True, "no loss had reached a parameter before, so none can have lost its gradient")
    return Check(True, f"each parameter that the loss reached before still gets a gradient ({count})")


def check_numbers(finding: Finding, unchanged: UnchangedUntil, before: Trial, after: Trial) -> Check:
    count = 0
    for rank, losses in before.losses.items():
        patched = after.losses.get(rank, [])
        for at, (iteration, loss) in enumerate(losses):
            if iteration > unchanged.losses:
                break
            if at >= len(patched):
                return Check(False, f"a backward call of iteration {iteration} would no longer be made")
            if not is_close(loss, patched[at][1], LOSS_TOLERANCE):
                return Check(False, f"the loss of iteration {iteration} would be {patched[at][1]:.6g}, not {loss:.6g}")
            count += 1
    for old, new in _paired_records(before, after):
        # The iteration that crashed has only part of its gradients.
        last = min(unchanged.gradients, old.iterations - bool(before.report.exit_status or finding.fatal))
        norms = {sample.iteration: sample.gradient_norms for sample in new.samples}
        for sample in old.samples:
            for module, norm in sample.gradient_norms.items() if sample.iteration <= last else ():
                patched_norm = norms.get(sample.iteration, {}).get(module)
                if norm is not None and patched_norm is not None and not is_close(norm, patched_norm, _NORM_TOLERANCE):
                    return Check(False, f"the gradient of `{module}` in iteration {sample.iteration} would change")
    if not count:
        return Check(True, "no loss is computed before the patch takes effect, so none was compared")
    return Check(True, f"the losses from before the patch takes effect are unchanged ({count})")


def _paired_records(before: Trial, after: Trial) -> Iterator[tuple[Record, Record]]:
    for at, old in enumerate(before.report.records):
        alike = [new for new in after.report.records if new.process.rank == old.process.rank]
        yield old, alike[min(at, len(alike) - 1)] if alike else Record()


def _is_fed(parameter: Parameter) -> bool:
    return parameter.gradients > 0 or parameter.differentiated or (parameter.exposed and parameter.reached > 0)


def is_close(old: float, new: float, tolerance: float) -> bool:
    return math.isclose(old, new, rel_tol=tolerance, abs_tol=1e-9) or (math.isnan(old) and math.isnan(new))


def _last_line(trial: Trial) -> str:
    return trial.stderr.rpartition("\n")[2].strip()[:200]
