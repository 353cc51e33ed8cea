"""The frames that a module's boxes stand in, with runs of equal blocks folded into one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from string import digits

from gradscope.render.graphs.picture import Group

_LONGEST_PERIOD = 8  # of a pattern such as Linear, ReLU, Linear, ReLU


def module_groups(contents: Mapping[str, Hashable], apart: Sequence[str] = ()) -> dict[str, tuple[Group, ...]]:
    """
    Give each module its frames, outermost first. Repeated blocks get the same ones.

    `contents` says what each module does itself, in the order in which they first ran; "" is the code outside
    any module. Modules in `apart` are never folded with others.
    """
    children = _children(contents)
    likeness = _likeness(contents, children, apart)
    groups: dict[str, tuple[Group, ...]] = {"": ()}
    stand_in = {"": ""}
    for parent in sorted(children, key=lambda module: (bool(module), module.count("."))):
        names = children[parent]
        runs = list(_runs([_likeness_in_list(name, likeness[_child(parent, name)]) for name in names]))
        outer, prefix = groups[parent], ""
        # A list of modules that holds one thing would only add a frame around a frame.
        if parent and parent not in contents and len(runs) == 1 and outer[-1].repeats == 1:
            outer, prefix = outer[:-1], f"{outer[-1].label}."
        for start, period, repeats in runs:
            members = names[start : start + period * repeats]
            if not prefix and parent and members[0].isdigit():
                labels = [f"{parent.rpartition('.')[2]}.{name}" for name in members]
            else:
                labels = [prefix + name for name in members]
            paths = [_child(stand_in[parent], name) for name in members]
            whole = f"{labels[0]} to {'.'.join(labels[-1].split('.')[-2:])}"
            for position, name in enumerate(members):
                label, path = labels[position % period], paths[position % period]
                if repeats == 1:
                    own: tuple[Group, ...] = (Group(label, "module", path),)
                elif period == 1:
                    own = (Group(whole, "module", path, repeats),)
                else:
                    own = (Group(whole, "module", f"{paths[0]}-{members[-1]}", repeats), Group(label, "module", path))
                groups[_child(parent, name)] = (*outer, *own)
                stand_in[_child(parent, name)] = path
    return groups


def is_within(module: str, outer: str) -> bool:
    return module == outer or module.startswith(f"{outer}.")


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _children(contents: Mapping[str, Hashable]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {"": []}
    for module in filter(None, contents):
        parent = ""
        for name in module.split("."):
            path = _child(parent, name)
            if path not in children:
                children[path] = []
                children[parent].append(name)
            parent = path
    return children


def _likeness(contents: Mapping[str, Hashable], children: dict[str, list[str]], apart: Sequence[str]) -> dict[str, int]:
    """A number for each module that is equal for modules that do the same."""
    numbers: dict[Hashable, int] = {}
    likeness: dict[str, int] = {}
    for module in sorted(filter(None, children), key=lambda module: -module.count(".")):
        inner = tuple((name, likeness[_child(module, name)]) for name in children[module])
        key = module if module in apart else (contents.get(module), inner)
        likeness[module] = numbers.setdefault(key, len(numbers))
    return likeness


def _likeness_in_list(name: str, likeness: int) -> Hashable:
    """Only numbered siblings fold: `query` and `key` are alike, but nobody calls them repeats."""
    return name.rstrip(digits), likeness


def _runs(items: list[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cover `items` with runs: where each starts, the length of its pattern, and how often that occurs."""
    start = 0
    while start < len(items):
        best = (1, 1)
        for period in range(1, _LONGEST_PERIOD + 1):
            end = start + period
            while end < len(items) and items[end] == items[end - period]:
                end += 1
            repeats = (end - start) // period
            if repeats > 1 and period * repeats > best[0] * best[1]:
                best = (period, repeats)
        yield start, *best
        start += best[0] * best[1]
