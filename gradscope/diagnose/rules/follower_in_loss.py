"""The loss runs a target network or a moving average in place of the model that the optimizer holds."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.rules.not_optimized import TOPIC
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict
from gradscope.diagnose.unapplied import are_twins
from gradscope.findings import Finding
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.source.files import called_name


@dataclass(frozen=True)
class Follower:
    """A copy of a model that the script updates by hand, and that gets the gradients meant for the model."""

    optimizer: int
    parameters: frozenset[ParameterId]


def _detect(evidence: Evidence) -> Iterator[Suspicion[Follower]]:
    record, unfed = evidence.record, without_gradient(evidence)
    written = evidence.parameters_where(
        lambda status: status.facts.gradients and status.facts.updated is not None and not status.facts.optimizers
    )
    for index in evidence.stepping_optimizers:
        optimizer, held = record.optimizers[index], evidence.held_by(index) & unfed
        if not held or optimizer.empty_steps < optimizer.steps:
            continue
        twins = [{at for at in written if are_twins(record.parameters[at], record.parameters[own])} for own in held]
        if all(twins):
            follower = Follower(index, frozenset().union(*twins))
            span = _call_of(evidence, follower)
            yield Suspicion(follower, span, held, optimizer.steps, optimizer.steps, explains=follower.parameters)


def _call_of(evidence: Evidence, follower: Follower) -> Span | None:
    """The line that calls the copy, rather than one inside its `forward`, which the model shares."""
    first = evidence.record.parameters[min(follower.parameters)]
    frames, words = evidence.stack(first.used).frames, first.name.split(".")
    for span in frames:
        call = evidence.source.node_at(span)
        if isinstance(call, ast.Call) and called_name(call) in words:
            return span
    return evidence.span(first.used)


def _describe(evidence: Evidence, verdict: Verdict[Follower]) -> Finding:
    follower, record = verdict.details, evidence.record
    owners, copies = evidence.owners(verdict.parameters), evidence.owners(follower.parameters)
    name, first = evidence.optimizer_name(follower.optimizer), record.parameters[min(follower.parameters)]
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the loss runs the copy {listed(copies)} instead",
        evidence.site(first.used, "the gradients go to this copy", "used", None, verdict.suspicion.span),
        some(
            evidence.site(record.optimizers[follower.optimizer].stepped, "this step has no gradient", "stepped"),
            evidence.site(first.updated, "the copy is updated by hand here", "written"),
        ),
        gather(owners[:3], copies[:3], name),
        f"call {listed(owners)} here, since `{name}` holds {verb(owners, 'its', 'their')} weights",
    )


RULES = (
    Rule(
        "not-optimized",
        "follower-in-loss",
        "a loss that runs a target network in place of the trained model",
        TOPIC,
        _detect,
        _describe,
        unit="step",
        least_seen=2,
        rests_on_absence=True,
        blinded_by=("backward-calls",),
        applies=lambda evidence: bool(evidence.record.calls and evidence.stepping_optimizers),
    ),
)
