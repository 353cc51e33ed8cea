"""Gradients go to tensors that no optimizer holds, or an optimizer holds tensors that get none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named, verb
from gradscope.diagnose.rules import idle_updates
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.uses import any_use
from gradscope.findings import Finding, Highlight, Severity, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.record.training import Parameter
from gradscope.remedies import Remedy
from gradscope.remedies.gradients import RegisterModules

_UNREGISTERED, _LATE, _LEFT_OUT = (
    "it is not registered with its module",
    "it was made after the optimizer",
    "no optimizer holds it",
)
_OF_SEVERAL = {
    _UNREGISTERED: "they are not registered with their module",
    _LATE: "they were made after the optimizer",
    _LEFT_OUT: "no optimizer holds them",
}


@dataclass(frozen=True)
class Reason:
    why: str
    cause: Site | None
    advice: Remedy | str
    severity: Severity = "warning"
    idle: frozenset[ParameterId] = frozenset()  # what an optimizer holds in their place


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    tensor = next((one for one in failure.operands if not one.leaf), None)
    if tensor is None or not failure.op.endswith("add_param_group"):
        return None
    name = evidence.tensor_name(tensor, failure.stack)
    given = evidence.site(failure.stack, "an optimizer can hold only leaves", "optimizer")
    made = evidence.site(tensor.made, "this operation makes it a computed tensor", "made")
    return Finding(
        "not-optimized",
        "error",
        f"{named(name)} is computed from a leaf, so an optimizer cannot hold it",
        made or given,
        some(given if made else None),
        gather(name, evidence.names_at(tensor.made)),
        "scale, cast and move the tensor first, and call requires_grad_() or nn.Parameter last",
    )


def find(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.record
    stepping = [index for index, one in enumerate(record.optimizers) if one.steps]
    yield from list(idle_updates.in_optimizers(evidence)) or idle_updates.in_loops(evidence)
    if not stepping:
        return
    idle = {one for one in without_gradient(evidence) if not evidence.ran_in_training(one)}
    groups: dict[Reason, set[ParameterId]] = {}
    for index, one in enumerate(record.parameters):
        unapplied = one.gradients >= min(2, record.iterations) > 0 and not (
            one.exposed or one.moved or one.differentiated
        )
        unapplied = unapplied and not any(any_use(evidence, history.events) for history in evidence.histories[index])
        if (
            unapplied
            and not set(one.optimizers) & set(stepping)
            and (reason := _reason(evidence, index, one, idle, stepping))
        ):
            groups.setdefault(reason, set()).add(index)
    by_line: dict[object, tuple[Reason, set[ParameterId]]] = {}
    for reason, parameters in groups.items():
        key = (reason.cause.file, reason.cause.line) if reason.cause else None, reason.severity
        by_line.setdefault(key, (reason, set()))[1].update(parameters)
    for reason, parameters in by_line.values():
        yield _tell(evidence, reason, parameters, stepping[0])
    yield from _only_copies_learn(evidence, idle - {one for reason in groups for one in reason.idle})


def _only_copies_learn(evidence: Evidence, idle: set[ParameterId]) -> Iterator[Finding]:
    """Each iteration trains a fresh deep copy, as in meta-learning, and then steps the original's optimizer."""
    record = evidence.record
    copies = {
        index: one
        for index, one in enumerate(record.parameters)
        if one.gradients and one.instances > 1 and "copying" in evidence.stack(one.born).within
    }
    pairs = [(at, index) for index, one in copies.items() for at in idle if _are_twins(one, record.parameters[at])]
    originals = {at for at, _ in pairs}
    holder = record.parameters[min(originals)].optimizers[0] if originals else None
    if holder is None or record.optimizers[holder].empty_steps < record.optimizers[holder].steps:
        return
    owners, copy, name = evidence.owners(originals), copies[pairs[0][1]], evidence.optimizer_name(holder)
    yield Finding(
        "not-optimized",
        "warning",
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the gradients go to a deep copy",
        evidence.site(copy.born, "the copy has parameters of its own, with no link to the original", "born"),
        some(evidence.site(record.optimizers[holder].stepped, "this step has no gradient to apply", "stepped")),
        gather(owners[:3], copy.model, name),
        "run the model on adapted weights with torch.func.functional_call, so that gradients reach the original;"
        f" for a first-order method, add the copy's gradients to the original's .grad before {name}.step()",
        count=record.optimizers[holder].steps,
        parameters=tuple(sorted(originals)),
    )


