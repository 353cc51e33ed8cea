"""Clips that cannot affect the update, or that are applied to gradients with a loss scale."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gradscope.diagnose.clips import ClipSite, clip_sites
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.rules import grad_lifecycle
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Inference, Site
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.updates import ClipInPlace, ListIterator, MoveClip, UnscaleBeforeClip
from gradscope.source.dependence import iterator_in
from gradscope.source.files import called_name, is_dotted, span_of
from gradscope.source.syntax import keyword, receiver, text

TOPIC = "gradient clipping"
ONCE_ONLY = "this can be iterated only once"
LIMIT_THAT_ONLY_READS = 1e4  # scripts write 1e6 or 1e9 for infinity

_ONLY_READS = Excuse("dismissed", "its limit is infinite or huge, so it only reads the norm")
_CLIPPED_ELSEWHERE = Excuse("dismissed", "other calls clip every gradient that is applied")

Reason = Literal["empty", "after-step", "before-backward", "other-model"]


@dataclass(frozen=True)
class IdleClip:
    site: ClipSite
    reason: Reason
    unclipped: set[ParameterId]


def _detect_idle(evidence: Evidence) -> Iterator[Suspicion[IdleClip]]:
    sites = clip_sites(evidence)
    working = [site for site in sites if site.applied and not _is_exhausted(site) and not _only_reads(evidence, site)]
    updated = evidence.parameters_where(lambda status: status.trained and status.facts.gradients and status.facts.moved)
    unclipped = updated.difference(*(site.applied for site in working))
    # A helper or a framework may clip several things from one line, of which only some have gradients.
    working_frames = {evidence.stack(site.stack).frames for site in working}
    for site in sites:
        if (site.applied and not _is_exhausted(site)) or evidence.stack(site.stack).frames in working_frames:
            continue
        reason, seen = _reason(evidence, site, updated)
        excuses = excuses_that_hold(
            (_ONLY_READS, _only_reads(evidence, site)),
            (_CLIPPED_ELSEWHERE, not unclipped),
        )
        chances = site.calls.calls if site.calls else 0
        details = IdleClip(site, reason, unclipped)
        if seen:
            yield Suspicion(details, _span(evidence, site), (), seen, chances, site.iteration, excuses)


def _is_exhausted(site: ClipSite) -> bool:
    """Whether at most the first call got tensors. A list that is empty only now and then is something else."""
    return site.calls is not None and site.calls.empty >= max(site.calls.calls - 1, 1)


def _reason(evidence: Evidence, site: ClipSite, updated: set[ParameterId]) -> tuple[Reason, int]:
    without_gradient = site.calls.without_gradient if site.calls else 0
    seen = without_gradient + site.after_step + site.before_backward + site.unused
    if site.calls and _is_exhausted(site):
        return "empty", site.calls.empty
    if site.calls:
        seen = min(seen, site.calls.calls)
    theirs = {index for at in site.parameters for index in evidence.record.parameters[at].optimizers}
    step = _nearest_step(evidence, site)
    if site.parameters.isdisjoint(updated) or (theirs and step is not None and step not in theirs):
        return "other-model", seen
    if site.after_step and not without_gradient:
        return "after-step", seen
    return "before-backward", seen


def _nearest_step(evidence: Evidence, site: ClipSite) -> int | None:
    """The optimizer whose step stands closest to the clip in the source."""
    clip, distances = evidence.stack(site.stack).frames, {}
    for index in evidence.stepping_optimizers:
        step = evidence.stack(evidence.record.optimizers[index].stepped).frames
        parted = [depth for depth, pair in enumerate(zip(clip, step, strict=False)) if pair[0] != pair[1]]
        if parted:
            lines = step[parted[0]].line - clip[parted[0]].line
            distances[index] = -parted[0], abs(lines), lines < 0
    return min(distances, key=distances.__getitem__, default=next(iter(evidence.stepping_optimizers), None))


def _only_reads(evidence: Evidence, site: ClipSite) -> bool:
    if site.calls is None:
        return False
    call = evidence.source.node_at(evidence.span(site.stack))
    result_is_dropped = call is not None and isinstance(evidence.source.parent(call), ast.Expr)
    return site.calls.limit is None or (site.calls.limit >= LIMIT_THAT_ONLY_READS and not result_is_dropped)


def _span(evidence: Evidence, site: ClipSite) -> Span | None:
    """The call of torch's function, or the call of the helper that clips by hand."""
    frames = evidence.stack(site.stack).frames
    if not site.by_torch and site.update is not None:
        for span, other in zip(frames, evidence.stack(site.update.stack).frames, strict=False):
            if span != other:
                return span
    return evidence.span(site.stack)


