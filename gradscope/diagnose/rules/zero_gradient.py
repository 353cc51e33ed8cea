"""Parameters that are connected to the loss, and whose gradient is exactly zero and stays zero."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gradscope.diagnose import graphs
from gradscope.diagnose.blockers import Blocker, blockers, cancellations
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import LIBRARY_PART
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.rules.spent_rates import CUT_SHORT
from gradscope.diagnose.suspicions import Excuse, ParameterExcuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding, Highlight
from gradscope.ops import Trait, node_name, of_node
from gradscope.record.flow import Flow
from gradscope.record.graph import Graph, ParameterId
from gradscope.record.places import Span
from gradscope.source.dependence import is_zero
from gradscope.source.files import targets_of
from gradscope.source.flow import last_word
from gradscope.source.syntax import text

TOPIC = "zero gradients"
LEAST_GRADIENTS = 6  # each layer behind a zero initialisation takes one step more to come alive
SOLVED = 1e-6  # a loss at which float32 has no gradient left to give
_PRODUCTS = (
    "addmm",
    "mm",
    "bmm",
    "baddbmm",
    "mv",
    "addmv",
    "convolution",
    "mul",
    "native_layer_norm",
    "native_batch_norm",
)
_SELECTIONS = (
    "stack",
    "cat",
    "gather",
    "embedding",
    "embedding_bag",
    "topk",
    "index_add",
    "index_select",
    "copy_slices",
)
_BOUNDS = ("maximum", "minimum")

_IDLE = Excuse("dismissed", "the data does not select this branch, as with an idle expert")
_REDUNDANT = Excuse("dismissed", "only biases are affected, which a later operation makes redundant")
_ON_PURPOSE = Excuse("dismissed", "the script multiplies by a literal 0")
_SOLVED = Excuse("dismissed", "the parameters learned at first, and this term of the loss is now satisfied")
_SWITCHED_OFF = Excuse("note", "the factor is a setting that is 0, so the term may be switched off")
_INACTIVE = Excuse("note", "this may be a penalty whose bound is never crossed")
_AT_BOUND = Excuse("note", "the parameter learned until it reached the bound, which may be meant as its ceiling")
_ONE_KEY = Excuse("note", "attention to a single key is common, and needs no queries")
_ZERO_INPUT = Excuse("note", "the input may be meant to be zero, as an initial state is")
_UNSEEN = Excuse("note", "the operations inside a compiled region are not seen")
_LEARNS_ELSEWHERE = ParameterExcuse(
    Excuse("dismissed", "the parameters get a gradient in another process"),
    lambda status: bool(status.facts.last_norm),
)

Kind = Literal["zero-weights", "gate", "cancels", "factor", "selection", "input", "other"]


@dataclass(frozen=True)
class Blocked:
    blocker: Blocker
    kind: Kind
    zeros: frozenset[ParameterId] = frozenset()  # the weights that start at zero and block the others


def _starved(evidence: Evidence) -> set[ParameterId]:
    """Those whose gradient was zero in the latter half of the run, or longer."""

    def is_starved(index: ParameterId) -> bool:
        facts = evidence.record.parameters[index]
        return facts.instances == 1 and facts.zero_gradients >= max(facts.gradients / 2, 1)

    return set(filter(is_starved, evidence.parameters_where(lambda status: status.trained)))


def _flows_by_line(evidence: Evidence) -> list[list[tuple[Flow, Graph]]]:
    by_line: dict[int, list[tuple[Flow, Graph]]] = {}
    for flow in evidence.record.flows:
        if flow.backward.kind == "backward" and (graph := evidence.graph(flow.backward)):
            by_line.setdefault(flow.backward.stack, []).append((flow, graph))
    return list(by_line.values())


def _detect_zeros(evidence: Evidence) -> Iterator[Suspicion[Blocked]]:
    starved = _starved(evidence)
    if not starved:
        return
    found = [
        _classified(evidence, blocker, starved)
        for flows in _flows_by_line(evidence)
        for blocker in blockers(*flows[-1], starved)
        if not of_node(blocker.node.op).has(Trait.FLAT)  # a `graph-cut`
    ]
    groups: dict[Span | None, tuple[Blocked, set[ParameterId]]] = {}
    for blocked in sorted(found, key=lambda blocked: blocked.kind == "input"):
        root = _root_of(blocked, found)
        groups.setdefault(_span(evidence, root), (root, set()))[1].update(blocked.blocker.parameters)
    for span, (blocked, parameters) in groups.items():
        facts = [evidence.record.parameters[at] for at in blocked.blocker.parameters]
        seen, chances = max(one.zero_gradients for one in facts), max(one.gradients for one in facts)
        since = min(one.zero_since for one in facts)
        yield Suspicion(blocked, span, parameters, seen, max(seen, chances), since, _excuses(evidence, blocked))


def _root_of(blocked: Blocked, found: list[Blocked]) -> Blocked:
    """A layer whose input is zero follows from the dead activation before it."""
    if blocked.kind == "input":
        before = graphs.upstream(blocked.blocker.graph, [blocked.blocker.index])
        for other in found:
            if other.kind != "input" and other.blocker.flow is blocked.blocker.flow and other.blocker.index in before:
                return other
    return blocked


def _classified(evidence: Evidence, blocker: Blocker, starved: set[ParameterId]) -> Blocked:
    graph, node, op = blocker.graph, blocker.node, of_node(blocker.node.op)
    parameters = evidence.record.parameters
    zeros = {at for at in blocker.parameters if parameters[at].starts_at_zero and parameters[at].unmoved}
    zeros = {at for at in zeros if not parameters[at].name.endswith("bias")}
    if blocker.cancels or op.has(Trait.ADDITIVE):
        return Blocked(blocker, "cancels")
    if any(0 in (graph.nodes[index].shape or ()) for index in (blocker.index, *node.inputs)):
        return Blocked(blocker, "selection")
    if op.has(Trait.GATES) or blocker.operation in _BOUNDS:
        return Blocked(blocker, "zero-weights" if zeros and op.name == "relu" else "gate", frozenset(zeros))
    if blocker.operation in _PRODUCTS:
        operands = graphs.upstream(graph, [blocker.index], lambda at: _only_passes_on(graph, at))
        if len(zeros) > 1 or (zeros & graphs.parameters_in(graph, operands) and len(node.inputs) > 1):
            return Blocked(blocker, "zero-weights", frozenset(zeros))
        return Blocked(blocker, "factor" if blocker.operation == "mul" else "input")
    if op.has(Trait.MASKS | Trait.VIEW) or blocker.operation in _SELECTIONS:
        return Blocked(blocker, "selection")
    return Blocked(blocker, "other")


def _only_passes_on(graph: Graph, index: int) -> bool:
    """Whether a node is a leaf, or keeps a weight of zeros at zero: a view, a cast, the `tanh` of a gate."""
    node = graph.nodes[index]
    return len(node.inputs) <= 1 and node_name(node.op) not in _PRODUCTS


def _span(evidence: Evidence, blocked: Blocked) -> Span | None:
    if blocked.kind != "zero-weights":
        return evidence.span(blocked.blocker.node.stack)
    # Of weights that block each other, the first is the one that needs random values.
    first = min((evidence.record.parameters[at] for at in blocked.zeros), key=lambda facts: facts.used_order)
    return evidence.span(first.born if first.filled is None else first.filled)


def _excuses(evidence: Evidence, blocked: Blocked) -> list[Excuse]:
    blocker, kind, record = blocked.blocker, blocked.kind, evidence.record
    facts = [record.parameters[at] for at in blocker.parameters]
    learned = all(one.had_nonzero_grad for one in facts)
    losses = [sample.loss for sample in record.samples[-1:] if sample.loss is not None]
    is_hinge = kind == "gate" and _is_term_of_loss(blocker)
    others_learn = any(
        record.parameters[at].last_norm for at in graphs.parameters_in(blocker.graph, range(len(blocker.graph.nodes)))
    )
    factor = _constant_factor(evidence, blocker)
    return excuses_that_hold(
        (_IDLE, kind in ("selection", "factor", "input") and (learned or _sibling_passes(evidence, blocker))),
        (_REDUNDANT, kind != "gate" and all(_is_bias(one.name) for one in facts)),
        (_ON_PURPOSE, factor == "literal"),
        (_SOLVED, learned and (is_hinge or kind != "gate" or any(abs(loss) < SOLVED for loss in losses))),
        (_SWITCHED_OFF, factor == "setting"),
        (CUT_SHORT, kind == "factor" and not record.process.ran_to_end),
        (_INACTIVE, is_hinge and others_learn),
        (_AT_BOUND, learned and blocker.operation.startswith("clamp") and all(len(one.shape) < 2 for one in facts)),
        (_ONE_KEY, _is_attention(blocker)),
        (_ZERO_INPUT, kind == "input"),
        (_UNSEEN, blocker.operation == "compiled_function"),
    )


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2]


def _is_term_of_loss(blocker: Blocker) -> bool:
    """Whether the result is only summed and weighted on its way to the loss, as a hinge is."""
    above = graphs.downstream(blocker.graph, [blocker.index]) - {blocker.index}
    is_hinge = blocker.operation in ("relu", "clamp", "clamp_min", "maximum")
    return is_hinge and all(graphs.is_linear(blocker.graph.nodes[index]) for index in above)


def _sibling_passes(evidence: Evidence, blocker: Blocker) -> bool:
    """Whether the same operation at the same line passes a gradient to another branch."""
    span, flow = evidence.span(blocker.node.stack), blocker.flow
    for index, node in enumerate(blocker.graph.nodes):
        other = evidence.span(node.stack)
        is_twin = node.op == blocker.node.op and span and other and (other.file, other.line) == (span.file, span.line)
        if is_twin and index != blocker.index and flow.passed[index] and all(flow.passed[index]):
            return True
    return blocker.operation in _SELECTIONS and any(flow.passed[blocker.index])


def _is_attention(blocker: Blocker) -> bool:
    """Whether this may be attention to one key, and not a router's one choice or scores along the wrong dimension."""
    graph, shape = blocker.graph, blocker.node.shape or ()
    if not blocker.operation.endswith("softmax"):
        return "scaled_dot_product" in blocker.operation
    scores = graphs.upstream(graph, [blocker.index], lambda at: graphs.is_linear(graph.nodes[at]))
    sources = {node_name(graph.nodes[child].op) for at in scores for child in graph.nodes[at].inputs}
    if shape[-1:] != (1,) or sources & {"topk", "gather", "max"}:
        return False
    return len(shape) < 3 or bool(sources & {"bmm", "baddbmm"})


