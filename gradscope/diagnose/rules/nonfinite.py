"""The operation at which NaN or inf was born."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradscope.diagnose import domains, graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named
from gradscope.findings import Finding, Highlight, Severity
from gradscope.record.facts import CompiledOp, Failure, Nonfinite, Operand
from gradscope.record.graph import Graph
from gradscope.record.places import Span, StackId

SKIPS_THAT_NO_SCALE_EXPLAINS = 20
_CLEAN_THE_DATA = "clean the data before any arithmetic uses it: drop those rows, or use torch.nan_to_num"
_MASKS = ("masked_fill", "where", "add", "log_softmax")
_FRAGILE = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acos", "asin", "atanh", "atan2", "std", "norm", "pow"}
_OVERFLOWING = {"exp", "truediv", "div", "reciprocal", "softmax"}


@dataclass(frozen=True)
class Birth:
    node: int | None
    stack: StackId | None
    title: str
    label: str
    advice: str
    names: tuple[str, ...] = ()
    span: Span | None = None
    notes: tuple[str, ...] = ()


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    """The script's own anomaly mode raised."""
    graph = evidence.graph(failure.backward)
    if graph is None or failure.backward is None or failure.node is None or "returned nan" not in failure.message:
        return None
    fact = Nonfinite(failure.backward, "backward", failure.values, failure.node)
    return _tell(evidence, fact, graph, "error")


def find(evidence: Evidence) -> Iterator[Finding]:
    facts = [fact for fact in evidence.record.nonfinite if not _is_loss_scaling(evidence, fact)]
    fact = next((one for one in facts if one.backpropagated), facts[0] if facts else None)
    graph = evidence.graph(fact.backward) if fact else None
    if fact is not None and graph is not None:
        record = evidence.record
        went_on = any(one.steps for one in record.optimizers) and fact.backward.iteration < record.iterations
        withheld = (
            went_on and fact.streak < record.iterations - 1 and (bool(fact.parameters) or not fact.backpropagated)
        )
        ended = not fact.backpropagated and record.process.exit_status not in (0, None)
        unused = not fact.backpropagated and not ended and fact.count < 2
        yield _tell(evidence, fact, graph, "error" if fact.applied else "note" if withheld or unused else "warning")


def _is_loss_scaling(evidence: Evidence, fact: Nonfinite) -> bool:
    """A GradScaler finds its scale by overflowing, and skips those steps."""
    return fact.scaled and fact.phase == "backward" and not fact.applied and fact.streak < SKIPS_THAT_NO_SCALE_EXPLAINS


def _tell(evidence: Evidence, fact: Nonfinite, graph: Graph, severity: Severity) -> Finding:
    starts = graph.roots if fact.phase == "forward" or fact.node is None else (fact.node,)
    birth = _in_weights(evidence, fact) or _in_forward(evidence, fact, graph, starts)
    masked = birth is not None and not fact.weights and fact.phase == "backward"
    if birth is None:
        birth = _in_backward(evidence, fact, graph) if fact.phase == "backward" else _unseen(evidence, fact, graph)
    if birth.node is not None and graph.nodes[birth.node].op == "CompiledFunctionBackward":
        birth = _in_compiled_code(evidence, birth, fact.phase)
    notes = list(birth.notes)
    if masked:
        notes.append(
            "the loss is finite because the value is masked off later, but backward multiplies zero by it:"
            " make the input safe, not the result"
        )
    if fact.parameters:
        fate = "and an update has put it into the weights" if fact.applied else "but no update was seen to apply it"
        notes.append(f"it reached the gradients of {listed(evidence.owners(fact.parameters))}, {fate}")
    highlights = []
    if birth.node is not None:
        spread = (
            graphs.upstream(graph, [birth.node]) if fact.phase == "backward" else graphs.downstream(graph, [birth.node])
        )
        highlights = [
            Highlight(birth.node, "nonfinite", birth.label),
            *(Highlight(one, "spread") for one in sorted(spread - {birth.node})[:5000]),
        ]
    iteration = fact.backward.iteration
    what = "the loss is" if fact.phase == "forward" else "the loss is finite, and the gradients are"
    seen = evidence.site(fact.backward.stack, f"{what} NaN or inf here", "backward")
    cause = evidence.site(birth.stack, birth.label, "made", iteration, birth.span)
    return Finding(
        "nonfinite",
        severity,
        f"{birth.title} in iteration {iteration}",
        cause or seen,
        some(seen if cause else None),
        gather(
            birth.names, evidence.source.names_in(cause.span if cause else None), evidence.flow(birth.stack).names()
        ),
        birth.advice,
        tuple(notes),
        count=1 if fact.applied else fact.count,
        iteration=iteration,
        parameters=fact.parameters if severity != "note" else (),
        excerpt=evidence.excerpt(fact.backward, *highlights),
    )


