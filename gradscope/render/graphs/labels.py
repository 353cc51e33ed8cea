"""The words in a box."""

from __future__ import annotations

import ast
from collections import Counter
from itertools import takewhile

from gradscope.quantities import bytes_text, counted
from gradscope.record.model import Record
from gradscope.record.places import Span, Stack
from gradscope.record.training import Parameter
from gradscope.render.graphs.calls import Tally
from gradscope.render.graphs.picture import Box, Group
from gradscope.render.sources import Sources
from gradscope.render.wording import shape_text, some_of

_MOST_SAVED_LINES = 4
_MOST_PARAMETER_COLUMNS = 56


class Labeller:
    def __init__(self, record: Record, *, show_saved: bool = False) -> None:
        self._record = record
        self._sources = Sources(record)
        self._show_saved = show_saved
        self._backward_spans = {record.stacks[call.first.stack].span for call in record.calls}

    def operation(self, tally: Tally, module: str | None = None) -> Box:
        """One call, or the repeats of one. `module` is a short name, for a box whose frames give the rest."""
        face = tally.first.face
        stack = self._record.stacks[face.stack]
        size = len(tally.first.nodes)
        where = [stack.module if module is None else module, self._origin(stack)]
        lines = [_joined([*where, counted(size, "node") if size > 1 else ""])]
        lines.append(self._parameter_names(tally, local=module is not None))
        called = self._called(stack) if tally.first.is_composite else ""
        return self._box(called or face.op, shape_text(tally.first.shape), lines, tally)

    def fold(self, tally: Tally) -> Box:
        """A stretch of the graph that the picture only counts."""
        names: Counter[str] = Counter()
        for (_, op), count in tally.operations.items():
            names[op.partition("Backward")[0]] += count
        kinds = some_of([f"{name} \u00d7{count:,}" if count > 1 else name for name, count in names.most_common()], 3)
        lines = [_joined([self._module_range(tally), self._line_range(tally)]), kinds]
        if tally.parameters:
            few = len(tally.parameters) <= 2
            lines.append(self._parameter_names(tally) if few else counted(len(tally.parameters), "parameter"))
        box = self._box(counted(tally.nodes, "node"), "", lines, tally)
        box.folded = True
        return box

    def module(self, tally: Tally, group: Group) -> Box:
        """A closed module."""
        parameters = counted(len(tally.parameters), "parameter") if tally.parameters else ""
        lines = [_joined([counted(tally.nodes, "node"), parameters, self._line_range(tally)])]
        box = self._box(group.label, shape_text(tally.last.shape), lines, tally)
        box.folded, box.closed = True, group
        return box

    def place(self, span: Span | None) -> str:
        return self._sources.short_place(span) if span else ""

    def code(self, span: Span | None) -> str:
        return self._sources.expression(span) if span else ""

    def _origin(self, stack: Stack) -> str:
        """The user's line. Where that is the one call that runs all of training, the library's module says more."""
        if stack.library and stack.span in self._backward_spans:
            return stack.library
        return self.place(stack.span)

    def _called(self, stack: Stack) -> str:
        """The user's name for one of torch's modules, or for the function that their own line calls."""
        if stack.library.startswith("torch.nn.modules.") and stack.module:
            path = stack.module.split(".")
            return _block(path, max(0, len(path) - 1 - path[-1].isdigit()))
        if stack.library or stack.span is None:
            return ""
        try:
            call = ast.parse(self._sources.full_expression(stack.span), mode="eval").body
        except (SyntaxError, ValueError, RecursionError):
            return ""
        function = call.func if isinstance(call, ast.Call) else None
        return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")

    def _box(self, title: str, shape: str, lines: list[str], tally: Tally) -> Box:
        if self._show_saved and tally.saved:
            rows = saved_rows(tally)
            if len(rows) <= _MOST_SAVED_LINES:
                lines += [f"saves {row}" for row in rows]
            else:
                lines.append(f"saves {counted(tally.saved.total(), 'tensor')}, {bytes_text(tally.saved_bytes)}")
        return Box(title, shape, [line for line in lines if line], tally=tally)

    def _parameter_names(self, tally: Tally, *, local: bool = False) -> str:
        """Such as "model.head.weight, bias": an owner is given once, or not at all when the frames say it."""
        own = {self._record.stacks[stack].module for stack in tally.stacks} if local else set()
        full = (_leaf_name(self._record.parameters[parameter]) for parameter in tally.parameters)
        names, previous = [], None
        for name in dict.fromkeys(_within(name, own) for name in full):
            owner, _, attribute = name.rpartition(".")
            names.append(attribute if owner == previous else name)
            previous = owner
        text = ", ".join(names)
        return f"◇ {text if len(text) <= _MOST_PARAMETER_COLUMNS else some_of(names, 2)}" if names else ""

    def _module_range(self, tally: Tally) -> str:
        modules = [module for stack in tally.stacks if (module := self._record.stacks[stack].module)]
        if not modules:
            return ""
        paths = [module.split(".") for module in modules]
        shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
        blocks = list(dict.fromkeys(_block(path, shared) for path in paths if len(path) > shared))
        owner = paths[0][:shared]
        if not blocks:
            return ".".join(owner)
        first = ".".join([*owner, blocks[0]])
        last = f"{owner[-1]}.{blocks[-1]}" if owner and blocks[-1][:1].isdigit() else blocks[-1]
        return first if len(blocks) == 1 else f"{first} to {last}"

    def _line_range(self, tally: Tally) -> str:
        spans = [span for stack in tally.stacks if (span := self._record.stacks[stack].span)]
        if not spans:
            return ""
        in_file = [span for span in spans if span.file == spans[0].file]
        first, last = min(in_file, key=lambda span: span.line), max(span.line for span in in_file)
        text = self.place(first) + (f"-{last}" if last > first.line else "")
        return text if len(in_file) == len(spans) else f"{text}, …"


def saved_rows(tally: Tally) -> list[str]:
    """The saved tensors, largest first. One that takes no bytes is a parameter, or is counted elsewhere."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for saved, count in tally.saved.items():
        name = f"{saved.slot} {shape_text(saved.shape)}"
        counts[name] += count
        sizes[name] += saved.size * count
    return [
        name + (f" \u00d7{counts[name]:,}" if counts[name] > 1 else "") + (f", {bytes_text(size)}" if size else "")
        for name, size in sizes.most_common()
    ]


def _leaf_name(parameter: Parameter) -> str:
    return parameter.name or f"unnamed {shape_text(parameter.shape)}"


def _within(name: str, modules: set[str]) -> str:
    """Without the innermost of these modules that holds it."""
    owner = name
    while owner := owner.rpartition(".")[0]:
        if owner in modules:
            return name[len(owner) + 1 :]
    return name


def _block(path: list[str], start: int) -> str:
    """The name at `start`, with its index if it is a list of modules."""
    indexed = len(path) > start + 1 and path[start + 1].isdigit()
    return ".".join(path[start : start + 1 + indexed])


def _joined(parts: list[str]) -> str:
    return " · ".join(part for part in parts if part)
