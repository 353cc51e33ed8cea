"""A record, with the look-ups that every rule needs."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from gradscope.findings import Annotation, GraphExcerpt, Highlight, Role, Site
from gradscope.record.facts import Name, TensorFacts
from gradscope.record.graph import Backward, Graph, ParameterId
from gradscope.record.keys import ParameterKey, parameter_keys
from gradscope.record.model import Record
from gradscope.record.places import Span, Stack, StackId
from gradscope.record.status import ParameterStatus, parameter_statuses
from gradscope.record.training import History
from gradscope.source.files import Source, called_name, targets_of
from gradscope.source.flow import Flow, Step, drops_history, follow, last_word, stores_into

MOST_NAMES = 8


class Evidence:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.source = Source(record.sources)
        self.peers: list[Evidence] = []  # of the other processes of the run
        self._flows: dict[StackId, Flow] = {}

    def stack(self, stack: StackId | None) -> Stack:
        return Stack() if stack is None else self.record.stacks[stack]

    def span(self, stack: StackId | None) -> Span | None:
        return self.stack(stack).span

    def site(
        self, stack: StackId | None, label: str, role: Role, iteration: int | None = None, span: Span | None = None
    ) -> Site | None:
        """At the stack's innermost user frame, unless `span` says otherwise."""
        span = span or self.span(stack)
        return None if span is None else Site(span, label, role, iteration, self.stack(stack).frames)

    def place(self, where: StackId | Span | None) -> str:
        span = where if isinstance(where, Span) else self.span(where)
        return f"{os.path.basename(span.file)}:{span.line}" if span else "library code"

    def apart(self, first: StackId, second: StackId) -> tuple[Span | None, Span | None]:
        """The lines that tell two calls apart, which are their callers' when both go through one helper."""
        this, other = self.stack(first), self.stack(second)
        if this.span == other.span:
            for pair in zip(this.frames, other.frames, strict=False):
                if pair[0] != pair[1]:
                    return pair
        return this.span, other.span

    def graph(self, call: Backward | None) -> Graph | None:
        return None if call is None or call.graph is None else self.record.graphs[call.graph]

    def excerpt(self, call: Backward | None, *parts: Highlight | Annotation) -> GraphExcerpt | None:
        graph = self.graph(call)
        if call is None or graph is None or not graph.nodes:
            return None
        highlights = tuple(part for part in parts if isinstance(part, Highlight))
        return GraphExcerpt(
            graph, call.iteration, {}, highlights, tuple(part for part in parts if isinstance(part, Annotation))
        )

    def flow(self, stack: StackId | None) -> Flow:
        """Where the tensor made at a stack goes with its graph."""
        if stack is None:
            return Flow()
        if stack not in self._flows:
            self._flows[stack] = follow(self.source, self.stack(stack).frames, drops_history)
        return self._flows[stack]

    def binding(self, stack: StackId | None, depth: int = -1) -> Step | None:
        """Where a value gets the name by which the user thinks of it: outside any model's code, or at `depth`."""
        steps = self.flow(stack).steps
        for step in steps:
            in_model = step.depth != depth and self.is_in_module_call(stack, step.depth)
            if not in_model and not _fills_result(step, steps):
                return step
        return next(iter(steps), None)

    def loops(self, stack: StackId | None) -> list[ast.AST]:
        """The loops that a call runs in, outermost first."""
        return [loop for _, loop in self.source.loops(self.stack(stack).frames)]

    def is_in_module_call(self, stack: StackId | None, depth: int) -> bool:
        """Whether the frame at this depth of a stack runs inside the call of an nn.Module."""
        frames = self.stack(stack).frames
        return any(
            (frames[:at], frames[at].function) in self._calls_in_modules or self._is_called_as_object(frames, at)
            for at in range(min(depth + 1, len(frames)))
        )

    @cached_property
    def _calls_in_modules(self) -> set[tuple[tuple[Span, ...], str]]:
        """The functions, each with its callers, that themselves called torch while a module was running."""
        stacks = (stack for stack in self.record.stacks if stack.frames and stack.module and not stack.library)
        return {(stack.frames[:-1], stack.frames[-1].function) for stack in stacks} - {((), "<module>")}

    def _is_called_as_object(self, frames: tuple[Span, ...], depth: int) -> bool:
        """Whether a frame is a method that ran because its object was called, as in `model(x)`."""
        method = self.source.function_at(frames[depth])
        if not depth or method is None or not isinstance(self.source.parent(method), ast.ClassDef):
            return False
        call = self.source.node_at(frames[depth - 1])
        if not isinstance(call, ast.Call) or method.name in ("__init__", called_name(call)):
            return False
        # A framework's call, such as `trainer.fit(model)`, also runs methods that it does not name.
        return any(stack.frames[:depth] == frames[:depth] and stack.module for stack in self.record.stacks) and not any(
            stack.frames[:depth] == frames[:depth] and not stack.module for stack in self.record.stacks
        )

    def store(self, stack: StackId | None, holders: Iterable[str]) -> Step | None:
        """The statement that put the value made at `stack` into one of these attributes or containers."""
        holders = list(holders)
        words = {word for holder in holders for word in re.findall(r"\w+", holder)}
        stores = [step for step in self.flow(stack).steps if step.kind != "bind"]
        stores.sort(key=lambda step: "." not in step.target)  # an attribute outlives a local
        for step in stores:
            if last_word(step.target) in {last_word(holder) for holder in holders}:
                return step
        for step in stores:
            if last_word(step.target) in words or (step.kind == "collect" and any("[" in holder for holder in holders)):
                return step
        kept = (holder for holder in holders if "." in holder or "[" in holder)
        return next((step for holder in kept for step in stores_into(self.source, last_word(holder))), None)

    def spoken_name(
        self, names: Iterable[Name], stack: StackId | None, outermost: bool = False
    ) -> tuple[str, Span | None]:
        """Of a tensor's names, one that the code on this stack spells out, and where."""
        frames = self.stack(stack).frames
        names = [Name(readable(name.text), name.frame) for name in names]
        for name in sorted(names, key=lambda name: name.frame if outermost else -name.frame):
            for text in (name.text, re.sub(r"(\[[^]]*\])+$", "", name.text)):
                if name.frame < len(frames) and self.source.mentions(frames[name.frame], text):
                    return text, self.source.narrow(frames[name.frame], text)
        return (names[0].text if names else ""), None

    def tensor_name(self, tensor: TensorFacts, stack: StackId | None) -> str:
        name, span = self.spoken_name(tensor.names, stack)
        if span is None and tensor.parameter is not None:
            return self.parameter_name(tensor.parameter)
        return name

    def tensor_names(self, tensor: TensorFacts) -> list[str]:
        parameter = [] if tensor.parameter is None else [self.parameter_name(tensor.parameter)]
        return [*parameter, *(readable(name.text) for name in tensor.names)]

    def names_at(self, stack: StackId | None) -> list[str]:
        return self.source.names_in(self.span(stack))

    def parameter_name(self, parameter: ParameterId) -> str:
        facts = self.record.parameters[parameter]
        step = None if facts.name else self.binding(facts.born)
        return readable(facts.name) or (step.target if step else f"the tensor made at {self.place(facts.born)}")

    def owners(self, parameters: Iterable[ParameterId]) -> list[str]:
        """The fewest module names that cover just these parameters."""
        return list(dict.fromkeys(self._owner_of_each(set(parameters)).values()))

    def _owner_of_each(self, chosen: set[ParameterId]) -> dict[ParameterId, str]:
        if not chosen:
            return {}
        shared_with_others = {
            prefix
            for index, parameter in enumerate(self.record.parameters)
            if index not in chosen
            for prefix in (*_prefixes(parameter.name), *_prefixes(parameter.other_name))
        }
        owners = {}
        for index in sorted(chosen):
            name = self.parameter_name(index)
            model = readable(self.record.parameters[index].model) or name
            covering = (prefix for prefix in _prefixes(name) if len(prefix) >= len(model))
            owners[index] = next((prefix for prefix in covering if prefix not in shared_with_others), _owner(name))
        return owners

    def by_owner(self, parameters: set[ParameterId]) -> dict[str, set[ParameterId]]:
        """The parameters under each of the names that `owners` gives for them."""
        groups: dict[str, set[ParameterId]] = {}
        for index, owner in self._owner_of_each(parameters).items():
            groups.setdefault(owner, set()).add(index)
        return groups

    def creation_of(self, parameter: ParameterId, owner: str) -> Span | None:
        """The line that puts a parameter's owner into the model, rather than a class or factory that many lines use."""
        facts = self.record.parameters[parameter]
        frames = self.stack(facts.born).frames[::-1]
        return (
            self.assignment_of(attribute_of(owner), frames)
            or self.assignment_of(facts.name, frames)
            or self.span(facts.born)
        )

    def assignment_of(self, name: str, frames: Iterable[Span]) -> Span | None:
        """The first of these frames whose statement assigns to a part of a dotted name."""
        words = set(re.findall(r"[^\W\d]\w*", name))
        assigns = (
            span
            for span in frames
            for target in targets_of(self.source.statement_at(span))
            if any(last_word(ast.unparse(part)) in words for part in getattr(target, "elts", [target]))
        )
        return next(assigns, None)

    def optimizer_name(self, optimizer: int) -> str:
        facts = self.record.optimizers[optimizer]
        call = self.source.node_at(self.span(facts.stepped))
        alone = sum(self.span(other.stepped) == self.span(facts.stepped) for other in self.record.optimizers) == 1
        if alone and isinstance(call, ast.Call) and called_name(call) == "step" and not call.args:
            return ast.unparse(call.func).removesuffix(".step")
        step = None if facts.name and facts.name != facts.kind else self.binding(facts.born)
        return step.target if step else facts.name or "optimizer"

    def is_trained(self, parameter: ParameterId) -> bool:
        return self.statuses[parameter].trained

    def ran_in_training(self, parameter: ParameterId) -> bool:
        return self.statuses[parameter].ran_in_training

    def parameters_where(self, condition: Callable[[ParameterStatus], object]) -> set[ParameterId]:
        return {index for index, status in enumerate(self.statuses) if condition(status)}

    def held_by(self, optimizer: int) -> set[ParameterId]:
        return self.parameters_where(lambda status: optimizer in status.facts.optimizers)

    @cached_property
    def stepping_optimizers(self) -> list[int]:
        return [index for index, optimizer in enumerate(self.record.optimizers) if optimizer.steps]

    @cached_property
    def statuses(self) -> list[ParameterStatus]:
        return parameter_statuses(self.record)

    @cached_property
    def parameter_keys(self) -> list[ParameterKey]:
        return parameter_keys(self.record)

    @cached_property
    def histories(self) -> dict[ParameterId, list[History]]:
        found: dict[ParameterId, list[History]] = {index: [] for index in range(len(self.record.parameters))}
        for history in self.record.histories:
            for parameter in history.counts:
                found[parameter].append(history)
        return found

    @cached_property
    def kept_calls(self) -> list[Backward]:
        """A backward call for each graph that is known of each line."""
        calls = [call for summary in self.record.calls for call in (summary.first, *summary.later)]
        return [call for call in calls if call.graph is not None]

    @cached_property
    def kept_graphs(self) -> list[tuple[Backward, Graph]]:
        return [(call, graph) for call in self.kept_calls if (graph := self.graph(call))]


def readable(name: str) -> str:
    return name.replace("._orig_mod", "")


def attribute_of(name: str) -> str:
    """The last part of a module's name that the source spells out: `layers` for `model.layers.3`."""
    return last_word(re.sub(r"(\.\d+)+$", "", name))


def some(*sites: Site | None) -> tuple[Site, ...]:
    return tuple(site for site in sites if site is not None)


def gather(*groups: Iterable[str] | str) -> tuple[str, ...]:
    names = (name for group in groups for name in ([group] if isinstance(group, str) else group))
    return tuple(dict.fromkeys(filter(None, names)))[:MOST_NAMES]


def _fills_result(step: Step, steps: list[Step]) -> bool:
    """Whether a helper only gathers the value into a list that it returns."""
    gathered = (
        peer for peer in steps if peer.depth == step.depth and peer.kind == "collect" and "." not in peer.target
    )
    return any(gathered) and steps[-1].depth < step.depth


def _prefixes(name: str) -> list[str]:
    return [name[: match.start()] for match in re.finditer(r"[.\[]", name)] + [name]


def _owner(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")