def _names(evidence: Evidence, site: ClipSite) -> tuple[str, ...]:
    span = _span(evidence, site)
    return gather(called_name(evidence.source.node_at(span)), evidence.source.names_in(span)[:3])


def _describe_idle(evidence: Evidence, verdict: Verdict[IdleClip]) -> Finding:
    clip = verdict.details
    site, unclipped = clip.site, evidence.owners(clip.unclipped)
    optimizer = _nearest_step(evidence, site)
    name = "" if optimizer is None else evidence.optimizer_name(optimizer)
    step = site.update.stack if site.update else None
    if optimizer is not None:
        step = evidence.record.optimizers[optimizer].stepped
    in_lightning = any(span.function == "training_step" for span in evidence.stack(site.stack).frames)
    in_lightning &= evidence.stack(step).frames == evidence.stack(site.stack).frames[: len(evidence.stack(step).frames)]
    remedy: Remedy | str = MoveClip(name, in_lightning)
    others = some(evidence.site(step, "this applies gradients that were not clipped", "stepped"))
    if clip.reason == "empty":
        why, label = "it is given no parameters", "this gets an empty sequence, and returns a norm of 0"
        remedy = "pass the parameters that are trained, as in model.parameters()"
        if iterator := _iterator_of(evidence, site.stack):
            why, remedy = f"`{iterator[0]}` is an iterator that is already exhausted", ListIterator(iterator[0])
            others = (iterator[1], *others)
    elif clip.reason == "other-model":
        given = listed(evidence.owners(site.parameters)) or "other tensors"
        why, label = f"it is given {given}, which this step does not update", "no step applies these gradients"
        remedy = f"clip the parameters that {f'`{name}`' if name else 'the step'} updates"
    elif clip.reason == "after-step":
        why, label = "it comes after the step", "these gradients have already been applied"
    else:
        why, label = "it does not come between backward and the step", "this step's gradients are not there"
    return Finding(
        verdict.code,
        verdict.severity,
        f"gradient clipping has no effect: {why}",
        evidence.site(site.stack, label, "written", span=_span(evidence, site)),
        others,
        gather(remedy.name if isinstance(remedy, ListIterator) else "", _names(evidence, site), unclipped[:2], name),
        remedy,
        (f"the gradients of {listed(unclipped)} are applied unclipped",),
    )


def _iterator_of(evidence: Evidence, stack: StackId) -> tuple[str, Site] | None:
    """The variable given to the clip, or to a call on the way there, that was assigned a one-shot iterator."""
    source = evidence.source
    for span in reversed(evidence.stack(stack).frames):
        call = source.node_at(span)
        if not isinstance(call, ast.Call):
            continue
        given = [text(node) for node in (*call.args, keyword(call, "parameters")) if node and is_dotted(node)]
        for name in given:
            if made := iterator_in(source.module_of(call), name):
                return name, Site(span_of(made, span), ONCE_ONLY, "made")
    return None


def _detect_scaled(evidence: Evidence) -> Iterator[Suspicion[ClipSite]]:
    for site in clip_sites(evidence):
        if site.scaled:
            excuses = excuses_that_hold((_ONLY_READS, _only_reads(evidence, site)))
            yield Suspicion(site, _span(evidence, site), (), site.scaled, 0, site.iteration, excuses)


