"""A picture in the DOT language. Box `n` gets the id `bn` in the SVG, and group `n` the id `gn`."""

from __future__ import annotations

import html
import textwrap
from dataclasses import replace

import graphviz

from gradscope.quantities import counted
from gradscope.render.graphs.picture import BADGE_STYLES, Arrow, ArrowKind, Box, Group, Picture
from gradscope.render.wording import printable, shorten

# Fonts of equal widths, so that a picture that was measured on one system fits its boxes on another.
_SANS = "Helvetica,Arial,Liberation Sans,sans-serif"
_MONO = "Menlo,DejaVu Sans Mono,Liberation Mono,Courier New,monospace"
_INK, _MUTED, _LINE, _RED = "#0f172a", "#55657a", "#94a3b8", "#dc2626"
_BOX_COLUMNS, _TITLE_COLUMNS = 52, 70
_MANY_BOXES = 80
# Graphviz places a hidden node wherever an arrow passes a row of boxes, and its time grows steeply with them.
_MOST_ROWS_PASSED = 900

_ARROWS: dict[ArrowKind, dict[str, str]] = {
    "flow": {},
    "loop": {"style": "dashed", "color": _MUTED},
    "stale": {"color": _RED, "penwidth": "2.4"},
    "spread": {"color": BADGE_STYLES["spread"].colour, "penwidth": "2.4"},
    "write": {"color": BADGE_STYLES["write"].colour, "penwidth": "2.4", "arrowhead": "normalnormal"},
    "cut": {"color": _RED, "penwidth": "2", "style": "dashed", "arrowhead": "tee", "arrowsize": "1.3"},
    "unused": {"color": BADGE_STYLES["unused"].colour, "penwidth": "2", "style": "dotted", "arrowhead": "odot"},
    "holder": {"color": BADGE_STYLES["holder"].colour, "penwidth": "2", "dir": "back", "arrowtail": "diamond"},
}
_ARROW_WORDS: dict[ArrowKind, str] = {
    "write": "overwrites",
    "cut": "value only",
    "unused": "never arrives",
    "holder": "holds",
}


def dot_source(picture: Picture) -> str:
    picture = _without_longest_arrows(picture)
    dot = graphviz.Digraph("gradscope")
    dot.attr(fontname=_SANS, fontcolor=_INK, bgcolor="white", pad="0.2", nodesep="0.28", ranksep="0.26")
    dot.attr(labelloc="t", labeljust="l", newrank="true", label=_heading(picture))
    if len(picture.boxes) > _MANY_BOXES:
        dot.attr(nslimit="2", mclimit="0.3")
    dot.attr("node", shape="box", style="rounded,filled", fillcolor="white", color=_LINE, margin="0.12,0.06")
    dot.attr("node", fontname=_SANS, fontsize="11", fontcolor=_INK, height="0.3")
    dot.attr("edge", color=_LINE, arrowsize="0.65", fontname=_SANS, fontsize="10")

    # A graph has only one label, so the legend is that of an unseen frame around everything.
    everything = graphviz.Digraph("cluster_all")
    everything.attr(label=_legend(picture), labelloc="b", peripheries="0", margin="4")
    clusters: dict[tuple[Group, ...], graphviz.Digraph] = {(): everything}
    for index, path in enumerate(picture.groups()):
        clusters[path] = graphviz.Digraph(f"cluster_{index}", graph_attr=_group_attributes(path, index))
    for index, box in enumerate(picture.boxes):
        clusters[box.groups].node(f"b{index}", **_box_attributes(box, index))
    for path in sorted(filter(None, clusters), key=len, reverse=True):
        clusters[path[:-1]].subgraph(clusters[path])
    dot.subgraph(everything)

    for arrow in picture.arrows:
        ends, attributes = (arrow.source, arrow.target), _ARROWS[arrow.kind].copy()
        if arrow.kind == "loop":
            # Laid out as if it pointed down, it does not pull the start of the loop below its end.
            ends, attributes["dir"] = (arrow.target, arrow.source), "back"
        if word := _ARROW_WORDS.get(arrow.kind):
            attributes |= {"label": f"  {word}", "fontcolor": attributes["color"]}
        dot.edge(f"b{ends[0]}", f"b{ends[1]}", **attributes)
    return str(dot.source)


