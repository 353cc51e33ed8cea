"""Steps that change nothing because their learning rate is zero, or has decayed to nothing, for good."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Site
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.record.rates import GroupRate, Scheduler
from gradscope.record.updates import StepEffect
from gradscope.source.dependence import is_zero
from gradscope.source.files import span_of, targets_of
from gradscope.source.syntax import keyword

TOPIC = "weight updates"
LEAST_STEPS = 4
END_OF_SCHEDULE = 1 / 3  # of the run
MOVING_SHARE = 0.1  # elements near zero still move when all the others have stopped
# A step can also be lost to rounding or to a small gradient. Only below these is the rate taken for the cause.
DECAYED, UNDER_RESOLUTION = 1e-4, 1e-7
_BY_EPOCH = ("StepLR", "MultiStepLR", "ExponentialLR", "ReduceLROnPlateau")

_END = Excuse("dismissed", "it is the end of the schedule")
_OTHER_MEANS = Excuse("dismissed", "the parameters are updated by other means")
CUT_SHORT = Excuse("note", "the run did not reach its end, and this may be a phase of it")
_WRITTEN_OUT = Excuse("note", "the script spells out a rate of 0 while it trains other weights, as if to freeze these")
_PLATEAU = Excuse("note", "the scheduler found a plateau, so training may have converged")


@dataclass(frozen=True)
class SpentRate:
    rate: GroupRate
    since: int  # the first step that is known to have changed nothing
    scheduler: Scheduler | None
    cause: Site | None


def _detect(evidence: Evidence) -> Iterator[Suspicion[SpentRate]]:
    record = evidence.record
    spent: dict[tuple[int, Span | None], tuple[SpentRate, set[ParameterId]]] = {}
    for rate in record.rates:
        since = _spent_since(evidence, rate)
        parameters = {at for at in rate.parameters if record.parameters[at].had_nonzero_grad}
        if since is None or not parameters:
            continue
        scheduler = _scheduler_of(evidence, rate)
        details = SpentRate(rate, since, scheduler, _cause(evidence, rate, since, scheduler))
        key = rate.optimizer, details.cause.span if details.cause else None
        spent.setdefault(key, (details, set()))[1].update(parameters)
    for (_, span), (details, parameters) in spent.items():
        steps, scheduler = details.rate.last.step, details.scheduler
        lost = steps - details.since + 1
        facts = [record.parameters[at] for at in parameters]
        excuses = excuses_that_hold(
            (_END, lost <= steps * END_OF_SCHEDULE),
            (_OTHER_MEANS, all(len(one.optimizers) > 1 and one.moved for one in facts)),
            (CUT_SHORT, not record.process.ran_to_end and details.since == 1),
            (_WRITTEN_OUT, _is_frozen_on_purpose(evidence, details)),
            (_PLATEAU, scheduler and _waited_for_plateau(evidence, scheduler)),
        )
        yield Suspicion(details, span, parameters, lost, steps, excuses=excuses)


def _spent_since(evidence: Evidence, rate: GroupRate) -> int | None:
    """The first of the latest measured steps that all changed next to nothing, at a rate that explains it."""
    since = None
    for effect in reversed(evidence.record.step_effects):
        if effect.optimizer != rate.optimizer or rate.group not in effect.rates:
            continue
        is_spent = effect.rates[rate.group] <= max(rate.highest.rate * DECAYED, UNDER_RESOLUTION)
        if not is_spent or effect.step < rate.rose_at or _moves(effect, rate):
            break
        if any(at in effect.changes for at in rate.parameters):
            since = effect.step
    if since is not None and rate.zero_since is not None:
        return min(since, rate.zero_since)
    return since


def _moves(effect: StepEffect, rate: GroupRate) -> bool:
    changes = [effect.changes[at] for at in rate.parameters if at in effect.changes]
    return sum(one.by_step for one in changes) > MOVING_SHARE * sum(one.with_gradient for one in changes)


def _scheduler_of(evidence: Evidence, rate: GroupRate) -> Scheduler | None:
    """The scheduler that answers for the rate. None can raise a group that starts at zero."""
    if rate.initial == 0 and not rate.highest.rate:
        return None
    schedulers = [one for one in evidence.record.schedulers if one.optimizer == rate.optimizer]
    return max(schedulers, key=lambda one: one.steps, default=None)


def _is_stepped_by_batch(scheduler: Scheduler) -> bool:
    return scheduler.kind in _BY_EPOCH and scheduler.steps > 0 and scheduler.last_epoch >= scheduler.optimizer_steps - 1


def _waited_for_plateau(evidence: Evidence, scheduler: Scheduler) -> bool:
    """Whether it judged by epochs. The loss of single batches is too noisy to show a plateau."""
    is_in_batch_loop = _is_stepped_by_batch(scheduler) and len(evidence.loops(scheduler.stepped)) > 1
    return scheduler.kind == "ReduceLROnPlateau" and not is_in_batch_loop


def _cause(evidence: Evidence, rate: GroupRate, since: int, scheduler: Scheduler | None) -> Site | None:
    if scheduler is not None and since > 1 and _is_stepped_by_batch(scheduler):
        return evidence.site(scheduler.stepped, "the scheduler is stepped after every optimizer step", "written")
    if scheduler is not None:
        return evidence.site(scheduler.born, "this schedule sets the rate", "made")
    assignments = _assignments(evidence)
    given = _given_rate(evidence, rate)
    others_change = any(len(other.points) > 1 for other in evidence.record.rates if other.optimizer == rate.optimizer)
    is_set_by_hand = len(rate.points) > 1 or (not others_change and not (given and is_zero(given[0])))
    if assignments and is_set_by_hand and rate.initial != 0:
        zeros = [pair for pair in assignments if is_zero(pair[0])]
        return Site((zeros or assignments)[-1][1], "the rate is set here", "written")
    born = evidence.record.optimizers[rate.optimizer].born
    return evidence.site(born, f"the rate is {rate.last.rate:g}", "optimizer", span=given[1] if given else None)


def _assignments(evidence: Evidence) -> list[tuple[ast.expr | None, Span]]:
    """The value and the place of each assignment to an item or an attribute named `lr`, outside constructors."""
    found = []
    for file in evidence.source.files():
        for node in ast.walk(evidence.source.tree(file)):
            for target in targets_of(node):
                is_item = isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) == "lr"
                if is_item and isinstance(node, ast.stmt):
                    found.append((getattr(node, "value", None), span_of(node, Span(file, 0, 0))))
    return found


def _given_rate(evidence: Evidence, rate: GroupRate) -> tuple[ast.expr, Span] | None:
    """The expression that gives a group its rate, where the optimizer is made."""
    span = evidence.span(evidence.record.optimizers[rate.optimizer].born)
    call = evidence.source.node_at(span)
    if span is None or not isinstance(call, ast.Call):
        return None
    value = keyword(call, "lr")
    groups = _groups_in(call) or _groups_in(evidence.source.scope_of(call))
    if len(groups) == sum(other.optimizer == rate.optimizer for other in evidence.record.rates) > rate.group:
        value = groups[rate.group].get("lr", value)
    return None if value is None else (value, span_of(value, span))


def _groups_in(root: ast.AST) -> list[dict[object, ast.expr]]:
    displays = sorted((node for node in ast.walk(root) if isinstance(node, ast.Dict)), key=lambda node: node.lineno)
    items = [
        {getattr(key, "value", None): value for key, value in zip(node.keys, node.values, strict=True)}
        for node in displays
    ]
    return [group for group in items if "params" in group]


def _is_frozen_on_purpose(evidence: Evidence, spent: SpentRate) -> bool:
    rate, assignments = spent.rate, _assignments(evidence)
    if spent.scheduler is not None or not any(other.last.rate for other in evidence.record.rates):
        return False
    if spent.since > 1:
        return any(is_zero(value) for value, _ in assignments)
    given = _given_rate(evidence, rate)
    has_scheduler = any(one.optimizer == rate.optimizer for one in evidence.record.schedulers)
    sets_attribute = any(
        isinstance(target, ast.Attribute) and target.attr == "lr" and ast.unparse(target.value) != "self"
        for file in evidence.source.files()
        for node in ast.walk(evidence.source.tree(file))
        for target in targets_of(node)
    )
    return given is not None and is_zero(given[0]) and not (assignments or has_scheduler or sets_attribute)


def _describe(evidence: Evidence, verdict: Verdict[SpentRate]) -> Finding:
    spent, owners = verdict.details, evidence.owners(verdict.parameters)
    rate, scheduler = spent.rate, spent.scheduler
    optimizer, name = evidence.record.optimizers[rate.optimizer], evidence.optimizer_name(rate.optimizer)
    if spent.since == 1:
        title = f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the learning rate is {rate.last.rate:g}"
        course = f"no step of `{name}` had a rate above {rate.highest.rate:g} for these parameters"
    else:
        title = (
            f"{listed(owners)} {verb(owners, 'stops', 'stop')} changing at step {spent.since:,} of {rate.last.step:,}:"
            f" the learning rate has decayed to {'nothing' if rate.last.rate else '0'}"
        )
        course = f"the rate was {rate.highest.rate:.3g} at step {rate.highest.step:,}, and ends at {rate.last.rate:.3g}"
    sites = [evidence.site(optimizer.stepped, "these steps leave the weights as they were", "stepped")]
    names = evidence.source.names_in(spent.cause.span if spent.cause else None)[:3]
    if scheduler is not None:
        names += [scheduler.kind, *evidence.names_at(scheduler.born)[-1:]]
        if spent.cause and spent.cause.role == "written":
            sites.insert(0, evidence.site(scheduler.born, "its periods count its own steps", "made"))
    return Finding(
        verdict.code,
        verdict.severity,
        title,
        spent.cause,
        some(*sites),
        gather("lr", name, owners[:2], names),
        _advice(spent),
        (course,),
    )


def _advice(spent: SpentRate) -> str:
    scheduler, steps = spent.scheduler, spent.rate.last.step
    if scheduler is None and spent.since > 1:
        return f"make the decay span the whole run, which has {steps:,} steps"
    if scheduler is None and spent.rate.initial == 0:
        return "give the group its peak rate when the optimizer is made: a scheduler only multiplies that rate"
    if scheduler is None:
        return "give these parameters a rate that moves them; to freeze them, use requires_grad_(False)"
    if spent.since == 1 and not scheduler.steps:
        return "call the scheduler's step(): it was never called, so the rate stays at the start of its warm-up"
    if spent.since == 1:
        return "check the schedule's factor, which never rises from the value that it starts with"
    if _is_stepped_by_batch(scheduler):
        return "if the schedule is meant in epochs, step it once for each epoch; otherwise make it decay more slowly"
    return f"make the schedule as long as the run: its step() is called {scheduler.steps:,} times"


RULES = (
    Rule(
        "update-lost",
        "spent-rate",
        "a learning rate that is zero or has decayed to nothing",
        TOPIC,
        _detect,
        _describe,
        unit="step",
        least_seen=LEAST_STEPS,
        rests_on_absence=True,
        follows_from=("nonfinite",),
        applies=lambda evidence: bool(evidence.record.rates),
    ),
)