def _reason(
    evidence: Evidence, index: ParameterId, one: Parameter, idle: set[ParameterId], stepping: list[int]
) -> Reason | None:
    record = evidence.record
    if one.alias_of is not None:
        assigned = next(event.stack for history in evidence.histories[index] for event in history.events)
        return Reason(
            "the gradients are assigned to detached twins of the parameters",
            evidence.site(assigned, "this tensor is not the one that the optimizer holds", "stored"),
            "assign to the tensors of model.parameters(); state_dict(), .data and .detach() give other tensors",
            idle=frozenset(idle),
        )
    twins = frozenset(other for other in idle if _are_twins(one, record.parameters[other]))
    replaced = (
        at
        for at, other in enumerate(record.parameters)
        if other.name == one.name != "" and _is_abandoned(evidence, other)
    )
    twins |= frozenset(replaced)
    if one.unregistered and one.instances == 1:
        container = one.unregistered != one.name
        advice: Remedy | str = "wrap it in nn.Parameter as the last step, after any .to(), .cuda() or arithmetic"
        if container:
            advice = RegisterModules(one.unregistered)
        store = evidence.store(one.born, [one.unregistered])
        label = (
            f"`{one.unregistered}` is a plain {'container' if container else 'tensor'},"
            " which .parameters() does not see"
        )
        cause = evidence.site(one.born, label, "stored", None, store.span if store else None)
        return Reason(_UNREGISTERED, cause, advice)
    if not one.declared and not twins:
        return None  # inputs often require grad
    if one.optimizers:
        name, facts = evidence.optimizer_name(one.optimizers[0]), record.optimizers[one.optimizers[0]]
        bound = evidence.assignment_of(name, evidence.stack(facts.born).frames)
        cause = evidence.site(facts.born, f"`{name}` is made here, and never steps", "optimizer", None, bound)
        cleared = sum(h.counts[index] for h in evidence.histories[index] if h.events[-1].kind == "clear")
        return Reason(
            f"`{name}` never steps",
            cause,
            f"call {name}.step() after the backward call that is meant for it",
            "warning" if cleared > 1 else "note",
        )
    current = [at for at in stepping if record.optimizers[at].born_order <= one.used_order]  # not a later training's
    holder = record.parameters[min(twins)].optimizers[0] if twins else (current or stepping)[-1]
    optimizer, name = record.optimizers[holder], evidence.optimizer_name(holder)
    emptied = {holder, *(at for at, other in enumerate(record.optimizers) if other.empty_steps == other.steps)}
    every = frozenset(other for other in idle if emptied & set(record.parameters[other].optimizers))
    if one.born_order > optimizer.born_order and (twins or one.instances > 1 or _owner_is_optimized(evidence, one)):
        label = f"made here, after `{name}` took the parameters"
        cause = evidence.site(one.born, label, "born", None, _outside_constructors(evidence, one))
        advice = (
            f"make `{name}` after the model has its final parameters; to change a weight's values,"
            " use copy_() under torch.no_grad()"
        )
        if one.instances > 2 and any(span.function == "forward" for span in evidence.stack(one.born).frames):
            advice = "make it once, in __init__: here each forward pass gets new random weights"
        return Reason(_LATE, cause, advice, idle=every)
    if twins:
        cause = evidence.site(
            optimizer.born,
            f"`{name}` is given {listed(evidence.owners(every))}, which the loss does not use",
            "optimizer",
        )
        return Reason(
            "the optimizer holds another copy",
            cause,
            "build the optimizer from the parameters of the model that runs",
            idle=every,
        )
    meant = one.evaluating or one.loaded or one.in_library or one.updated is not None
    return Reason(
        _LEFT_OUT,
        evidence.site(optimizer.born, f"`{name}` is made here, without it", "optimizer"),
        "give its parameters to an optimizer; if it is meant to stay fixed, freeze it with requires_grad_(False)",
        "note" if meant else "warning",
        idle=every,
    )


def _is_abandoned(evidence: Evidence, one: Parameter) -> bool:
    return any(evidence.record.optimizers[index].empty_steps > max(one.gradients, 1) for index in one.optimizers)


def _are_twins(used: Parameter, idle: Parameter) -> bool:
    """The same place in the same model, or in a copy of it."""
    same_place = used.name.removeprefix(used.model) == idle.name.removeprefix(idle.model)
    return (used.name == idle.name and bool(used.name)) or (same_place and used.shape == idle.shape)


def _owner_is_optimized(evidence: Evidence, one: Parameter) -> bool:
    return bool(one.model) and any(
        other.optimizers and other.model == one.model for other in evidence.record.parameters
    )


def _outside_constructors(evidence: Evidence, one: Parameter) -> Span | None:
    frames = [span for span in evidence.stack(one.born).frames[::-1] if span.function not in ("__init__", "<listcomp>")]
    return evidence.assignment_of(one.name, frames) or next(iter(frames), None)


def _tell(evidence: Evidence, reason: Reason, parameters: set[ParameterId], optimizer: int) -> Finding:
    record = evidence.record
    first = record.parameters[min(parameters)]
    originals = {one for index in parameters if (one := record.parameters[index].alias_of) is not None}
    holders = [record.parameters[index].unregistered for index in sorted(parameters)]
    owners = list(dict.fromkeys(holders)) if all(holders) else evidence.owners(originals or parameters)
    if reason.idle and not originals and first.name in {record.parameters[one].name for one in reason.idle}:
        owners = evidence.owners(parameters | reason.idle)
    call = next(iter(evidence.kept_calls), None)
    graph = evidence.graph(call)
    leaves = [index for index, node in enumerate(graph.nodes) if node.parameter in parameters] if graph else []
    stepped = evidence.site(record.optimizers[optimizer].stepped, "this step does not change it", "stepped")
    why = verb(owners, reason.why, _OF_SEVERAL.get(reason.why, reason.why))
    return Finding(
        "not-optimized",
        reason.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: {why}",
        reason.cause,
        some(stepped),
        gather(
            owners[:3],
            evidence.source.names_in(reason.cause.span if reason.cause else None),
            evidence.owners(reason.idle),
        ),
        reason.advice,
        (f"{counted(len(parameters), 'tensor')} got gradients that nothing applied or read",),
        count=first.gradients,
        parameters=tuple(sorted(parameters | reason.idle)),
        excerpt=evidence.excerpt(call, *(Highlight(index, "origin", "in no optimizer") for index in leaves[:6]))
        if leaves
        else None,
    )
