"""Chooses between detaching a stale value and computing it again. The wrong choice silently changes the training."""

from __future__ import annotations

import ast
import re

from gradscope import ops
from gradscope.diagnose import graphs
from gradscope.diagnose.carriers import Carrier, MixedGraph, runs_in_loop_of, share_a_loop
from gradscope.diagnose.conversions import converted_attribute
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.phrases import listed
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.old_graphs import (
    CollectWithoutGrad,
    DetachCarried,
    DetachStored,
    EmptyRollout,
    FreshDefault,
    MakeConstant,
    Recompute,
    ResetSum,
    UseFunctionalCall,
)
from gradscope.remedies.optimizers import WrapParameterLast
from gradscope.source.files import called_name, span_of
from gradscope.source.flow import Step, last_word

# These recompute a weight in a forward pre-hook. Each has a replacement that does so on every read.
HOOKED_WEIGHTS = {
    "torch.nn.utils.prune": "torch.nn.utils.parametrize",
    "torch.nn.utils.weight_norm": "torch.nn.utils.parametrizations.weight_norm",
    "torch.nn.utils.spectral_norm": "torch.nn.utils.parametrizations.spectral_norm",
}
_COMPARISONS = ("sub", "loss", "kl_div", "cross_entropy", "dist")
_MEMOISERS = ("cache", "lru_cache", "cached_property", "cached", "lazy_property")
_INDEX = re.compile(r"\[([^]]*)\]")

Advice = tuple[Remedy | str, Span | None]
"""A remedy, and the line to change when that is not where the old graph enters."""


