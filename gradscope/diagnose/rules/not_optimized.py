"""Gradients go to tensors that no optimizer holds, or an optimizer holds tensors that get none."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose.conversions import converted_attribute
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import HOOKED, KEPT_FIXED, LIBRARY_PART, MOVED, WRITTEN_BY_HAND
from gradscope.diagnose.followers import follows_another_model
from gradscope.diagnose.mistaken_steps import mistaken_step, only_backward_for
from gradscope.diagnose.phrases import listed, named, verb
from gradscope.diagnose.starvation import without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.diagnose.unapplied import Unapplied, Way, are_twins, why_unapplied
from gradscope.diagnose.uses import any_use
from gradscope.findings import Finding, GraphExcerpt, Highlight, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Parameter
from gradscope.remedies import Remedy
from gradscope.remedies.gradients import AddStep, RegisterModules, StepOwnOptimizer
from gradscope.remedies.optimizers import (
    AssignToParameters,
    MakeOptimizerLater,
    OptimizeRunningModel,
    WrapParameterLast,
)
from gradscope.source.files import targets_of

TOPIC = "optimizer coverage"

_READ = Excuse("dismissed", "the script reads the gradients, and may apply them itself")
_INPUT = Excuse("dismissed", "the tensor is not an nn.Parameter, and inputs often require grad")
_WRAPS_COMPUTED = Excuse("dismissed", "nn.Parameter wraps a value that trained weights compute, which is graph-cut")
_NEVER_CLEARED = Excuse("note", "the optimizer never clears the gradients either, so it may not be meant to run yet")
_FOLLOWER = Excuse("note", "the script copies another model's weights into it, as for a target network")
_NO_MODULE_TRAINS = Excuse("note", "the optimizers hold only tensors outside any module, as when an input is optimized")
_STAND_IN = Excuse("dismissed", "the parameters stand in for the optimizer's only for a while, as for an evaluation")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    tensor = next((operand for operand in failure.operands if not operand.leaf), None)
    if tensor is None or not failure.op.endswith("add_param_group"):
        return None
    name = evidence.tensor_name(tensor, failure.stack)
    given = evidence.site(failure.stack, "an optimizer can hold only leaf tensors", "optimizer")
    made = evidence.site(tensor.made, "this operation makes it a non-leaf tensor", "made")
    return Finding(
        "not-optimized",
        "error",
        f"{named(name)} is not a leaf tensor, so an optimizer cannot hold it",
        made or given,
        some(given if made else None),
        gather(name, evidence.names_at(tensor.made)),
        "scale, cast and move the tensor first, and call requires_grad_() or nn.Parameter last",
    )


def _suspicions(evidence: Evidence, left_out: bool) -> Iterator[Suspicion[Unapplied]]:
    """Parameters that get gradients and that no step applies, grouped by the reason."""
    record = evidence.record
    idle = {index for index in without_gradient(evidence) if not evidence.ran_in_training(index)}
    groups: dict[tuple[Unapplied, tuple[Excuse, ...]], dict[ParameterId, frozenset[ParameterId]]] = {}
    for index, status in enumerate(evidence.statuses):
        parameter = status.facts
        if status.stepped or parameter.differentiated or not parameter.gradients:
            continue
        unapplied = why_unapplied(evidence, index, idle)
        if (unapplied.way == "left-out") == left_out:
            group = replace(unapplied, originals=frozenset()), _excuses(evidence, index, unapplied)
            groups.setdefault(group, {})[index] = unapplied.originals
    for (unapplied, excuses), members in groups.items():
        originals = frozenset().union(*members.values())
        optimizer = record.optimizers[unapplied.optimizer]
        if optimizer.steps and optimizer.empty_steps == optimizer.steps:
            originals |= evidence.held_by(unapplied.optimizer)
        seen = max(record.parameters[index].gradients for index in members)
        details = replace(unapplied, originals=originals)
        explains = set(originals)
        if unapplied.way == "other-step" and (step := mistaken_step(evidence, unapplied.optimizer)):
            explains |= evidence.held_by(step.optimizer or 0)  # which is stepped twice on one zero_grad
        yield Suspicion(details, unapplied.span, set(members), seen, excuses=excuses, explains=explains)


def _excuses(evidence: Evidence, index: ParameterId, unapplied: Unapplied) -> tuple[Excuse, ...]:
    parameter, histories = evidence.record.parameters[index], evidence.histories[index]
    clearings = sum(history.counts[index] for history in histories if history.events[-1].kind == "clear")
    once = Excuse("dismissed", "the parameters got a gradient only once")
    return tuple(
        excuses_that_hold(
            (_READ, _has_own_reader(evidence, index)),
            (_INPUT, unapplied.way == "input"),
            (_FOLLOWER, unapplied.way == "left-out" and follows_another_model(evidence, parameter)),
            (_NO_MODULE_TRAINS, unapplied.way == "left-out" and parameter.model and not _trains_module(evidence)),
            (_STAND_IN, unapplied.way == "late" and _stands_in(evidence, parameter)),
            (once, parameter.gradients < min(2, evidence.record.observed_iterations)),
            (_WRAPS_COMPUTED, unapplied.way in ("late", "rebound") and _wraps_computed_value(evidence, parameter)),
            (_NEVER_CLEARED, unapplied.way in ("no-step", "other-step") and clearings < 2),
        )
    )


def _has_own_reader(evidence: Evidence, index: ParameterId) -> bool:
    """Whether the script uses a gradient, other than in a line that also logs or clips the stepped ones."""
    stepped = {
        event
        for history in evidence.record.histories
        if any(evidence.statuses[other].stepped for other in history.counts)
        for event in history.events
        if evidence.record.parameters[index].declared
    }
    return any(any_use(evidence, set(history.events) - stepped) for history in evidence.histories[index])


def _trains_module(evidence: Evidence) -> bool:
    return any(parameter.optimizers and parameter.model for parameter in evidence.record.parameters)


def _stands_in(evidence: Evidence, parameter: Parameter) -> bool:
    """Whether the optimizer's parameter of the same name was trained before this one was used, and after it too."""
    return any(
        other.name == parameter.name != "" and other.used_order < parameter.used_order < other.last_filled
        for other in evidence.record.parameters
        if other.optimizers and other.used is not None and other.instances == 1
    )


