"""Loops that clip by hand and never reach a gradient. They call nothing in torch, so the source has to show them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.clips import CLAMPS
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.rules.grad_clipping import ONCE_ONLY, TOPIC
from gradscope.diagnose.suspicions import Rule, Suspicion, Verdict
from gradscope.findings import Finding, Inference, Site
from gradscope.record.places import Span
from gradscope.remedies.updates import ListIterator, MoveClip
from gradscope.source.calls import Calls, argument_for, parameters_of
from gradscope.source.dependence import is_iterator, iterator_in
from gradscope.source.files import FUNCTIONS, called_name, is_dotted, span_of
from gradscope.source.syntax import assigned, calls_in, contains, mentions_attribute, reads, text, written_by


@dataclass(frozen=True)
class UnrunClip:
    optimizer: int
    span: Span  # of the loop, or of the call that leads to it
    name: str  # of what the loop iterates over
    iterator: Span | None  # where that is made, if it is exhausted


def _detect(evidence: Evidence) -> Iterator[Suspicion[UnrunClip]]:
    source, calls = evidence.source, Calls(evidence.source)
    backwards = {source.statement_at(evidence.span(call.first.stack)) for call in evidence.record.calls}
    for optimizer in evidence.stepping_optimizers:
        facts = evidence.record.optimizers[optimizer]
        near = evidence.span(facts.stepped)
        step = source.statement_at(near)
        if step is None or near is None or not isinstance(step, (ast.Expr, ast.Assign)):
            continue
        block = source.block_of(step)
        filling = [index for index, statement in enumerate(block) if statement in backwards]
        for position, statement in enumerate(block):
            for loop, call in _clipping_loops(calls, statement):
                if _times_run(evidence, loop) > 1:
                    continue
                name, iterator = _exhausted(evidence, loop, call)
                is_misplaced = bool(filling) and not filling[0] < position < block.index(step)
                is_unconditional = not isinstance(statement, ast.If) and not _is_read(evidence, loop)
                if iterator or (is_misplaced and is_unconditional and len(evidence.stepping_optimizers) == 1):
                    span = span_of(call or loop, near)
                    made = span_of(iterator, Span(source.file_of(iterator), 0, 0)) if iterator else None
                    yield Suspicion(UnrunClip(optimizer, span, name, made), span, (), facts.steps, facts.steps)


def _clipping_loops(calls: Calls, statement: ast.stmt) -> Iterator[tuple[ast.For, ast.Call | None]]:
    """The loops in a statement, or in a function that it calls, that clamp gradients or scale them by their norm."""
    places: list[tuple[ast.AST, ast.Call | None]] = [(statement, None)]
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and called_name(node) not in ("step", "backward", "forward"):
            places += [(function, node) for function in calls.callees(node)]
    for place, call in places:
        if calls_in(place, "backward"):  # it clips gradients of its own, as an adversarial attack does
            continue
        takes_norm = bool(calls_in(place, "norm", "vector_norm", "sqrt"))
        for loop in ast.walk(place):
            if isinstance(loop, ast.For) and any(_clips(inner, takes_norm) for inner in ast.walk(loop)):
                yield loop, call


def _clips(node: ast.AST, takes_norm: bool) -> bool:
    target = written_by(node) if isinstance(node, ast.stmt) else None
    if target is None or not mentions_attribute(target, "grad"):
        return False
    name = called_name(getattr(node, "value", None)).strip("_")
    return name in CLAMPS or (takes_norm and (name in ("mul", "div") or isinstance(node, ast.AugAssign)))


def _events_in(evidence: Evidence, root: ast.AST, *kinds: str) -> int:
    """For how many of its gradients a parameter had such an event under this code, at most."""
    counts = [0]
    for history in evidence.record.histories:
        stacks = {event.stack for event in history.events if event.kind in kinds}
        if any(contains(root, evidence.source.statement_at(evidence.span(stack))) for stack in stacks):
            counts.append(max(history.counts.values()))
    return sum(counts)


def _times_run(evidence: Evidence, loop: ast.For) -> int:
    return _events_in(evidence, loop, "fetch", "modify", "assign")


def _is_read(evidence: Evidence, loop: ast.For) -> bool:
    """Whether the function of the loop saw gradients, so that only its condition may have kept it from running."""
    scope = evidence.source.scope_of(loop)
    return not isinstance(scope, ast.Module) and bool(_events_in(evidence, scope, "fetch", "read"))


def _exhausted(evidence: Evidence, loop: ast.For, call: ast.Call | None) -> tuple[str, ast.expr | None]:
    """What a loop iterates over, and the iterator behind that name if something else consumes it first."""
    source, name = evidence.source, text(loop.iter)
    scope = source.scope_of(loop)
    if not is_dotted(loop.iter):
        return name, None
    user: ast.AST = call or loop
    if call is not None and isinstance(scope, FUNCTIONS) and name in parameters_of(scope):
        given = argument_for(call, scope, name)
        if given is None or name in assigned(scope):
            return name, None
        if is_iterator(given):
            is_second_pass = any(
                _is_iterated(evidence, read) and read.lineno < loop.lineno for read in reads(scope, name)
            )
            return name, given if is_second_pass else None
        name = text(given)
    made = iterator_in(source.module_of(user), name)
    if made is None:
        return name, None
    is_made_afresh = source.scope_of(made) is scope and call is not None
    is_made_afresh |= source.loops_around(made) == [outer for outer in source.loops_around(user) if outer is not loop]
    is_second_pass = any(read.lineno < loop.lineno for read in reads(scope, name))
    return name, made if is_second_pass or not is_made_afresh else None


def _is_iterated(evidence: Evidence, read: ast.expr) -> bool:
    return isinstance(evidence.source.parent(read), (ast.For, ast.comprehension))


def _describe(evidence: Evidence, verdict: Verdict[UnrunClip]) -> Finding:
    clip = verdict.details
    optimizer = evidence.optimizer_name(clip.optimizer)
    stepped = evidence.record.optimizers[clip.optimizer].stepped
    frames = (*evidence.stack(stepped).frames[:-1], clip.span)
    why = "it does not come between backward and the step"
    if clip.iterator:
        why = f"`{clip.name}` is an iterator that is already exhausted"
    return Finding(
        verdict.code,
        verdict.severity,
        f"gradient clipping has no effect: {why}",
        Site(clip.span, "this does not reach any gradient", "written", None, frames),
        some(
            Site(clip.iterator, ONCE_ONLY, "made") if clip.iterator else None,
            evidence.site(stepped, "this applies gradients that were not clipped", "stepped"),
        ),
        gather(
            clip.name, called_name(evidence.source.node_at(clip.span)), evidence.source.names_in(clip.span), optimizer
        ),
        ListIterator(clip.name) if clip.iterator else MoveClip(optimizer),
        (Inference("the loop was not seen to write to a gradient; the reason is inferred from the source"),),
    )


RULES = (
    Rule(
        "grad-clipping",
        "unrun-clip",
        "a clip by hand that never reaches a gradient",
        TOPIC,
        _detect,
        _describe,
        unit="step",
        least_seen=2,
        rests_on_absence=True,
        blinded_by=("gradient-events", "gradient-reads", "compiled-region"),
        applies=lambda evidence: any(_detect(evidence)),
    ),
)