def _in_forward(evidence: Evidence, fact: Nonfinite, graph: Graph, starts: tuple[int, ...]) -> Birth | None:
    """The earliest bad value from which no finite one separates the starts."""
    results = {one.source: one for operands in fact.operands.values() for one in operands if one.source is not None}
    suspects = graphs.upstream(graph, starts, lambda one: one not in results or domains.is_bad(results[one]))
    fallback = None
    for index in sorted(suspects, key=lambda one: (graph.nodes[one].order, -one)):
        node, operands = graph.nodes[index], fact.operands.get(index, [])
        op, result = graphs.spoken(node.op), results.get(index)
        given = next((one for one in operands if one.source is None and domains.is_bad(one)), None)
        marks = [evidence.record.cuts[mark] for mark in (*(given.cuts if given else ()), *node.cuts)]
        if mark := next((one for one in marks if one.kind == "nonfinite"), None):
            op = {"truediv": "div", "rdiv": "div", "itruediv": "div"}.get(mark.op.strip("_"), mark.op.strip("_"))
            return Birth(
                index,
                mark.stack,
                f"NaN or inf is born in `{op}`",
                "finite numbers go in, and NaN or inf comes out",
                domains.ADVICE.get(op, domains.GENERAL_ADVICE),
            )
        if given is not None and (given.nan or given.positive_inf or fallback is None):
            birth = _in_input(evidence, index, node.stack, given)
            if given.nan or given.positive_inf:
                return birth
            fallback = birth
        reason = domains.violation(op, operands)
        if reason is None and result is not None and domains.is_bad(result):
            reason = domains.outcome(op, result)
            if op in _MASKS and not result.nan:
                fallback = fallback or Birth(
                    index,
                    node.stack,
                    f"inf enters the loss from `{op}`",
                    "an infinite value is made here",
                    "mask with a large finite number, or keep the masked positions out of the loss",
                )
                continue
            if op in ("add", "sub", "rsub", "cat", "stack") and len(node.inputs) == 1:
                label = "one operand here is not finite; it has no history, so it is likely data"
                return Birth(index, node.stack, f"NaN or inf enters the graph at `{op}`", label, _CLEAN_THE_DATA)
        if reason is not None:
            return Birth(
                index,
                node.stack,
                f"NaN or inf is born in `{op}`",
                reason,
                domains.ADVICE.get(op, domains.GENERAL_ADVICE),
            )
    return fallback if fact.phase == "forward" else None


def _in_weights(evidence: Evidence, fact: Nonfinite) -> Birth | None:
    if not fact.weights:
        return None
    parameter, write = min(fact.weights.items(), key=lambda item: item[0])
    name = evidence.parameter_name(parameter)
    stack = write.stack if write else evidence.record.parameters[parameter].born
    advice = (
        "the gradients were finite, so look at the arithmetic of this update, such as a division by zero,"
        " or at the values loaded"
    )
    label = "last written here" if write else "made here"
    return Birth(None, stack, f"`{name}` already holds NaN or inf", label, advice, (name,))