class StaleAdvisor:
    def __init__(self, evidence: Evidence, mixed: MixedGraph, carrier: Carrier) -> None:
        self._evidence = evidence
        self._mixed = mixed
        self._graph = mixed.graph
        self._carrier = carrier
        self._name = carrier.name or evidence.source.text(evidence.span(carrier.made))
        behind = graphs.parameters_in(self._graph, graphs.upstream(self._graph, mixed.old - self._leaves()))
        self._behind = behind
        self._trained = set(filter(self._is_being_trained, behind))
        self._only_here = self._trained - self._reached_otherwise()

    def advise(self) -> Advice:
        evidence, carrier, name = self._evidence, self._carrier, self._name
        made = evidence.span(carrier.made)
        binding = carrier.store or evidence.binding(carrier.made)
        bound = binding.span if binding else made
        library = evidence.stack(carrier.made).library
        if library in HOOKED_WEIGHTS:
            advice = (
                f"{library} recomputes `{name}` only when its module is called, and this code reads the weight"
                f" directly: leave that module out, or use {HOOKED_WEIGHTS[library]} for it"
            )
            return advice, made
        if converted := self._converted_parameter():
            return converted
        if any(crossing.declared for crossing in carrier.crossings):
            return UseFunctionalCall(name), carrier.store.span if carrier.store else made
        if name in map(evidence.parameter_name, self._only_here):
            advice = (
                f"change `{name}` in place under torch.no_grad(), as in `{name}.copy_(...)`:"
                " rebinding the name leaves the trained tensor behind"
            )
            return advice, bound
        if cache := self._cache():
            return self._recomputation(cached=True) or DetachStored(name, "cache"), cache
        if carrier.from_outside:
            if recomputation := self._recomputation(cached=False):
                return recomputation, bound
            return self._collection() or (MakeConstant(name), bound)
        return self._for_state()

    def _converted_parameter(self) -> Advice | None:
        """For a weight that its module lost, because the attribute holds a value computed from the Parameter."""
        for index in sorted(self._behind - self._trained):
            parameter = self._evidence.record.parameters[index]
            name = converted_attribute(self._evidence, parameter)
            if name and last_word(name) == last_word(self._name):
                return WrapParameterLast(name), self._evidence.span(parameter.born)
        return None

    def _for_state(self) -> Advice:
        """For a value that one iteration hands to the next."""
        evidence, carrier, name, store = self._evidence, self._carrier, self._name, self._carrier.store
        if store is not None and (default := _mutable_default(evidence, store)):
            return FreshDefault(name), default
        if frozen := self._trained_only_by_later_iterations():
            if store is not None and store.kind == "collect" and self._was_used_up(frozen):
                return EmptyRollout(name, self._spoken(frozen)), store.span
            advice = (
                f"keep the detached inputs of this computation instead, and compute `{name}` from them in the"
                f" iteration that uses it; detaching `{name}` would silently freeze {self._spoken(frozen)}"
            )
            return advice, store.span if store else None
        if store is not None:
            return self._detach_store(store), store.span
        if _is_running_sum(evidence.source.statement_at(evidence.span(carrier.entered))):
            return ResetSum(name), None
        spelled = [
            known
            for known in dict.fromkeys([name, *carrier.names])
            if carrier.entry and evidence.source.mentions(carrier.entry, known)
        ]
        return DetachCarried(name, tuple(_detaching(known, carrier.names) for known in spelled or [name])), None

    def _detach_store(self, store: Step) -> DetachStored:
        name, statement = self._name, store.statement
        if store.kind == "collect":
            made_again = any(self._graph.nodes[index].stack == self._carrier.made for index in self._mixed.fresh)
            return DetachStored(name, "entries" if made_again else "tensor")
        if isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
            return DetachStored(name, "state", _detaching(name, self._carrier.names))
        return DetachStored(name, "element")

    def _recomputation(self, cached: bool) -> Recompute | str | None:
        """The remedy for a value computed once, unless it is meant as a constant."""
        if self._only_here:
            return Recompute(self._name, cached, f"silently freeze {self._spoken(self._only_here)}")
        if not self._trained:
            return None
        if self._is_only_added():
            return Recompute(self._name, cached, "leave a term of the loss that trains nothing")
        if self._is_snapshot():
            return None
        return (
            f"compute `{self._name}` in each iteration, so that it follows {self._spoken(self._trained)};"
            " detach it only if it is meant to keep its first value"
        )

    def _is_only_added(self) -> bool:
        """Whether only sums and scalings lead from the old nodes to the loss."""
        stale = self._mixed.old - self._leaves()
        onward = graphs.downstream(self._graph, stale) - stale
        return all(graphs.is_linear(self._graph.nodes[index]) for index in onward)

    def _is_snapshot(self) -> bool:
        """Whether the loop runs the same layers again, as PPO does, or only compares with the value."""
        nodes = self._graph.nodes
        pairs = [(ops.node_name(nodes[new].op), ops.node_name(nodes[old].op)) for new, old in self._mixed.edges]
        if all(producer == "clone" or any(word in user for word in _COMPARISONS) for user, producer in pairs):
            return True
        fresh = {self._layer(nodes[index].stack) for index in self._mixed.fresh}
        return all(self._layer(nodes[index].stack) in fresh for index in self._users(self._trained))

    def _layer(self, stack: StackId) -> str | Span | None:
        """The library module that an operation belongs to, or else its line."""
        facts = self._evidence.stack(stack)
        return facts.module if facts.library and facts.module else facts.span

    def _collection(self) -> Advice | None:
        """Where several old values enter, detaching one only moves the error. Blame the code that computes all."""
        evidence, nodes = self._evidence, self._graph.nodes
        if len({nodes[old].stack for _, old in self._mixed.edges}) < 2:
            return None
        places: dict[ast.stmt, Span] = {}
        for index in sorted(
            self._users(graphs.parameters_in(self._graph, self._leaves())), key=lambda at: nodes[at].order
        ):
            frames = evidence.stack(nodes[index].stack).frames
            if frames:
                span = frames[min(self._shared_depth(frames), len(frames) - 1)]
                if statement := evidence.source.statement_at(span):
                    places.setdefault(statement, span_of(statement, span))
        if not places:
            return None
        first, *others = places.values()
        return CollectWithoutGrad(self._name, tuple(others)), first

    def _shared_depth(self, frames: tuple[Span, ...]) -> int:
        call_frames = self._evidence.stack(self._mixed.call.stack).frames
        pairs = zip(frames, call_frames, strict=False)
        return next((depth for depth, (ours, theirs) in enumerate(pairs) if ours != theirs), len(call_frames))

    def _trained_only_by_later_iterations(self) -> set[ParameterId]:
        """Weights whose work reaches a loss only after its iteration. A learned initial state is not one of them."""
        nodes = self._graph.nodes
        fresh = {nodes[index].stack for index in self._mixed.fresh}
        frozen: set[ParameterId] = set()
        for index in self._users(self._only_here):
            stack = nodes[index].stack
            if stack not in fresh and runs_in_loop_of(self._evidence, stack, self._mixed.call.stack):
                frozen |= graphs.parameters_in(self._graph, nodes[index].inputs) & self._only_here
        return frozen

    def _was_used_up(self, parameters: set[ParameterId]) -> bool:
        """Whether the old work of these weights was backpropagated in the iteration that did it."""
        nodes = [self._graph.nodes[index] for index in self._users(parameters)]
        return all(node.freed_by is not None and node.freed_age == node.age for node in nodes)

    def _leaves(self) -> set[int]:
        return {index for index, node in enumerate(self._graph.nodes) if node.parameter is not None}

    def _users(self, parameters: set[ParameterId]) -> list[int]:
        """The old nodes that take one of these parameters directly."""
        nodes = self._graph.nodes
        return [
            index for index in self._mixed.old if graphs.parameters_in(self._graph, nodes[index].inputs) & parameters
        ]

    def _is_being_trained(self, parameter: ParameterId) -> bool:
        """An optimizer of an earlier stage of the script, such as pretraining, does not count."""
        record = self._evidence.record
        facts = record.parameters[parameter]
        if facts.differentiated or not facts.optimizers:
            return facts.differentiated or self._evidence.is_trained(parameter)
        newest = max(optimizer.born_order for optimizer in record.optimizers)
        optimizers = (record.optimizers[index] for index in facts.optimizers)
        return any(
            optimizer.born_order == newest or optimizer.stepped is None or self._is_concurrent(optimizer.stepped)
            for optimizer in optimizers
        )

    def _is_concurrent(self, stack: StackId) -> bool:
        """Whether a call belongs to the same stage of the script as the failing one."""
        evidence, call = self._evidence, self._mixed.call.stack
        if evidence.source.loops(evidence.stack(call).frames):
            return share_a_loop(evidence, stack, call)
        return runs_in_loop_of(evidence, stack, call)

    def _reached_otherwise(self) -> set[ParameterId]:
        """The parameters that get a gradient without the old nodes, from this loss or from a concurrent one."""
        stale = self._mixed.old - self._leaves()
        fresh = graphs.upstream(self._graph, set(self._graph.roots) - stale, lambda index: index not in stale)
        reached = graphs.parameters_in(self._graph, fresh)
        for other in self._evidence.record.calls:
            stack = other.first.stack
            if stack != self._mixed.call.stack and other.first.kind == "backward" and self._is_concurrent(stack):
                reached |= other.parameters
        return reached

    def _cache(self) -> Span | None:
        """A function that is memoised, or a store that runs only while its target is empty."""
        source, store = self._evidence.source, self._carrier.store
        for span in self._evidence.stack(self._carrier.made).frames[::-1]:
            function = source.function_at(span)
            if function and any(called_name(decorator) in _MEMOISERS for decorator in function.decorator_list):
                return span
        if store is None or store.kind != "store":
            return None
        for statement in source.within_function(store.statement):
            test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
            if last_word(store.target) in test and " is not None" not in test:
                return store.span
        return None

    def _spoken(self, parameters: set[ParameterId]) -> str:
        return listed(self._evidence.owners(parameters))


