"""Patches that checkpoint the blocks of a model which save the most for backward."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator

from gradscope.memory.context import MemoryContext
from gradscope.record.places import Span
from gradscope.repair.edits import SAME_TRAINING, Candidate, Edit, Replace, SetKeyword, inserted_after, inserted_before
from gradscope.source.files import FUNCTIONS, called_name, targets_of
from gradscope.source.syntax import assigned, brief, text

_HOME = "torch.utils.checkpoint"
_SWITCH = 'gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})'


def checkpoint_candidates(context: MemoryContext) -> Iterator[Candidate]:
    """The most promising first. One block's activations are needed again in backward, so only the others count."""
    promising = [*_for_modules(context), *_for_functions(context)]
    for saving, candidate in sorted(promising, key=lambda pair: -pair[0]):
        if context.is_worth_a_trial(saving):
            yield candidate


def _saved_sizes(context: MemoryContext) -> Counter[int]:
    """By stack, the activations that training saves outside any checkpoint."""
    sizes: Counter[int] = Counter()
    abandoned = set(map(id, context.abandoned if not context.profile.failed else ()))
    for allocation in context.profile.allocations:
        is_checkpointed = "checkpoint" in context.evidence.stack(allocation.stack).within
        is_saved = allocation.kind == "activations" and allocation.saved_by
        if is_saved and not is_checkpointed and id(allocation) not in abandoned:
            sizes[allocation.stack] += allocation.size
    return sizes