def _constant_factor(evidence: Evidence, blocker: Blocker) -> Literal["literal", "setting", ""]:
    """Whether the source shows that a factor of a product is 0: on the spot, or as the only value of its name."""
    product = evidence.source.node_at(evidence.span(blocker.node.stack))
    if blocker.operation != "mul" or product is None:
        return ""
    factors = [node for node in ast.iter_child_nodes(product) if isinstance(node, ast.expr)]
    if any(map(is_zero, factors)):
        return "literal"
    names = {last_word(text(node)) for node in factors if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))}
    for file in evidence.source.files():
        for node in ast.walk(evidence.source.tree(file)):
            if any(last_word(name) in names for name in _names_set_to_zero(node)):
                return "setting"
    return ""


def _names_set_to_zero(node: ast.AST) -> list[str]:
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and is_zero(node.value):
        return list(map(text, targets_of(node)))
    if isinstance(node, ast.keyword) and is_zero(node.value):
        return [node.arg or ""]
    if isinstance(node, ast.arguments):
        defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
        return [argument.arg for argument, default in defaults if is_zero(default)]
    if isinstance(node, ast.Dict):
        return [text(key) for key, value in zip(node.keys, node.values, strict=True) if key and is_zero(value)]
    if isinstance(node, ast.Call) and any(one.arg == "default" and is_zero(one.value) for one in node.keywords):
        return [text(option).replace("-", "_").strip("'_") for option in node.args]
    return []