def _wraps_computed_value(evidence: Evidence, parameter: Parameter) -> bool:
    """Whether each forward pass makes the parameter anew, from weights that get no gradient as a result."""
    unfed = without_gradient(evidence)
    return any(
        cut.kind == "parameter" and cut.stack == parameter.born and cut.sources & unfed and cut.iteration > 1
        for cut in evidence.record.cuts
        if cut.count > 2 and _is_part_of_forward(evidence, cut.stack)
    )


def _is_part_of_forward(evidence: Evidence, stack: StackId) -> bool:
    """Whether a line runs in a module's call or binds a local name, rather than replacing a module's weight."""
    targets = targets_of(evidence.source.statement_at(evidence.span(stack)))
    return bool(evidence.stack(stack).module) or all(isinstance(target, ast.Name) for target in targets)


@dataclass(frozen=True)
class _Wording:
    of_one: str
    of_several: str
    cause: Site | None
    remedy: Remedy | str


def _word_gathered(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, born = evidence.optimizer_name(unapplied.optimizer), evidence.record.optimizers[unapplied.optimizer].born
    why = f"`{name}` holds FSDP's temporary full copies, and the gradients go to the shards"
    cause = evidence.site(born, "a forward pass without backward has left the model unsharded here", "optimizer")
    remedy = (
        f"call {first.model or 'model'}.reshard() before this line, or create `{name}` before the first forward pass"
    )
    return _Wording(why, why, cause, remedy)


def _word_detached_alias(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    why = "the gradients are assigned to detached aliases of the parameters"
    cause = evidence.site(None, "this tensor is not the one that the optimizer holds", "stored", None, unapplied.span)
    return _Wording(why, why, cause, AssignToParameters(""))


def _word_unregistered(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    remedy: Remedy | str = RegisterModules(first.unregistered)
    kind = "container"
    if first.unregistered == first.name:
        kind, remedy = "tensor", WrapParameterLast(first.name)
    label = f"`{first.unregistered}` is a plain {kind}, which .parameters() does not see"
    cause = evidence.site(first.born, label, "stored", None, unapplied.span)
    return _Wording("it is not registered with its module", "they are not registered with their module", cause, remedy)


def _word_converted(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name = converted_attribute(evidence, first)
    label = f"`{name}` is computed from this Parameter, and .parameters() sees neither"
    why = "is not registered with its module"
    return _Wording(f"it {why}", f"each {why}", evidence.site(first.born, label, "stored"), WrapParameterLast(name))


def _word_no_step(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, born = evidence.optimizer_name(unapplied.optimizer), evidence.record.optimizers[unapplied.optimizer].born
    cause = evidence.site(born, f"`{name}` is created here, and never steps", "optimizer", None, unapplied.span)
    why = f"`{name}` never steps"
    return _Wording(why, why, cause, AddStep(name, only_backward_for(evidence, unapplied.optimizer)))


def _word_other_step(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, step = evidence.optimizer_name(unapplied.optimizer), mistaken_step(evidence, unapplied.optimizer)
    assert step is not None and step.optimizer is not None
    other = evidence.optimizer_name(step.optimizer)
    cause = evidence.site(step.stack, f"this steps `{other}`, after a backward call for `{name}`", "stepped")
    why = f"`{name}` never steps"
    return _Wording(why, why, cause, StepOwnOptimizer(name, other))


def _word_rebound(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name = evidence.optimizer_name(unapplied.optimizer)
    label = f"this makes a new tensor, and `{name}` keeps the old one"
    remedy = f"create `{name}` again after this line"
    if any(evidence.record.parameters[index].shape == first.shape for index in unapplied.originals):
        remedy = f"write the new values into the old tensor, with copy_() under torch.no_grad(); or {remedy}"
    return _Wording(
        "the optimizer holds the tensor that it replaced",
        "the optimizer holds the tensors that they replaced",
        evidence.site(first.born, label, "born", None, unapplied.span),
        remedy,
    )


def _word_late(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, optimizer = evidence.optimizer_name(unapplied.optimizer), evidence.record.optimizers[unapplied.optimizer]
    label = f"created here, after `{name}` took the model's parameters"
    remedy: Remedy | str = MakeOptimizerLater(
        name, evidence.stack(optimizer.born).frames, evidence.stack(first.born).frames
    )
    if first.instances > 2 and evidence.stack(first.born).module:
        remedy = "create it once, in __init__: each forward pass now gets new weights"
    elif set(evidence.loops(first.born)) & set(evidence.loops(optimizer.stepped)) - set(evidence.loops(optimizer.born)):
        remedy = (
            f"to change a weight's values, use copy_() under torch.no_grad(); or create `{name}` again after this line"
        )
    cause = evidence.site(first.born, label, "born", None, unapplied.span)
    return _Wording("it was created after the optimizer", "they were created after the optimizer", cause, remedy)


def _word_other_copy(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, born = evidence.optimizer_name(unapplied.optimizer), evidence.record.optimizers[unapplied.optimizer].born
    label = f"`{name}` is given {listed(evidence.owners(unapplied.originals))}, which the loss does not use"
    why, remedy = "the optimizer holds another copy", OptimizeRunningModel(first.model)
    return _Wording(why, why, evidence.site(born, label, "optimizer"), remedy)


def _word_left_out(evidence: Evidence, unapplied: Unapplied, first: Parameter) -> _Wording:
    name, born = evidence.optimizer_name(unapplied.optimizer), evidence.record.optimizers[unapplied.optimizer].born
    cause = evidence.site(born, f"`{name}` is created here, without these parameters", "optimizer")
    remedy = f"add the parameters to `{name}`; if they should stay fixed, freeze them with requires_grad_(False)"
    if follows_another_model(evidence, first):
        remedy = "if this model only gives targets, run it under torch.no_grad(), which also saves its backward pass"
    return _Wording("no optimizer holds it", "no optimizer holds them", cause, remedy)


_WORDINGS: dict[Way, Callable[[Evidence, Unapplied, Parameter], _Wording]] = {
    "gathered": _word_gathered,
    "detached-alias": _word_detached_alias,
    "unregistered": _word_unregistered,
    "converted": _word_converted,
    "no-step": _word_no_step,
    "other-step": _word_other_step,
    "rebound": _word_rebound,
    "late": _word_late,
    "other-copy": _word_other_copy,
    "left-out": _word_left_out,
}


def _describe(evidence: Evidence, verdict: Verdict[Unapplied]) -> Finding:
    unapplied, record = verdict.details, evidence.record
    wording = _WORDINGS[unapplied.way](evidence, unapplied, record.parameters[min(verdict.parameters)])
    owners = _owners(evidence, verdict)
    step = record.optimizers[unapplied.optimizer].stepped
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: {verb(owners, wording.of_one, wording.of_several)}",
        wording.cause,
        some(evidence.site(step, f"this step does not change {verb(owners, 'it', 'them')}", "stepped")),
        gather(owners[:3], evidence.source.names_in(unapplied.span), evidence.owners(unapplied.originals)),
        wording.remedy,
        (f"nothing applied or read the gradients of {counted(len(verdict.parameters), 'tensor')}",),
        excerpt=_excerpt(evidence, verdict.parameters),
    )


def _owners(evidence: Evidence, verdict: Verdict[Unapplied]) -> list[str]:
    parameters, unapplied = evidence.record.parameters, verdict.details
    if unapplied.way == "detached-alias":
        return evidence.owners(unapplied.originals)
    if unapplied.way == "unregistered":
        return list(dict.fromkeys(parameters[index].unregistered for index in sorted(verdict.parameters)))
    names = {parameters[index].name for index in verdict.parameters}
    namesakes = {index for index in unapplied.originals if parameters[index].name in names}
    return evidence.owners(verdict.parameters | namesakes)


def _excerpt(evidence: Evidence, parameters: frozenset[ParameterId]) -> GraphExcerpt | None:
    for call in evidence.kept_calls:
        nodes = graph.nodes if (graph := evidence.graph(call)) else []
        if leaves := [index for index, node in enumerate(nodes) if node.parameter in parameters]:
            return evidence.excerpt(call, *(Highlight(index, "origin", "in no optimizer") for index in leaves[:6]))
    return None


def _detect_copies(evidence: Evidence) -> Iterator[Suspicion[ParameterId]]:
    """Each iteration trains a fresh deep copy, as in meta-learning, and then steps the original's optimizer."""
    record = evidence.record
    copies = [
        index
        for index, parameter in enumerate(record.parameters)
        if parameter.gradients and parameter.instances > 1 and "copying" in evidence.stack(parameter.born).within
    ]
    pairs = [
        (original, copy)
        for original in sorted(without_gradient(evidence))
        for copy in copies
        if not evidence.ran_in_training(original) and are_twins(record.parameters[copy], record.parameters[original])
    ]
    if not pairs:
        return
    original, copy = pairs[0]
    optimizer = record.optimizers[record.parameters[original].optimizers[0]]
    if optimizer.empty_steps == optimizer.steps:
        span = evidence.span(record.parameters[copy].born)
        yield Suspicion(copy, span, {original for original, _ in pairs}, optimizer.steps, optimizer.steps)


def _describe_copies(evidence: Evidence, verdict: Verdict[ParameterId]) -> Finding:
    record, owners = evidence.record, evidence.owners(verdict.parameters)
    copy, optimizer = record.parameters[verdict.details], record.parameters[min(verdict.parameters)].optimizers[0]
    name = evidence.optimizer_name(optimizer)
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'is', 'are')} not updated: the gradients go to a deep copy",
        evidence.site(copy.born, "the copy has parameters of its own, with no link to the original", "born"),
        some(evidence.site(record.optimizers[optimizer].stepped, "this step has no gradient to apply", "stepped")),
        gather(owners[:3], copy.model, name),
        "run the model on adapted weights with torch.func.functional_call, so that gradients reach the original;"
        f" for a first-order method, add the copy's gradients to the original's .grad before {name}.step()",
    )


def _has_steps(evidence: Evidence) -> bool:
    return bool(evidence.stepping_optimizers)


_MISPLACED = Rule(
    "not-optimized",
    "misplaced",
    "parameters whose gradients no step applies",
    TOPIC,
    lambda evidence: _suspicions(evidence, left_out=False),
    _describe,
    unit="backward call",
    excuses=(HOOKED, MOVED),
    rests_on_absence=True,
    blinded_by=("gradient-events", "gradient-reads"),
    follows_from=("checkpoint", "shared-gradient"),
    applies=_has_steps,
)
RULES = (
    _MISPLACED,
    # With no sign of a mistake beyond their absence from the optimizer, they may be meant to stay fixed.
    replace(
        _MISPLACED,
        kind="left-out",
        suspects="parameters that are in no optimizer",
        detect=lambda evidence: _suspicions(evidence, left_out=True),
        excuses=(HOOKED, MOVED, *KEPT_FIXED, LIBRARY_PART, WRITTEN_BY_HAND),
        follows_from=(*_MISPLACED.follows_from, "follower-in-loss"),
    ),
    Rule(
        "not-optimized",
        "trains-copies",
        "a model whose gradients go to deep copies",
        TOPIC,
        _detect_copies,
        _describe_copies,
        unit="step",
        rests_on_absence=True,
        follows_from=("misplaced",),
        applies=_has_steps,
    ),
)
