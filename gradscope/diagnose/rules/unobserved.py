"""A crash or a NaN in an iteration that `--sample` did not observe. Only its kind and its iteration are known."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Inference
from gradscope.record.facts import Failure, UnobservedNonfinite
from gradscope.torch_errors import FailureKind, classify

_ILLEGAL_WRITE = "illegal-inplace", "a tensor is written in place where autograd forbids it"
_CHECKPOINT = "checkpoint", "a checkpoint fails in backward"
_CRASHES = {
    FailureKind.GRAPH_FREED: ("stale-graph", "backward runs into a graph that is already freed"),
    FailureKind.SAVED_TENSOR_MODIFIED: ("modified-inplace", "a tensor that backward needs was modified in place"),
    FailureKind.NAN_IN_BACKWARD: ("nonfinite", "backward produces NaN"),
    FailureKind.DOES_NOT_REQUIRE_GRAD: ("graph-cut", "a tensor that is differentiated does not require grad"),
    FailureKind.DDP_UNFINISHED: ("unused-parameter", "DistributedDataParallel still waits for a gradient"),
    FailureKind.LEAF_WRITTEN: _ILLEGAL_WRITE,
    FailureKind.NO_GRAD_VIEW_WRITTEN: _ILLEGAL_WRITE,
    FailureKind.FUNCTION_VIEW_WRITTEN: _ILLEGAL_WRITE,
    FailureKind.MULTIPLE_VIEWS_WRITTEN: _ILLEGAL_WRITE,
    FailureKind.REENTRANT_WITH_INPUTS: _CHECKPOINT,
    FailureKind.RECOMPUTED_DIFFERENTLY: _CHECKPOINT,
    FailureKind.DDP_READY_TWICE: _CHECKPOINT,
}
_EXPLAINED_ELSEWHERE = (FailureKind.OUT_OF_MEMORY, FailureKind.NONE_USED, FailureKind.OTHER)
_NOT_OBSERVED = Inference("--sample did not observe this iteration, so the line that caused it is not known")
_RECOVERED = Excuse("note", "later losses were finite again")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    kind = classify(failure)
    if not failure.unobserved or kind in _EXPLAINED_ELSEWHERE:
        return None
    code, what = _CRASHES.get(kind, ("autograd-error", "autograd raises an error"))
    raised = evidence.site(failure.stack, "torch raises the error here", "backward")
    title = f"{what} in iteration {failure.iteration}"
    return Finding(code, "error", title, raised, (), (), _observe(failure.iteration), (_NOT_OBSERVED,), unobserved=True)


def _observe(iteration: int) -> str:
    return f"trace it again with `--sample --keep-iteration {iteration}`, which observes that iteration in full"


def _detect(evidence: Evidence) -> Iterator[Suspicion[UnobservedNonfinite]]:
    record = evidence.record
    fact = record.unobserved_nonfinite
    if fact is None or any(seen.applied and seen.backward.iteration < fact.iteration for seen in record.nonfinite):
        return
    went_on = any(sample.iteration > fact.iteration and sample.loss is not None for sample in record.samples)
    excuses = excuses_that_hold((_RECOVERED, fact.recovered or went_on))
    yield Suspicion(fact, evidence.span(fact.stack), seen=fact.count, iteration=fact.iteration, excuses=excuses)


def _describe(evidence: Evidence, verdict: Verdict[UnobservedNonfinite]) -> Finding:
    fact = verdict.details
    seen = evidence.site(fact.stack, "the loss is NaN or inf here", "backward")
    title = f"the loss becomes NaN or inf in iteration {fact.iteration}"
    return Finding(
        verdict.code, verdict.severity, title, seen, (), (), _observe(fact.iteration), (_NOT_OBSERVED,), unobserved=True
    )


RULES = (
    Rule(
        "nonfinite",
        "unobserved-nonfinite",
        "a loss that is NaN or infinite between the observed iterations",
        "NaN and inf",
        _detect,
        _describe,
        unit="backward call",
    ),
)
