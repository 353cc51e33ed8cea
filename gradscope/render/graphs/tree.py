"""A picture as a tree of text, for a remote shell."""

from __future__ import annotations

from gradscope.render.graphs.picture import Arrow, Box, Group, Picture
from gradscope.render.wording import printable

_Path = tuple[Group, ...]


def tree_text(picture: Picture) -> str:
    """Frames are the branches. Boxes are numbered from the top, and each names the boxes that feed it."""
    children: dict[_Path, dict[_Path | int, None]] = {(): {}}
    for index, box in enumerate(picture.boxes):
        for end in range(len(box.groups)):
            children.setdefault(box.groups[:end], {})[box.groups[: end + 1]] = None
        children.setdefault(box.groups, {})[index] = None

    rows: list[tuple[str, str, _Path | int]] = []  # the prefix of the first line, that of the others, the item
    pending: list[tuple[str, str, _Path | int]] = [("", "", ())]
    while pending:
        _, below, item = row = pending.pop()
        rows.append(row)
        if not isinstance(item, int):
            for position, child in enumerate(reversed(children[item])):
                branch, stem = ("├─ ", "│  ") if position else ("└─ ", "   ")
                pending.append((below + branch, below + stem, child))

    numbers = {item: number for number, item in enumerate((item for *_, item in rows if isinstance(item, int)), 1)}
    lines = [picture.title]
    for first, below, item in rows[1:]:
        if isinstance(item, int):
            arrows = [arrow for arrow in picture.arrows if arrow.target == item]
            heading = f"#{numbers[item]} {_box_heading(picture.boxes[item])}{_feeders(arrows, numbers)}"
            lines += [first + heading, *(f"{below}   {line}" for line in picture.boxes[item].lines)]
        else:
            lines.append(first + _group_heading(item[-1]))
    legend = "← the boxes that feed it   ↺ from the previous repeat   \u00d7N repeats   ◇ parameters"
    return "".join(printable(line) + "\n" for line in [*lines, *picture.remarks, legend])


def _group_heading(group: Group) -> str:
    survives = " [survivors]" if group.kind == "survivor" else ""
    return group.label + (f", \u00d7{group.repeats:,}" if group.repeats > 1 else "") + survives


def _box_heading(box: Box) -> str:
    marks = (f"[{f'{kind} {box.badges[kind]}'.strip()}]" for kind in box.badge_kinds)
    title = f"{box.variable} = {box.title}" if box.variable else box.title
    parts = [title, box.shape, f"\u00d7{box.repeats:,}" if box.repeats > 1 else "", *marks]
    return " ".join(part for part in parts if part)


def _feeders(arrows: list[Arrow], numbers: dict[int, int]) -> str:
    text = ""
    for symbol, loops in (("←", False), ("↺", True)):
        if sources := sorted(numbers[arrow.source] for arrow in arrows if (arrow.kind == "loop") == loops):
            text += f"  {symbol} {', '.join(f'#{number}' for number in sources)}"
    return text