def _for_modules(context: MemoryContext) -> Iterator[tuple[int, Candidate]]:
    children: dict[str, Counter[str]] = {}
    for stack, size in _saved_sizes(context).items():
        parts = context.evidence.stack(stack).module.split(".")
        for depth in range(1, len(parts)):
            children.setdefault(".".join(parts[:depth]), Counter())[".".join(parts[: depth + 1])] += size
    modules = context.profile.modules
    for parent, sizes in children.items():
        total = sizes.total()
        facts = modules.get(parent)
        blocks = [child for child in sizes if child in modules and modules[child].children]
        saving = sum(sizes[block] for block in blocks) - max((sizes[block] for block in blocks), default=0)
        if facts is not None and facts.sequential and facts.calls and facts.children > 2:
            segments = facts.children if 2 * len(blocks) > len(sizes) else round(math.sqrt(facts.children))
            if candidate := _in_segments(context, parent, max(segments, 2)):
                yield min(total - total // max(segments, 2), total - max(sizes.values())), candidate
        elif saving:
            yield from ((saving, candidate) for candidate in _for_blocks(context, parent, blocks))


def _for_blocks(context: MemoryContext, parent: str, blocks: list[str]) -> Iterator[Candidate]:
    modules = context.profile.modules
    calls = _calls_of(context, blocks)
    kinds = {modules[block].type for block in blocks}
    what = f"each `{kinds.pop()}` of `{parent}`" if len(kinds) == 1 else f"the blocks of `{parent}`"
    if calls:
        yield Candidate(f"checkpoint {what}", _wrapped(context, calls), SAME_TRAINING)
        return
    # A library calls the blocks, so the patch goes where the model is made.
    parts = parent.split(".")
    owners = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    owner = next((name for name in owners if name in modules and modules[name].has_switch), None)
    anchor = _assignment_of(context, parts[0], blocks[0])
    if anchor is None:
        return
    if owner is not None:
        edit = inserted_after(anchor, f"{_expression(owner)}.{_SWITCH}")
        yield Candidate(f"switch on the gradient checkpointing of `{owner}`", [edit], SAME_TRAINING)
    elif all(block.rpartition(".")[2].isdecimal() for block in blocks):
        module = context.source.module_of(anchor)
        function, statement = _import(module, "checkpoint")
        block = next(name for name in ("block", "each_block", "_block") if name not in _names_in(module))
        code = (
            f"for {block} in {_expression(parent)}:\n"
            f"    {block}.forward = functools.partial({function}, {block}.forward, use_reentrant=False)"
        )
        edits = [inserted_after(anchor, code), *_importing(module, ["import functools", statement])]
        yield Candidate(f"checkpoint {what}", edits, SAME_TRAINING)


def _in_segments(context: MemoryContext, name: str, segments: int) -> Candidate | None:
    calls = _calls_of(context, [name])
    calls = [call for call in calls if len(call.args) == 1 and not call.keywords]
    if not calls:
        return None
    edits: list[Edit] = []
    imports: dict[ast.Module, str] = {}
    for call in calls:
        module = context.source.module_of(call)
        function, imports[module] = _import(module, "checkpoint_sequential")
        template = f"{function}($0, {segments}, $1, use_reentrant=False)"
        edits.append(Replace(call, template, (call.func, call.args[0])))
    for module, statement in imports.items():
        edits += _importing(module, [statement])
    return Candidate(f"checkpoint `{name}` in {segments} segments", edits, SAME_TRAINING)


def _for_functions(context: MemoryContext) -> Iterator[tuple[int, Candidate]]:
    """Calls in a loop of a function of the user's, such as one step of a solver, or of a module that is used again."""
    source = context.source
    sizes: Counter[Span] = Counter()
    modules: dict[Span, set[str]] = {}
    for stack_id, size in _saved_sizes(context).items():
        stack = context.evidence.stack(stack_id)
        for span in set(stack.frames[:-1]):
            sizes[span] += size
    for name, facts in context.profile.modules.items():
        for span in filter(None, map(context.evidence.span, facts.calls)):
            modules.setdefault(span, set()).add(name)
    training_loops = {loop for call in context.record.calls for loop in context.evidence.loops(call.first.stack)}
    for span, size in sizes.items():
        call = source.node_at(span)
        if not isinstance(call, ast.Call) or len(modules.get(span, ())) > 1 or not training_loops:
            continue
        if any(loop not in training_loops for loop in source.loops_around(call)):
            yield size // 2, Candidate(f"checkpoint {brief(call)}", _wrapped(context, [call]), SAME_TRAINING)


def _calls_of(context: MemoryContext, names: list[str]) -> list[ast.Call]:
    """The user's calls of these modules, without those that only evaluate."""
    stacks = {stack for name in names for stack in context.profile.modules[name].calls}
    saving = {span for stack in _saved_sizes(context) for span in context.evidence.stack(stack).frames}
    spans = {context.evidence.span(stack) for stack in stacks}
    nodes = dict.fromkeys(context.source.node_at(span) for span in spans & saving)
    return [node for node in nodes if isinstance(node, ast.Call) and called_name(node) != "checkpoint"]


def _wrapped(context: MemoryContext, calls: list[ast.Call]) -> list[Edit]:
    edits: list[Edit] = []
    imports: dict[ast.Module, str] = {}
    for call in calls:
        module = context.source.module_of(call)
        function, imports[module] = _import(module, "checkpoint")
        parts, arguments = [call.func], ["$0"]
        for argument in call.args:
            starred = isinstance(argument, ast.Starred)
            arguments.append(f"{'*' if starred else ''}${len(parts)}")
            parts.append(argument.value if isinstance(argument, ast.Starred) else argument)
        for keyword in call.keywords:
            arguments.append(f"{keyword.arg}=${len(parts)}" if keyword.arg else f"**${len(parts)}")
            parts.append(keyword.value)
        edits.append(Replace(call, f"{function}({', '.join(arguments)})", tuple(parts)))
        edits.append(SetKeyword(call, "use_reentrant", "False"))
    for module, statement in imports.items():
        edits += _importing(module, [statement])
    return edits


def _import(module: ast.Module, function: str) -> tuple[str, str]:
    """How a file can spell one of torch's checkpoint functions, and the import for that."""
    statement = f"from {_HOME} import {function}"
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and node.module == _HOME and function in map(text, node.names):
            return function, ""
    if function in _names_in(module):  # often the name of a saved model
        return f"{_HOME}.{function}", f"import {_HOME}"
    return function, statement


def _importing(module: ast.Module, statements: list[str]) -> list[Edit]:
    present = set(map(text, module.body))
    code = "\n".join(statement for statement in statements if statement and statement not in present)
    if not code:
        return []
    imports: list[ast.stmt] = []
    for node in module.body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            break
        if isinstance(node, (ast.Import, ast.ImportFrom)) and (not imports or "torch" in text(node)):
            imports.append(node)
    return [inserted_after(imports[-1], code) if imports else inserted_before(module.body[0], code)]


def _names_in(module: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
    return names


def _assignment_of(context: MemoryContext, name: str, block: str) -> ast.stmt | None:
    """The first statement that binds a model's name, in the outermost function that runs one of its blocks."""
    stack = next(stack for stack in context.record.stacks if f"{stack.module}.".startswith(f"{block}."))
    for node in filter(None, map(context.source.node_at, stack.frames)):
        scope = context.source.scope_of(node)
        statements = [
            statement
            for statement in ast.walk(scope)
            if isinstance(statement, ast.stmt)
            and any(name in assigned(target) for target in targets_of(statement))
            and context.source.scope_of(statement) is scope
        ]
        if statements:
            return min(statements, key=lambda statement: statement.lineno)
    return None


def _expression(path: str) -> str:
    """`model.stages[0].layers` for `model.stages.0.layers`."""
    return re.sub(r"\.(\d+)", r"[\1]", path)
