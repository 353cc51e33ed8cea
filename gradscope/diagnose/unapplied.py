"""Why no optimizer applies the gradients that a parameter gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradscope.diagnose.conversions import converted_attribute
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.mistaken_steps import mistaken_step
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span
from gradscope.record.training import Parameter

Way = Literal[
    "gathered", "detached-alias", "unregistered", "converted", "input", "no-step", "other-step", "rebound", "late",
    "other-copy", "left-out",
]  # fmt: skip


@dataclass(frozen=True)
class Unapplied:
    """Why no optimizer applies a parameter's gradients."""

    way: Way
    optimizer: int  # that should
    span: Span | None  # the line to change
    originals: frozenset[ParameterId] = frozenset()  # what an optimizer holds in the parameter's place


def why_unapplied(evidence: Evidence, index: ParameterId, idle: set[ParameterId]) -> Unapplied:
    """`idle` are the parameters that an optimizer holds and that training never runs."""
    record, stepping = evidence.record, evidence.stepping_optimizers
    parameter = record.parameters[index]
    for copy, other in enumerate(record.parameters):
        if other.gathered_from == index and not parameter.optimizers:
            span = evidence.span(record.optimizers[other.optimizers[0]].born)
            return Unapplied("gathered", other.optimizers[0], span, frozenset({copy}))
    originals = _originals_of(evidence, parameter, idle)
    if originals:
        optimizer = record.parameters[min(originals)].optimizers[0]
    else:  # not the optimizer of a later training
        earlier = [at for at in stepping if record.optimizers[at].born_order <= parameter.used_order]
        optimizer = (earlier or stepping)[-1]
    if parameter.alias_of is not None:
        events = [event for history in evidence.histories[index] for event in history.events]
        span = evidence.span(events[0].stack if events else parameter.born)
        return Unapplied("detached-alias", optimizer, span, frozenset({parameter.alias_of}))
    if parameter.unregistered and parameter.instances == 1:
        store = evidence.store(parameter.born, [parameter.unregistered])
        return Unapplied("unregistered", optimizer, store.span if store else evidence.span(parameter.born))
    if not parameter.name and not parameter.optimizers and converted_attribute(evidence, parameter):
        return Unapplied("converted", optimizer, evidence.span(parameter.born))
    if not parameter.declared and not originals:
        return Unapplied("input", optimizer, evidence.span(parameter.born))
    if parameter.optimizers:
        unused = parameter.optimizers[0]
        if step := mistaken_step(evidence, unused):
            return Unapplied("other-step", unused, evidence.span(step.stack))
        created = evidence.stack(record.optimizers[unused].born)
        span = evidence.assignment_of(evidence.optimizer_name(unused), created.frames)
        return Unapplied("no-step", unused, span or created.span)
    is_late = parameter.born_order > record.optimizers[optimizer].born_order
    if is_late and (originals or parameter.instances > 1 or _model_is_optimized(evidence, parameter)):
        replaced = {at for at in idle if _is_replaced_by(record.parameters[at], parameter)}
        span = _late_creation(evidence, parameter, optimizer)
        if any(_has_taken_over(evidence, parameter, original) for original in originals):
            return Unapplied("rebound", optimizer, span, originals | replaced)
        return Unapplied("late", optimizer, span, originals | replaced)
    way: Way = "other-copy" if originals else "left-out"
    return Unapplied(way, optimizer, evidence.span(record.optimizers[optimizer].born), originals)


def _originals_of(evidence: Evidence, parameter: Parameter, idle: set[ParameterId]) -> frozenset[ParameterId]:
    """The parameters that an optimizer holds in the place of this one."""
    originals = set()
    for index, other in enumerate(evidence.record.parameters):
        replaced = other.name == parameter.name != "" and _is_abandoned(evidence, other)
        if replaced or _has_taken_over(evidence, parameter, index) or (index in idle and are_twins(parameter, other)):
            originals.add(index)
    return frozenset(originals)


def _is_abandoned(evidence: Evidence, parameter: Parameter) -> bool:
    optimizers = evidence.record.optimizers
    return any(optimizers[index].empty_steps > max(parameter.gradients, 1) for index in parameter.optimizers)


def _has_taken_over(evidence: Evidence, new: Parameter, index: ParameterId) -> bool:
    """Whether a new leaf gets the gradients in place of an older one, whose optimizer goes on stepping."""
    old = evidence.record.parameters[index]
    if new.optimizers or not 0 < old.last_filled < new.used_order < old.last_stepped:
        return False
    has_its_name = new.name == old.name != ""
    enters_at_its_line = new.used == old.used
    has_its_values = any(index in evidence.record.cuts[cut].sources for cut in new.cuts)
    return has_its_name + enters_at_its_line + has_its_values >= 2  # each alone can be chance


def are_twins(used: Parameter, idle: Parameter) -> bool:
    """Whether two parameters have the same place in the same model, or in copies of it."""
    same_place = used.name.removeprefix(used.model) == idle.name.removeprefix(idle.model)
    return (used.name == idle.name and bool(used.name)) or (same_place and used.shape == idle.shape)


def _is_replaced_by(old: Parameter, new: Parameter) -> bool:
    """Whether the old parameter's layer has left the model, or lies on one path with the new one's.

    Or both took their values from one place, and the optimizer was given the wrong one.
    """
    if set(old.cuts) & set(new.cuts):
        return True
    old_layer, new_layer = old.name.rpartition(".")[0] + ".", new.name.rpartition(".")[0] + "."
    return not old.name or new_layer.startswith(old_layer) or old_layer.startswith(new_layer)


def _model_is_optimized(evidence: Evidence, parameter: Parameter) -> bool:
    others = evidence.record.parameters
    return bool(parameter.model) and any(other.optimizers and other.model == parameter.model for other in others)


def _late_creation(evidence: Evidence, parameter: Parameter, optimizer: int) -> Span | None:
    """The line that adds a parameter: the one beside the optimizer's, unless training is under way by then."""
    created, optimizer_frames = (
        evidence.stack(parameter.born),
        evidence.stack(evidence.record.optimizers[optimizer].born).frames,
    )
    frames = [span for span in created.frames if span.function not in ("__init__", "<listcomp>")]
    trained_before = any(call.order < parameter.born_order for call in evidence.record.calls)
    in_training = set(evidence.loops(parameter.born)) & set(
        evidence.loops(evidence.record.optimizers[optimizer].stepped)
    )
    if not (trained_before or in_training or created.module or parameter.instances > 1):
        stepped = evidence.stack(evidence.record.optimizers[optimizer].stepped).frames
        for span in frames:
            if span not in optimizer_frames and span not in stepped:
                return span
    return evidence.assignment_of(parameter.name, frames[::-1]) or next(reversed(frames), created.span)