def _in_input(evidence: Evidence, index: int, stack: StackId, operand: Operand) -> Birth:
    bad = operand.nan + operand.positive_inf + operand.negative_inf
    name, span = evidence.spoken_name(operand.names, stack, outermost=True)
    return Birth(
        index,
        stack,
        f"{named(name, 'an input')} already holds NaN or inf",
        f"{bad} of its {operand.elements} values are not finite when it enters here",
        _CLEAN_THE_DATA,
        gather(name, [one.text for one in operand.names][:3]),
        span,
        () if operand.made is None else (f"that tensor is made at {evidence.place(operand.made)}",),
    )


def _in_backward(evidence: Evidence, fact: Nonfinite, graph: Graph) -> Birth:
    if fact.node is None:
        return _unseen(evidence, fact, graph)
    node = graph.nodes[fact.node]
    op = graphs.spoken(node.op)
    if fact.received:
        note = "it was handed such a gradient already: the birthplace lies between here and the loss"
        return Birth(
            fact.node,
            node.stack,
            f"NaN or inf reaches the backward of `{op}`",
            "first seen here",
            domains.GENERAL_ADVICE,
            notes=(note,),
        )
    reason = domains.singularity(op, fact.operands.get(fact.node, []))
    return Birth(
        fact.node,
        node.stack,
        f"NaN or inf is born in the backward of `{op}`",
        reason,
        domains.ADVICE.get(op, domains.GENERAL_ADVICE),
    )


def _unseen(evidence: Evidence, fact: Nonfinite, graph: Graph) -> Birth:
    """No saved tensor shows it, so it lies among the last operations, which save nothing."""
    finite = {one.source for operands in fact.operands.values() for one in operands}
    suspects = graphs.upstream(graph, graph.roots, lambda one: one not in finite and bool(graph.nodes[one].order))
    empty = [
        one
        for one in suspects
        if any(0 in (graph.nodes[child].shape or ()) for child in graph.nodes[one].inputs)
        and 0 not in (graph.nodes[one].shape or ())
    ]
    if empty and fact.phase == "forward":
        index = min(empty, key=lambda one: graph.nodes[one].order)
        return Birth(
            index,
            graph.nodes[index].stack,
            f"NaN is born in `{graphs.spoken(graph.nodes[index].op)}`",
            "its input is empty",
            domains.ADVICE["mean"],
        )
    compiled = [one for one in suspects if graph.nodes[one].op == "CompiledFunctionBackward"]
    scalars = [one for one in suspects if graphs.is_scalar(graph.nodes[one])]
    index = min(compiled or scalars or graph.roots, key=lambda one: graph.nodes[one].order)
    note = "no saved tensor shows where it began, so this is the earliest line that is not known to be finite"
    what = "the loss" if fact.phase == "forward" else "a gradient"
    return Birth(
        index,
        graph.nodes[index].stack,
        f"{what} becomes NaN or inf",
        "it is here, or soon after",
        domains.GENERAL_ADVICE,
        notes=(note,),
    )


def _in_compiled_code(evidence: Evidence, birth: Birth, phase: str) -> Birth:
    def is_fragile(operation: CompiledOp, kinds: set[str]) -> bool:
        whole_power = operation.op == "pow" and all(one >= 1 and one == int(one) for one in operation.numbers)
        by_number = "div" in operation.op and bool(operation.numbers)
        return operation.op in kinds and not whole_power and not by_number

    compiled = evidence.record.compiled
    suspects = [one for kinds in (_FRAGILE, _OVERFLOWING) for one in compiled if is_fragile(one, kinds)]
    title = f"NaN or inf is born in the {phase} pass of a compiled region"
    if not suspects:
        return replace(birth, title=title, notes=("sight ends at torch.compile: run without it to see the line",))
    first, places = suspects[0], list(dict.fromkeys(evidence.place(one.stack) for one in suspects))
    others = f"; so can {', '.join(places[1:4])}" if places[1:] else "; no other operation of the region can"
    note = f"sight ends at torch.compile, so this line is inferred{others}. Run without it to be sure"
    return Birth(
        birth.node,
        first.stack,
        title,
        f"`{first.op}` can do that",
        domains.ADVICE.get(first.op, domains.GENERAL_ADVICE),
        notes=(note,),
    )
