"""Finds the operation, input or weight at which NaN or inf first appears."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradscope import ops
from gradscope.diagnose import domains, graphs
from gradscope.diagnose.evidence import Evidence, gather
from gradscope.diagnose.phrases import named
from gradscope.findings import Inference
from gradscope.ops import Trait
from gradscope.record.facts import CompiledOp, Nonfinite, Operand
from gradscope.record.graph import Graph
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.paths import KeepPositive
from gradscope.remedies.results import FuseLogarithm

COMPILED_NODE = "CompiledFunctionBackward"
NODES_TO_MASK = 8
_CLEAN_THE_DATA = "clean the data before any arithmetic uses it: drop those rows, or use torch.nan_to_num"
_LOG_OF = {"softmax": "log_softmax", "sigmoid": "logsigmoid"}
_BLIND = "gradscope cannot see inside torch.compile"


@dataclass(frozen=True)
class Origin:
    node: int | None
    stack: StackId | None
    title: str
    label: str
    remedy: Remedy | str
    names: tuple[str, ...] = ()
    span: Span | None = None
    notes: tuple[str, ...] = ()
    masked: bool = False  # the forward pass produced it, and the loss does not show it

    @property
    def is_overflow(self) -> bool:
        """Nothing is wrong with the operation itself, as far as is known, but the size of what it was given."""
        return self.remedy is domains.UNKNOWN


class OriginSearch:
    def __init__(self, evidence: Evidence, fact: Nonfinite, graph: Graph) -> None:
        self._evidence = evidence
        self._fact = fact
        self._graph = graph
        operands = (operand for saved in fact.operands.values() for operand in saved)
        self._results = {operand.source: operand for operand in operands if operand.source is not None}

    def find(self) -> Origin:
        fact = self._fact
        origin = self._in_weights()
        if origin is None and (origin := self._in_forward()) and fact.phase == "backward":
            origin = replace(origin, masked=True)
        origin = origin or self._in_backward() or self._in_reduction() or self._unseen()
        if origin.node is not None and self._graph.nodes[origin.node].op == COMPILED_NODE:
            return self._in_compiled_code(origin)
        return origin

    def _op(self, index: int) -> str:
        return ops.node_name(self._graph.nodes[index].op)

    def _at(self, index: int, title: str, label: str, remedy: Remedy | str, note: str = "") -> Origin:
        return Origin(index, self._graph.nodes[index].stack, title, label, remedy, notes=(note,) if note else ())

    def _produced(self, index: int, reason: str, remedy: Remedy | str) -> Origin:
        return self._at(index, f"NaN or inf is first produced by `{self._op(index)}`", reason, remedy)

    def _in_weights(self) -> Origin | None:
        if not self._fact.weights:
            return None
        parameter = min(self._fact.weights)
        write, name = self._fact.weights[parameter], self._evidence.parameter_name(parameter)
        title = f"`{name}` already holds NaN or inf"
        if write is None:
            advice = "initialise it: torch.empty and torch.Tensor(size) leave whatever the memory held"
            return Origin(None, self._evidence.record.parameters[parameter].born, title, "made here", advice, (name,))
        advice = "the gradients were finite, so check the arithmetic of this update, such as a division by zero"
        if "loading" in self._evidence.stack(write.stack).within:
            advice = "the loaded values are not finite: load an earlier checkpoint"
        return Origin(None, write.stack, title, "last written here", advice, (name,))

    def _in_forward(self) -> Origin | None:
        """The earliest value that is not finite, and from which no finite one separates the symptom."""
        fact, graph, results = self._fact, self._graph, self._results
        starts = graph.roots if fact.phase == "forward" or fact.node is None else (fact.node,)
        suspects = graphs.upstream(graph, starts, lambda at: at not in results or domains.is_bad(results[at]))
        negative_inf = None  # it is usually a mask, so it is blamed only if nothing else is
        for index in sorted(suspects, key=lambda at: (graph.nodes[at].order, -at)):
            operands = fact.operands.get(index, [])
            given = next((operand for operand in operands if operand.source is None and domains.is_bad(operand)), None)
            if origin := self._in_constant(index, given):
                return origin
            if given is not None and (given.nan or given.positive_inf):
                return self._in_input(index, given)
            if given is not None:
                negative_inf = negative_inf or self._in_input(index, given)
            if origin := self._from_mask(index):
                negative_inf = negative_inf or origin
            elif origin := self._in_operation(index):
                return origin
        return negative_inf if fact.phase == "forward" else None

    def _in_constant(self, index: int, given: Operand | None) -> Origin | None:
        """An operation without a graph produced it, and its result enters at this node."""
        for cut_id in (*(given.cuts if given else ()), *self._graph.nodes[index].cuts):
            cut = self._evidence.record.cuts[cut_id]
            if cut.kind == "nonfinite" and not cut.unconfirmed:
                op = ops.of_call(cut.op).name
                label = "finite numbers go in, and NaN or inf comes out"
                return Origin(
                    index, cut.stack, f"NaN or inf is first produced by `{op}`", label, domains.advice_for(op)
                )
        return None

    def _in_input(self, index: int, operand: Operand) -> Origin:
        evidence, stack = self._evidence, self._graph.nodes[index].stack
        bad = operand.nan + operand.positive_inf + operand.negative_inf
        name, span = evidence.spoken_name(operand.names, stack, outermost=True)
        label = f"{bad} of its {operand.elements} elements {'is' if bad == 1 else 'are'} not finite when it enters here"
        return Origin(
            index,
            stack,
            f"{named(name, 'an input')} already holds NaN or inf",
            label if operand.elements > 1 else "it is not finite when it enters here",
            _CLEAN_THE_DATA,
            gather(name, [known.text for known in operand.names[:3]]),
            span,
            () if operand.made is None else (f"that tensor is made at {evidence.place(operand.made)}",),
        )

    def _from_mask(self, index: int) -> Origin | None:
        """An infinite result that a mask put there on purpose."""
        result = self._results.get(index)
        if result is None or result.nan or not domains.is_bad(result):
            return None
        if self._op(index) not in ("masked_fill", "where", "add", "log_softmax"):
            return None
        mask = self._mask_before(index)
        if mask is None:
            return None
        advice = "mask with a large finite number, or keep the masked positions out of the loss"
        return self._at(mask, "inf from a mask enters the loss", "an infinite value is put in here", advice)

    def _mask_before(self, index: int) -> int | None:
        """The nearest node at or just before this one that selects elements, or that adds a constant."""
        pending = [index]
        for position, at in enumerate(pending):
            if position >= NODES_TO_MASK:
                break
            node, op = self._graph.nodes[at], self._op(at)
            adds_constant = (op in ("add", "sub") and len(node.inputs) == 1) or op == "baddbmm"
            if adds_constant or op in ("masked_fill", "where", "index_put", "copy_slices"):
                return at
            if at == index or op in ("div", "mul", "to_copy") or ops.of_node(node.op).has(Trait.VIEW | Trait.ADDITIVE):
                pending += node.inputs
        return None

    def _in_operation(self, index: int) -> Origin | None:
        op, result = self._op(index), self._results.get(index)
        if reason := domains.violation(op, self._fact.operands.get(index, [])):
            return self._produced(index, reason, self._advice(index))
        if result is None or not domains.is_bad(result):
            return None
        if op in domains.SOFTMAXES:
            if (mask := self._mask_before(index)) is not None:
                note = f"the mask is applied at {self._evidence.place(self._graph.nodes[mask].stack)}"
                return replace(self._produced(index, "a row has no finite score", domains.MASKED_ROW), notes=(note,))
            return self._produced(index, "its input is not finite", domains.UNKNOWN)
        if op in ("add", "sub", "rsub", "cat", "stack") and len(self._graph.nodes[index].inputs) == 1:
            label = "one operand here is not finite; it has no grad_fn, so it is likely data"
            return self._at(index, f"NaN or inf enters the graph at `{op}`", label, _CLEAN_THE_DATA)
        if op == "pow" and not result.nan:  # no domain was violated
            return self._produced(index, "it overflows", domains.UNKNOWN)
        return self._produced(index, domains.outcome(op, result), self._advice(index))

    def _advice(self, index: int, in_backward: bool = False) -> Remedy | str:
        op = self._op(index)
        if op == "log":
            for child in self._graph.nodes[index].inputs:
                if fused := _LOG_OF.get(self._op(child)):
                    return FuseLogarithm(self._op(child), fused)
        remedy = domains.advice_for(op, in_backward)
        argument = next((operand for operand in self._fact.operands.get(index, []) if operand.slot == "self"), None)
        if (
            isinstance(remedy, KeepPositive)
            and argument
            and (argument.lowest or 0) < 0
            and self._fact.phase == "forward"
        ):
            return KeepPositive("", "also check why it is negative, since clamped elements get no gradient")
        return remedy

    def _in_backward(self) -> Origin | None:
        fact = self._fact
        if fact.phase != "backward" or fact.node is None:
            return None
        op = self._op(fact.node)
        if fact.received:
            note = Inference(
                "the gradient that it received was already not finite: the origin lies between here and the loss"
            )
            title = f"NaN or inf reaches the backward of `{op}`"
            return self._at(fact.node, title, "first seen here", domains.UNKNOWN, note)
        reason = domains.singularity(op, fact.operands.get(fact.node, []))
        title = f"NaN or inf is first produced by the backward of `{op}`"
        return self._at(fact.node, title, reason, self._advice(fact.node, in_backward=True))

    def _unsaved(self) -> list[int]:
        """The last operations before the loss, whose results no node saved, earliest first."""
        nodes = self._graph.nodes
        found = graphs.upstream(
            self._graph, self._graph.roots, lambda at: at not in self._results and nodes[at].order > 0
        )
        return sorted(found, key=lambda at: nodes[at].order)

    def _in_reduction(self) -> Origin | None:
        """A mean over no elements."""
        if self._fact.phase != "forward":
            return None
        nodes = self._graph.nodes
        for index in self._unsaved():
            node, op = nodes[index], self._op(index)
            if 0 not in (node.shape or ()) and any(0 in (nodes[child].shape or ()) for child in node.inputs):
                return self._produced(index, "its input is empty", domains.EMPTY_MEAN)
            if graphs.is_scalar(node) and domains.has_no_targets(self._fact.operands.get(index, [])):
                return self._produced(
                    index, "every target is ignored, so the mean divides by 0", domains.advice_for(op)
                )
        return None

    def _unseen(self) -> Origin:
        nodes, suspects = self._graph.nodes, self._unsaved()
        compiled = [index for index in suspects if nodes[index].op == COMPILED_NODE]
        scalars = [index for index in suspects if graphs.is_scalar(nodes[index])]
        note = Inference(
            "no saved tensor shows where it began, so this is the earliest line that is not known to be finite"
        )
        what = "the loss" if self._fact.phase == "forward" else "a gradient"
        index = (compiled or scalars or self._graph.roots)[0]
        return self._at(index, f"{what} becomes NaN or inf", "it is here, or soon after", domains.UNKNOWN, note)

    def _in_compiled_code(self, origin: Origin) -> Origin:
        evidence = self._evidence
        suspects = [operation for operation in evidence.record.compiled if _can_fail(operation)]
        suspects.sort(key=lambda operation: ops.of_call(operation.op).has(Trait.OVERFLOWS))
        title = f"NaN or inf is first produced in the {self._fact.phase} pass of a compiled region"
        if not suspects:
            return replace(origin, title=title, notes=(f"{_BLIND}: run without it to see the line",))
        first, places = suspects[0], list(dict.fromkeys(evidence.place(operation.stack) for operation in suspects))
        others = f"so can {', '.join(places[1:4])}" if places[1:] else "no other operation of the region can"
        note = Inference(f"{_BLIND}, so this line is inferred; {others}. Run without it to be sure")
        remedy = domains.advice_for(ops.of_call(first.op).name, self._fact.phase == "backward")
        return Origin(origin.node, first.stack, title, f"`{first.op}` can do that", remedy, notes=(note,))


def _can_fail(operation: CompiledOp) -> bool:
    """Whether a compiled operation can make NaN or inf, in its result or in its derivative."""
    op = ops.of_call(operation.op)
    if op.name == "pow":
        return not all(exponent >= 1 and exponent == int(exponent) for exponent in operation.numbers)
    if op.name == "div":
        return not operation.numbers
    return op.has(Trait.SINGULAR | Trait.OVERFLOWS)
