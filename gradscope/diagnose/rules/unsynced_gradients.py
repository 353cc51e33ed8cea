"""Under DistributedDataParallel, parameters that are stepped with gradients that the ranks never averaged."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Inference, Site
from gradscope.record.graph import ParameterId
from gradscope.record.keys import ParameterKey
from gradscope.record.places import Span
from gradscope.record.replicas import Wrapper
from gradscope.remedies import Remedy
from gradscope.remedies.updates import CallWrapper
from gradscope.source.files import called_name, span_of
from gradscope.source.syntax import text

_IGNORED = Excuse("dismissed", "DistributedDataParallel is told to ignore these parameters")
_EXCHANGED = Excuse("dismissed", "the script exchanges these weights between the ranks itself, as local SGD does")
_AGREE_AGAIN = Excuse("dismissed", "the replicas agree again after they have differed, as in local SGD")
_SHARD = Excuse("dismissed", "each rank holds other values from the start, and the script treats them as a shard")
_MAY_BE_SHARD = Excuse("note", "it may be a shard: this torch does not show whether a Function calls a collective")
_UNOBSERVED = Excuse("note", "the script may average the weights in iterations that --sample did not observe")
_WRITTEN = Excuse("note", "the script also writes to these weights directly, and may average them")
_UNKNOWN = Excuse("note", "the wrapper did run, so a hook or the script may make the gradients differ on purpose")

Reason = Literal["bypassed", "no-sync", "unfrozen", "added", "outside", "assigned", "ignored", "unknown"]


@dataclass(frozen=True)
class Divergence:
    reason: Reason
    wrapper: Wrapper
    step: int  # the first after which the replicas were seen to differ
    cause: Site | None


@dataclass
class _Comparison:
    """One parameter against its replicas, at each step for which there are checksums."""

    weights_differ: dict[int, bool]
    gradients_differ: bool = False
    starts_differently: bool = False


def _detect(evidence: Evidence) -> Iterator[Suspicion[Divergence]]:
    record = evidence.record
    groups: dict[tuple[Reason, int, str], dict[ParameterId, _Comparison]] = {}
    for index, comparison in _comparisons(evidence).items():
        if not comparison.weights_differ[max(comparison.weights_differ)]:
            continue
        reason, wrapper_index = _reason(evidence, index)
        if comparison.gradients_differ:
            owner = record.parameters[index].name.rpartition(".")[0] if reason == "outside" else ""
            groups.setdefault((reason, wrapper_index, owner), {})[index] = comparison
    for (reason, wrapper_index, _), comparisons in groups.items():
        wrapper, parameters = record.replication.wrappers[wrapper_index], set(comparisons)
        step = min(at for one in comparisons.values() for at, differs in one.weights_differ.items() if differs)
        cause = _cause(evidence, reason, wrapper, min(parameters))
        is_local = reason in ("outside", "added") and any(one.starts_differently for one in comparisons.values())
        excuses = excuses_that_hold(
            (_IGNORED, reason == "ignored"),
            (_EXCHANGED, parameters <= _exchanged(evidence)),
            (_AGREE_AGAIN, all(map(_agrees_again, comparisons.values()))),
            (_SHARD, is_local and _is_shard(evidence, parameters)),
            (_MAY_BE_SHARD, is_local and record.replication.hides_collectives and _has_custom_function(evidence)),
            (_UNOBSERVED, reason == "no-sync" and record.has_gap("quiet-iterations")),
            (_WRITTEN, all(_may_be_averaged_by_hand(evidence, at) for at in parameters)),
            (_UNKNOWN, reason == "unknown"),
        )
        steps = max(record.optimizers[at].steps for index in parameters for at in record.parameters[index].optimizers)
        seen = {"bypassed": wrapper.steps_without_forward, "no-sync": wrapper.steps_under_no_sync}.get(reason)
        seen = seen or min(steps, max(record.parameters[at].gradients for at in parameters))
        details = Divergence(reason, wrapper, step, cause)
        yield Suspicion(details, cause.span if cause else None, parameters, seen, max(steps, seen), excuses=excuses)


def _comparisons(evidence: Evidence) -> dict[ParameterId, _Comparison]:
    replication = evidence.record.replication
    found: dict[ParameterId, _Comparison] = {}
    for peer in evidence.peers:
        rank, theirs = peer.record.process.rank, peer.record.replication
        if rank == evidence.record.process.rank or not theirs.wrappers:
            continue
        twins: dict[ParameterKey, ParameterId] = {key: index for index, key in enumerate(peer.parameter_keys)}
        their_checksums = {(checksums.optimizer, checksums.step): checksums for checksums in theirs.checksums}
        for own in replication.checksums:
            other = their_checksums.get((own.optimizer, own.step))
            for index, checksum in own.weights.items():
                twin = twins.get(evidence.parameter_keys[index], -1)
                if other is None or twin not in other.weights or rank not in _wrapper_of(evidence, index)[1].ranks:
                    continue
                comparison = found.setdefault(index, _Comparison({}))
                differs = checksum != other.weights[twin]
                comparison.weights_differ[own.step] = differs or comparison.weights_differ.get(own.step, False)
                comparison.gradients_differ |= own.gradients.get(index) != other.gradients.get(twin)
                comparison.starts_differently |= replication.initial.get(index) != theirs.initial.get(twin)
    return found


def _agrees_again(comparison: _Comparison) -> bool:
    course = [differs for _, differs in sorted(comparison.weights_differ.items())]
    return not all(course[course.index(True) :])


def _wrapper_of(evidence: Evidence, parameter: ParameterId) -> tuple[int, Wrapper]:
    """The latest wrapper that held a parameter, or else the latest of all."""
    wrappers = list(enumerate(evidence.record.replication.wrappers))
    holding = [pair for pair in wrappers if any(parameter in part for part in _parts(pair[1]))]
    return (holding or wrappers)[-1]


def _parts(wrapper: Wrapper) -> tuple[set[ParameterId], ...]:
    return wrapper.averaged, wrapper.frozen, wrapper.ignored


def _reason(evidence: Evidence, parameter: ParameterId) -> tuple[Reason, int]:
    index, wrapper = _wrapper_of(evidence, parameter)
    facts = evidence.record.parameters[parameter]
    if parameter in wrapper.ignored:
        return "ignored", index
    if parameter in wrapper.frozen:
        return "unfrozen", index
    if parameter not in wrapper.averaged:
        models = {evidence.record.parameters[at].model for part in _parts(wrapper) for at in part} - {""}
        is_inside = facts.model in models or any(facts.other_name.startswith(f"{model}.") for model in models)
        return ("added" if is_inside and facts.born_order > wrapper.born_order else "outside"), index
    if wrapper.steps_under_no_sync > wrapper.steps_without_forward:
        return "no-sync", index
    if wrapper.steps_without_forward:
        return "bypassed", index
    if facts.differentiated:
        return "assigned", index
    return "unknown", index


def _exchanged(evidence: Evidence) -> set[ParameterId]:
    """The weights that a collective was given, or that one of torch's model averagers wrote to."""
    found = set(evidence.record.replication.exchanged)
    for write in evidence.record.writes_after_steps:
        if evidence.stack(write.stack).library.startswith("torch.distributed"):
            found |= write.parameters
    return found