def _without_longest_arrows(picture: Picture) -> Picture:
    rows = [0] * len(picture.boxes)
    for upper, lower in sorted(sorted((arrow.source, arrow.target)) for arrow in picture.arrows):
        rows[lower] = max(rows[lower], rows[upper] + 1)
    # A box keeps its nearest input, however far that is, and an arrow that is part of a story always stays.
    fed: set[int] = set()
    kept: set[Arrow] = set()
    room = _MOST_ROWS_PASSED
    lengths = {arrow: abs(rows[arrow.target] - rows[arrow.source]) for arrow in picture.arrows}
    for arrow in sorted(lengths, key=lengths.__getitem__):
        room -= lengths[arrow]
        if room >= 0 or arrow.target not in fed or arrow.kind not in ("flow", "loop"):
            kept.add(arrow)
            fed.add(arrow.target)
    if len(kept) == len(lengths):
        return picture
    remarks = [*picture.remarks, f"Left out: {counted(len(lengths) - len(kept), 'long arrow')}."]
    return replace(picture, arrows=[arrow for arrow in picture.arrows if arrow in kept], remarks=remarks)


def _group_attributes(path: tuple[Group, ...], index: int) -> dict[str, str]:
    group = path[-1]
    label = shorten(group.label, _BOX_COLUMNS) + (f", \u00d7{group.repeats:,}" if group.repeats > 1 else "")
    look = {"style": "rounded,filled", "color": "#cbd5e1", "fillcolor": "#f8fafc", "penwidth": "1"}
    colour = _MUTED
    if group.kind == "survivor":
        look |= {"style": "rounded,filled,dashed", "color": _RED, "fillcolor": "#fff7f7", "penwidth": "2"}
        colour = _RED
    elif group.kind == "module":
        look |= {"color": "#a5b8d4", "fillcolor": "#f1f5fb" if len(path) % 2 else "#e4ecf8"}
        look["penwidth"] = "2.4" if group.repeats > 1 else "1"
        colour = "#1e3a8a"
    return look | {
        "id": f"g{index}",
        "class": f"{group.kind}-group",
        "label": f"<{_text(label, colour, 12, bold=True)}>",
        "labelloc": "t",
        "peripheries": "1",
        "margin": "10",
    }


def _box_attributes(box: Box, index: int) -> dict[str, str]:
    rows = _badge_rows(box)
    repeats = f"\u00d7{box.repeats:,}" if box.repeats > 1 else ""
    heading = [
        _text(f"{shorten(box.variable, _BOX_COLUMNS // 2)} = ", "#1d4ed8", bold=True) if box.variable else "",
        _text(shorten(box.title, _BOX_COLUMNS), bold=True),
        _text(f"  {shorten(box.shape, _BOX_COLUMNS)}", _MUTED) if box.shape else "",
        _text(f"  {repeats}", "#1d4ed8", bold=True) if repeats else "",
    ]
    rows.append("".join(heading))
    if box.code:
        rows.append(_text(shorten(box.code, _BOX_COLUMNS), face=_MONO))
    rows += [_small(shorten(line, _BOX_COLUMNS + 8)) for line in box.lines]

    classes = [*box.badge_kinds, *(["survivor"] * box.survivor), *(["folded"] * box.folded)]
    attributes = {"id": f"b{index}", "label": _table([[row] for row in rows if row]), "class": " ".join(classes)}
    if box.folded or box.repeats > 1:
        attributes |= {"shape": "box3d", "style": "filled", "margin": "0.14,0.08"}
    elif box.tally is None:
        attributes |= {"shape": "note", "style": "filled"}
    if box.badges:
        kind = box.badge_kinds[0]
        style = BADGE_STYLES[kind]
        quiet = kind in ("root", "spread", "held", "shared", "carried")
        attributes |= {"color": style.colour, "fillcolor": style.fill, "penwidth": "1.1" if quiet else "2.4"}
    return attributes