def _detect_cancellations(evidence: Evidence) -> Iterator[Suspicion[Blocked]]:
    """Terms that cancel in every measured call. At an equilibrium they cancel too, but not from the start."""
    for flows in _flows_by_line(evidence):
        latest = [blocker for blocker in cancellations(*flows[-1]) if blocker.parameters]
        if not latest:
            continue
        earlier = [{blocker.node.stack for blocker in cancellations(*pair)} for pair in flows[:-1]]
        for blocker in latest:
            parameters = frozenset(filter(evidence.is_trained, blocker.parameters))
            if parameters and all(blocker.node.stack in stacks for stacks in earlier):
                excuses = excuses_that_hold(
                    (_REDUNDANT, all(_is_bias(evidence.record.parameters[at].name) for at in parameters)),
                    (_ONE_KEY, _is_attention(blocker)),
                )
                blocked = Blocked(replace(blocker, parameters=parameters), "cancels")
                yield Suspicion(blocked, _span(evidence, blocked), parameters, len(flows), len(flows), excuses=excuses)


def _wording(evidence: Evidence, blocked: Blocked) -> tuple[str, str, str]:
    """The reason, the label of the operation, and the advice."""
    name, zeros = blocked.blocker.operation, evidence.owners(blocked.zeros)
    passes_zero = f"`{name}` gets a gradient, and passes on only zeros"
    if blocked.kind == "zero-weights":
        advice = "initialise these weights at random; in a chain of layers, only the last may start at zero"
        return f"{listed(zeros)} {verb(zeros, 'starts', 'start')} at zero, and cannot leave it", passes_zero, advice
    if blocked.kind == "cancels" or name == "softmax":
        advice = "look for a value that is divided by or subtracted from itself, or normalised over a single element"
        if name == "softmax":
            advice = "check that the softmax is over several values, along the right dimension, and not saturated"
        return "the result does not depend on this input", "the gradients through this cancel", advice
    if name in ("relu", "threshold"):
        advice = "check the bias and the scale of its input, and the learning rate; a final layer needs no ReLU"
        return "a ReLU is dead", "no input of this ReLU is positive", advice
    if name.startswith("clamp") or name in ("hardtanh", *_BOUNDS):
        advice = "start the value inside the bounds; to keep a parameter there, clamp it in place after the step"
        return f"`{name}` is saturated", "every input lies outside the bounds, where the derivative is zero", advice
    if blocked.kind == "gate":
        advice = "normalise its input, or scale it down"
        return f"`{name}` is saturated", "every input lies where the derivative is zero", advice
    if blocked.kind == "factor":
        return "it is multiplied by zero", "the other factor is zero", "check the weight or the mask of this product"
    if blocked.kind == "input":
        return f"an operand of `{name}` is zero", passes_zero, "check the input and the weights of this layer"
    return f"`{name}` blocks it", passes_zero, f"check the arguments of `{name}`, such as its mask or its indices"