def _is_shard(evidence: Evidence, parameters: set[ParameterId]) -> bool:
    """Whether activations cross between the ranks, or the tensor is made from the rank or their number."""
    if evidence.record.replication.exchanges_activations:
        return True
    for index in parameters:
        frames = evidence.stack(evidence.record.parameters[index].born).frames
        for span in frames:
            node = evidence.source.statement_at(span)
            is_launch = span is not frames[-1] and span.function == "<module>" and len(frames) > 2
            if node is not None and not is_launch and re.search(r"(?i)world|(?<![a-z])rank\b", _without_devices(node)):
                return True
    return False


def _has_custom_function(evidence: Evidence) -> bool:
    """Whether the loss passes through one, other than that which the wrapper may put on its outputs."""
    nodes = (node for _, graph in evidence.kept_graphs for node in graph.nodes)
    return any("function" in evidence.stack(node.stack).within and "DDPSink" not in node.op for node in nodes)


def _without_devices(statement: ast.stmt) -> str:
    """The code of a statement, less the places where a rank only names a device."""
    return re.sub(r"\.(to|cuda)\([^)]*\)|device(_ids)?=[^,)]*", "", text(statement))


def _may_be_averaged_by_hand(evidence: Evidence, parameter: ParameterId) -> bool:
    for write in evidence.record.writes_after_steps:
        statement = evidence.source.statement_at(evidence.span(write.stack))
        is_constraint = statement is not None and "clamp" in text(statement) and not evidence.stack(write.stack).library
        if parameter in write.parameters and not is_constraint:
            return True
    return False


