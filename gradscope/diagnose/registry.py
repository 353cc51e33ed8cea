"""Every rule, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.rules import (
    autograd_error,
    backward_seed,
    checkpoint,
    custom_function,
    double_backward,
    flat_paths,
    grad_aliasing,
    grad_lifecycle,
    graph_cut,
    graph_growth,
    idle_updates,
    illegal_inplace,
    lost_gradients,
    modified_inplace,
    needs_detach,
    no_grad_fn,
    nonfinite,
    not_optimized,
    stale_graph,
    unused_input,
    unused_parameter,
)
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion
from gradscope.findings import Finding
from gradscope.record.facts import Failure

# The first rule that recognises an exception explains it.
CRASH_RULES: tuple[Callable[[Evidence, Failure], Finding | None], ...] = (
    double_backward.explain,
    stale_graph.explain,
    checkpoint.explain,
    modified_inplace.explain,
    nonfinite.explain,
    custom_function.explain,
    backward_seed.explain,
    no_grad_fn.explain,
    unused_input.explain,
    illegal_inplace.explain,
    needs_detach.explain,
    unused_parameter.explain,
    not_optimized.explain,
    autograd_error.explain,
)


def _from_findings(
    code: str, find: Callable[[Evidence], Iterable[Finding]], absence: bool, *roots: str
) -> Rule[Finding]:
    def detect(evidence: Evidence) -> Iterator[Suspicion[Finding]]:
        for finding in find(evidence):
            excuses = [Excuse("note", "it may be intended")] if finding.severity == "note" else []
            span = finding.cause.span if finding.cause else None
            proven = finding.severity == "error"
            yield Suspicion(finding, span, finding.parameters, finding.count, 0, finding.iteration, excuses, proven)

    return Rule(
        code, code, code, code, detect, lambda _, verdict: verdict.details, rests_on_absence=absence, follows_from=roots
    )


# Findings of one severity are shown in this order, so causes come before their usual symptoms.
SILENT_RULES: tuple[Rule[Any], ...] = (
    _from_findings("nonfinite", nonfinite.find, False),
    _from_findings("checkpoint", checkpoint.find, False),
    _from_findings("stale-graph", stale_graph.find, False, "stale-graph", "needs-detach"),
    *graph_growth.RULES,
    _from_findings("modified-inplace", modified_inplace.find, False),
    *grad_aliasing.RULES,
    *idle_updates.RULES,
    *not_optimized.RULES,
    *graph_cut.RULES,
    *flat_paths.RULES,
    *unused_parameter.RULES,
    *grad_lifecycle.RULES,
    *lost_gradients.RULES,
)