def _describe_scaled(evidence: Evidence, verdict: Verdict[ClipSite]) -> Finding:
    site = verdict.details
    assert site.unscaled_at is not None
    unscaling = site.unscaled_at.stack
    remedy: Remedy | str = "divide the gradients by the loss scale first, and then clip them"
    names = evidence.names_at(unscaling)[:2]
    if "scaler" in evidence.stack(unscaling).within:
        call = evidence.source.node_at(evidence.span(unscaling))
        scaler = receiver(call)
        remedy = "unscale the gradients before the clip: use the framework's own clipping, or scaler.unscale_()"
        if isinstance(call, ast.Call) and scaler and call.args and called_name(call) == "step":
            remedy = UnscaleBeforeClip(text(call.args[0]), text(scaler))
        elif called_name(call) == "unscale_":
            remedy = "move the call of unscale_() before the clip"
        names.append("unscale_")
    return Finding(
        verdict.code,
        verdict.severity,
        "gradients are clipped while they still carry the loss scale",
        evidence.site(site.stack, "this holds scaled gradients to the limit", "written", span=_span(evidence, site)),
        some(evidence.site(unscaling, "the scale is divided out only here", "stepped")),
        gather(_names(evidence, site), names),
        remedy,
        ("the limit that takes effect is the stated one divided by the scale, so the gradients are far too small",),
    )


def _detect_copies(evidence: Evidence) -> Iterator[Suspicion[StackId]]:
    """Clamps of a gradient that make a new tensor, which is then dropped."""
    counts: dict[StackId, int] = {}
    for history in evidence.record.histories:
        for event in history.events:
            if event.kind == "read":
                counts[event.stack] = max(counts.get(event.stack, 0), *history.counts.values())
    for stack, count in counts.items():
        call = evidence.source.node_at(evidence.span(stack))
        is_clamp = isinstance(call, ast.Call) and called_name(call) in ("clamp", "clip", "clamp_min", "clamp_max")
        if is_clamp and call and not evidence.stack(stack).library and _is_dropped(evidence, call):
            yield Suspicion(stack, evidence.span(stack), (), count)


def _is_dropped(evidence: Evidence, call: ast.AST) -> bool:
    statement = evidence.source.parent(call)
    if isinstance(statement, ast.Expr):
        return isinstance(call, ast.Call) and keyword(call, "out") is None
    if not (isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name)):
        return False
    scope = evidence.source.scope_of(statement)
    uses = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return not any(node.id == target.id and node.lineno > (statement.end_lineno or 0) for node in uses)


def _describe_copy(evidence: Evidence, verdict: Verdict[StackId]) -> Finding:
    name = called_name(evidence.source.node_at(evidence.span(verdict.details)))
    return Finding(
        verdict.code,
        verdict.severity,
        f"gradient clipping has no effect: `{name}` returns a new tensor, which is not used",
        evidence.site(verdict.details, "this leaves the gradient as it was", "written"),
        names=gather(name, evidence.names_at(verdict.details)),
        remedy=ClipInPlace(name),
        notes=(Inference("that the result is never used is inferred from the source"),),
    )


def _has_clips(evidence: Evidence) -> bool:
    return bool(clip_sites(evidence))


RULES = (
    Rule(
        "grad-clipping",
        "idle-clip",
        "a clip that cannot affect the update",
        TOPIC,
        _detect_idle,
        _describe_idle,
        unit="call",
        least_seen=2,
        rests_on_absence=True,
        blinded_by=("gradient-events", "backward-calls"),
        applies=_has_clips,
    ),
    Rule(
        "grad-clipping",
        "scaled-clip",
        "a clip of gradients that carry a loss scale",
        TOPIC,
        _detect_scaled,
        _describe_scaled,
        unit="step",
        applies=_has_clips,
    ),
    Rule(
        "grad-clipping",
        "clipped-copy",
        "a clamp of a gradient whose result is dropped",
        grad_lifecycle.TOPIC,
        _detect_copies,
        _describe_copy,
        applies=lambda evidence: bool(evidence.record.histories),
    ),
)