def _cause(evidence: Evidence, reason: Reason, wrapper: Wrapper, parameter: ParameterId) -> Site | None:
    facts = evidence.record.parameters[parameter]
    if reason == "no-sync":
        return evidence.site(wrapper.no_sync or facts.used, "no forward pass of the step runs outside this", "switched")
    if reason == "bypassed":
        return evidence.site(
            facts.used, "this calls the model without its wrapper", "used", span=_call(evidence, wrapper)
        )
    if reason == "unfrozen" and facts.unfrozen is not None:
        return evidence.site(facts.unfrozen, "the parameters are unfrozen here, after they were wrapped", "switched")
    if reason in ("added", "outside"):
        owner = evidence.owners([parameter])[0]
        label = "this is added after the model was wrapped" if reason == "added" else "this is in no wrapper"
        return evidence.site(facts.born, label, "made", span=_creation(evidence, wrapper, parameter, owner))
    if reason == "assigned":
        calls = [call.first.stack for call in evidence.record.calls if call.first.kind == "grad"]
        return evidence.site(calls[0], "autograd.grad returns this rank's gradients only", "backward")
    return _wrapping(evidence, wrapper)


def _creation(evidence: Evidence, wrapper: Wrapper, parameter: ParameterId, owner: str) -> Span | None:
    """The line that makes a parameter's module, in the function that makes the wrapper if it is there."""
    wrapping = evidence.span(wrapper.born)
    for span in evidence.stack(evidence.record.parameters[parameter].born).frames[::-1]:
        if wrapping and (span.file, span.function) == (wrapping.file, wrapping.function):
            return span
    return evidence.creation_of(parameter, owner)


def _call(evidence: Evidence, wrapper: Wrapper) -> Span | None:
    """The line at which the loss's graph enters the wrapped model from outside."""
    parameters = evidence.record.parameters
    stacks = [
        node.stack
        for _, graph in reversed(evidence.kept_graphs)
        for node in graph.nodes
        if any(graph.nodes[child].parameter in wrapper.averaged for child in node.inputs)
    ]
    stacks += [used for at in sorted(wrapper.averaged) if (used := parameters[at].used) is not None]
    for stack in stacks:
        for span in evidence.stack(stack).frames:
            call = evidence.source.node_at(span)
            if isinstance(call, ast.Call) and ("module" in text(call.func).split(".")):
                return span_of(call, span)
    for stack in stacks[:1]:
        frames = evidence.stack(stack).frames
        outside = [span for depth, span in enumerate(frames) if not evidence.is_in_module_call(stack, depth)]
        return next(reversed(outside), None)
    return None


def _wrapping(evidence: Evidence, wrapper: Wrapper) -> Site | None:
    return evidence.site(wrapper.born, "the wrapper averages only the parameters that are trainable now", "made")


def _describe(evidence: Evidence, verdict: Verdict[Divergence]) -> Finding:
    divergence, owners = verdict.details, evidence.owners(verdict.parameters)
    binding = evidence.binding(divergence.wrapper.born)
    wrapper = binding.target if binding else ""
    wordings: dict[Reason, tuple[str, Remedy | str]] = {
        "bypassed": ("the forward pass bypasses DistributedDataParallel", CallWrapper(wrapper)),
        "no-sync": (
            "every micro-batch of the step runs under no_sync()",
            "run the forward pass and the backward call of each step's last micro-batch outside no_sync()",
        ),
        "unfrozen": (
            "they were frozen when the model was wrapped",
            "wrap the model in a new DistributedDataParallel after unfreezing, or unfreeze before wrapping",
        ),
        "added": ("they were added after the model was wrapped", "add them first, and then wrap the model"),
        "outside": (
            "they are outside DistributedDataParallel",
            "wrap their module in DistributedDataParallel too, or make it part of the wrapped model",
        ),
        "assigned": ("autograd.grad bypasses the averaging", "use backward(), or all-reduce the gradients yourself"),
    }
    why, remedy = wordings.get(
        divergence.reason, ("the cause is not known", Inference("all-reduce whatever changes .grad"))
    )
    cause, sites = divergence.cause, some()
    if divergence.reason in ("unfrozen", "added", "outside") and cause != _wrapping(evidence, divergence.wrapper):
        sites = some(_wrapping(evidence, divergence.wrapper))
    spelled = evidence.source.names_in(cause.span if cause else None)[:3]
    call = called_name(evidence.source.node_at(cause.span if cause else None))
    example = evidence.parameter_name(min(verdict.parameters))
    return Finding(
        verdict.code,
        verdict.severity,
        f"the gradients of {listed(owners)} are not averaged across ranks: {why}",
        cause,
        sites,
        gather(owners[:3], "no_sync" if divergence.reason == "no-sync" else call, spelled, wrapper, example),
        remedy,
        (f"after step {divergence.step:,}, {verb(owners, 'its', 'their')} weights differ between the ranks",),
    )


RULES = (
    Rule(
        "unsynced-gradients",
        "unsynced-gradients",
        "gradients that are not averaged across ranks",
        "gradient averaging",
        _detect,
        _describe,
        unit="step",
        follows_from=("nonfinite",),
        applies=lambda evidence: bool(evidence.record.replication.wrappers and evidence.peers),
    ),
)