def _detaching(name: str, spellings: list[str]) -> str:
    """The statement that detaches a tensor or a container of them, going by how the record spells its parts."""
    pattern = re.compile(rf"(?:.*\.)?{re.escape(last_word(name))}((?:\[[^]]*\])+)")
    found = [_INDEX.findall(match[1]) for spelling in spellings if (match := pattern.fullmatch(spelling))]
    indices = max(found, key=len, default=[])
    if not indices or name.endswith("]"):
        return f"{name} = {name}.detach()"
    if not indices[0].lstrip("-").isdigit():
        return f"{name} = {{key: part.detach() for key, part in {name}.items()}}"
    if len(indices) > 1:
        return f"{name} = [tuple(part.detach() for part in layer) for layer in {name}]"
    return f"{name} = tuple(part.detach() for part in {name})"


def _is_running_sum(statement: ast.stmt | None) -> bool:
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add)
    if not isinstance(statement, ast.Assign) or not isinstance(value := statement.value, ast.BinOp):
        return False
    return isinstance(value.op, ast.Add) and ast.unparse(value.left) == ast.unparse(statement.targets[0])


def _mutable_default(evidence: Evidence, store: Step) -> Span | None:
    """The default value of the argument that a store collects into."""
    function = evidence.source.function_at(store.span)
    if function is None or store.kind != "collect":
        return None
    for argument, default in zip(function.args.args[::-1], function.args.defaults[::-1], strict=False):
        if argument.arg == store.target and isinstance(default, (ast.List, ast.Dict)):
            return span_of(default, store.span)
    return None