def _badge_rows(box: Box) -> list[str]:
    rows: list[str] = []
    bare: list[str] = []
    for kind in box.badge_kinds:
        style = BADGE_STYLES[kind]
        tag = _text(f"{style.symbol} {style.word.upper()}  ", style.colour, bold=True)
        label = box.badges[kind].removeprefix(f"{style.word} ")
        prose = _prose(label, _BOX_COLUMNS, style.colour, 11)
        if not prose:
            bare.append(tag)
        elif len(label) + len(style.word) < _BOX_COLUMNS - 8:
            rows.append(tag + prose[0])
        else:
            rows += [tag, *prose]
    return [*rows, "".join(bare)]


def _heading(picture: Picture) -> str:
    rows = _prose(picture.title, _TITLE_COLUMNS, _INK, 15, bold=True)
    rows += [_text(remark, _MUTED) for remark in picture.remarks]
    return _table([[row] for row in rows])


def _legend(picture: Picture) -> str:
    boxes = picture.boxes
    entries = [("↓", _MUTED, "the forward pass; gradients run against the arrows")]
    if any(box.survivor for box in boxes):
        entries.append(("╍╍", _RED, "dashed frame: nodes that survive from earlier"))
    if any(box.folded or box.repeats > 1 for box in boxes):
        entries.append(("❒", _MUTED, "a deep box stands for many; \u00d7N counts repeats"))
    if any(arrow.kind == "loop" for arrow in picture.arrows):
        entries.append(("⇡", _MUTED, "dashed arrow: into the next repeat"))
    if any(line.startswith("◇") for box in boxes for line in box.lines):
        entries.append(("◇", _MUTED, "parameters that the operation uses"))
    used = {kind for box in boxes for kind in box.badges}
    badges = [
        (style.symbol, style.colour, f"{style.word}: {style.meaning}")
        for kind, style in BADGE_STYLES.items()
        if kind in used
    ]
    cells = [[_text(symbol, colour, 10), _small(f" {text}    ")] for symbol, colour, text in badges + entries]
    half = (len(cells) + 1) // 2
    rows = [[cell for entry in cells[row::half] for cell in entry] for row in range(half)]
    return _table([[" "], *rows])


def _prose(text: str, columns: int, colour: str, size: int, *, bold: bool = False) -> list[str]:
    """A label in rows, with the names that stand in backticks set as code."""
    rows = []
    is_name = False
    for line in textwrap.wrap(text, columns, break_on_hyphens=False, max_lines=5, placeholder=" …"):
        row = ""
        for position, piece in enumerate(line.split("`")):
            is_name ^= position > 0
            row += _text(piece, colour, size, bold=bold or is_name, face=_MONO if is_name else _SANS)
        rows.append(row)
    return rows


def _small(text: str) -> str:
    # Graphviz rounds each glyph to whole pixels, which makes small text a little narrower than browsers draw it.
    return _text(text + " " * (len(text) // 12), _MUTED, 10)


def _text(text: str, colour: str = _INK, size: int = 11, *, bold: bool = False, face: str = _SANS) -> str:
    if not text:
        return ""
    # Graphviz expands escapes such as \N in HTML labels too.
    escaped = html.escape(printable(text)).replace("\\", "\\\\")
    if escaped.startswith(" "):  # a browser drops a leading space, which would join this to the text before it
        escaped = f"&#160;{escaped[1:]}"
    weighted = f"<b>{escaped}</b>" if bold else escaped
    return f'<font face="{face}" color="{colour}" point-size="{size}">{weighted}</font>'


def _table(rows: list[list[str]]) -> str:
    body = "".join("<tr>" + "".join(f'<td align="left">{cell}</td>' for cell in row) + "</tr>" for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{body}</table>>'
