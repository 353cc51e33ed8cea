"""Tries the patches that fit a measurement, each in a trial of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradscope.errors import GradscopeError
from gradscope.memory.checkpoints import checkpoint_candidates
from gradscope.memory.comparing import compare
from gradscope.memory.context import MemoryContext
from gradscope.memory.releases import deletion_candidates, no_grad_candidates
from gradscope.record.memory import Saving
from gradscope.record.model import Record
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate
from gradscope.repair.patches import edited, patches_for
from gradscope.repair.unseen import objection
from gradscope.repair.workspace import Workspace
from gradscope.trial.result import Overlay, Trial

MOST_TRIALS_OF_A_KIND = 3

Patches = Iterator[tuple[Candidate, Overlay]]


def measure_savings(
    run: Callable[[Overlay], Trial], baseline: Trial, record: Record, say: Callable[[str], None]
) -> list[Saving]:
    """The first patch of each kind that passes, the best first. Each is measured against the unpatched program."""
    workspace, context = Workspace(), MemoryContext(record, baseline.reached_limit)

    def patches(candidates: Iterator[Candidate]) -> Patches:
        for candidate in candidates:
            overlay = edited(record, context.source, candidate.edits, {}, workspace)
            if overlay is not None:
                yield candidate, overlay

    def first_that_passes(proposed: Patches) -> list[Saving]:
        for _, (candidate, overlay) in zip(range(MOST_TRIALS_OF_A_KIND), proposed, strict=False):
            say(f"gradscope: trying to {candidate.summary}")
            try:
                verdict = compare(baseline, run(overlay))
            except GradscopeError as error:
                verdict = str(error)
            if isinstance(verdict, str):
                say(f"gradscope: not offered: {verdict}")
                continue
            diff = workspace.diff(overlay).decode(errors="replace")
            return [Saving(candidate.summary, diff, verdict.peak, verdict.step_seconds, verdict.checks)]
        return []

    # A leak's repair is usually the same no_grad, so that is tried only without one.
    savings = first_that_passes(_leak_patches(context, baseline, workspace))
    savings = savings or first_that_passes(patches(no_grad_candidates(context)))
    savings += first_that_passes(patches(deletion_candidates(context)))
    savings += first_that_passes(patches(checkpoint_candidates(context)))
    return sorted(savings, key=lambda saving: saving.peak)


def _leak_patches(context: MemoryContext, baseline: Trial, workspace: Workspace) -> Patches:
    """What `gradscope fix` would try for each leak, if graphs that backward never runs take up memory."""
    if not context.is_worth_a_trial(sum(allocation.size for allocation in context.abandoned)):
        return
    for finding in baseline.alarms:
        if finding.code == "graph-growth":
            repair = RepairContext(finding, baseline.report.records[finding.record])
            for candidate, overlay in patches_for(repair, baseline, workspace):
                if objection(repair, candidate, baseline.reached_limit) is None:
                    yield candidate, overlay