def _describe(evidence: Evidence, verdict: Verdict[Blocked]) -> Finding:
    blocked, owners = verdict.details, evidence.owners(verdict.parameters)
    blocker, stack = blocked.blocker, blocked.blocker.node.stack
    why, label, advice = _wording(evidence, blocked)
    facts = [evidence.record.parameters[at] for at in verdict.parameters]
    harm, notes = "a gradient of exactly zero", []
    if not any(one.zero_gradients for one in facts):
        harm = "no gradient through this operation"
        notes.append("only rounding error is left, so all that the weights learn comes from other terms, if any")
    elif any(one.had_nonzero_grad for one in facts):
        harm += f" from iteration {verdict.suspicion.iteration:,} on"
    module = evidence.stack(stack).module
    operation = evidence.site(stack, f"{label}, in `{module}`" if module else label, "cut")
    cause, sites = operation, some()
    if blocked.kind == "zero-weights":
        cause = evidence.site(stack, "the zeros come from here", "made", span=verdict.suspicion.span)
        sites = some(operation)
    spelled = evidence.source.names_in(verdict.suspicion.span)[:3]
    return Finding(
        verdict.code,
        verdict.severity,
        f"{listed(owners)} {verb(owners, 'gets', 'get')} {harm}: {why}",
        cause,
        sites,
        gather(owners[:3], blocker.operation, module, spelled),
        advice,
        tuple(notes),
        excerpt=evidence.excerpt(blocker.flow.backward, Highlight(blocker.index, "flat", "passes on zeros")),
    )


_CAUSES = ("nonfinite", "graph-cut", "zero-gradient")

RULES = (
    Rule(
        "zero-gradient",
        "zero-gradient",
        "a gradient that is exactly zero and stays zero",
        TOPIC,
        _detect_zeros,
        _describe,
        unit="backward call",
        least_seen=LEAST_GRADIENTS,
        excuses=(_LEARNS_ELSEWHERE, LIBRARY_PART),
        rests_on_absence=True,
        follows_from=("nonfinite", "graph-cut", "spent-rate"),
        applies=lambda evidence: bool(evidence.record.flows),
    ),
    Rule(
        "zero-gradient",
        "cancelling-terms",
        "gradients that cancel",
        TOPIC,
        _detect_cancellations,
        _describe,
        unit="measured backward call",
        least_seen=3,
        follows_from=_CAUSES,
        applies=lambda evidence: bool(evidence.record.flows),
    ),
)
