"""What a picture shows, before it is written as DOT or as a tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradscope.record.places import Span
from gradscope.render.graphs.calls import Tally

BadgeKind = Literal[
    "failing", "origin", "carrier", "shared", "saved", "nonfinite", "spread", "flat", "held",
    "write", "cut", "unused", "holder", "root", "new", "gone", "carried",
]  # fmt: skip
ArrowKind = Literal["flow", "loop", "stale", "spread", "write", "cut", "unused", "holder"]


@dataclass(frozen=True)
class BadgeStyle:
    symbol: str  # with `word`, it keeps colour from being the only signal
    word: str
    meaning: str
    colour: str
    fill: str


_RED, _ORANGE, _PURPLE = ("#b91c1c", "#fee2e2"), ("#b45309", "#fef3c7"), ("#86198f", "#fae8ff")
_BLUE, _GREEN, _GREY = ("#1d4ed8", "#dbeafe"), ("#15803d", "#dcfce7"), ("#334155", "#e2e8f0")

# In order of precedence: a box with several badges takes the colours of the first.
BADGE_STYLES: dict[BadgeKind, BadgeStyle] = {
    "nonfinite": BadgeStyle("★", "starts here", "the first NaN or infinity", *_RED),
    "failing": BadgeStyle("✖", "fails here", "backward stops at this point", *_RED),
    "write": BadgeStyle("✎", "write", "changes a tensor in place", *_ORANGE),
    "cut": BadgeStyle("✂", "cut", "no gradient passes", *_RED),
    "unused": BadgeStyle("∅", "unused", "not part of the graph", *_ORANGE),
    "holder": BadgeStyle("⚑", "holder", "keeps the graph alive", *_ORANGE),
    "flat": BadgeStyle("⊘", "flat", "passes on only zeros", *_RED),
    "carrier": BadgeStyle("➜", "carrier", "links the old graph to the new", *_ORANGE),
    "saved": BadgeStyle("▣", "saved", "backward needs this value", *_BLUE),
    "origin": BadgeStyle("●", "origin", "where the value was made", *_BLUE),
    "shared": BadgeStyle("⇉", "shared", "several backward calls run through it", *_PURPLE),
    "held": BadgeStyle("■", "held", "still in memory", *_PURPLE),
    "spread": BadgeStyle("☆", "spread", "the NaN or infinity reaches it", *_PURPLE),
    "new": BadgeStyle("+", "new", "only in the second iteration", *_GREEN),
    "gone": BadgeStyle("\u2212", "gone", "only in the first iteration", *_ORANGE),
    "carried": BadgeStyle("➜", "carried over", "also part of the other iteration's graph", *_RED),
    "root": BadgeStyle("◎", "root", "where backward starts", *_GREY),
}


@dataclass(frozen=True)
class Group:
    """A frame around boxes."""

    label: str
    kind: Literal["module", "survivor", "plain"]
    module: str = ""  # its dotted path
    repeats: int = 1


@dataclass
class Box:
    title: str
    shape: str = ""
    lines: list[str] = field(default_factory=list)
    code: str = ""
    badges: dict[BadgeKind, str] = field(default_factory=dict)  # with their labels
    groups: tuple[Group, ...] = ()  # outermost first
    folded: bool = False  # it stands for several calls
    repeats: int = 1
    closed: Group | None = None  # the module that opening it would show
    tally: Tally | None = None  # None for a box that holds no node
    span: Span | None = None  # of such a box

    @property
    def variable(self) -> str:
        """The user's name for the result of a call or of a closed module."""
        if self.tally is None or (self.folded and self.closed is None):
            return ""
        return self.tally.last.variable

    @property
    def survivor(self) -> bool:
        return any(group.kind == "survivor" for group in self.groups)

    @property
    def badge_kinds(self) -> list[BadgeKind]:
        return [kind for kind in BADGE_STYLES if kind in self.badges]


@dataclass(frozen=True)
class Arrow:
    """From a value to what was computed from it, as indices into `Picture.boxes`."""

    source: int
    target: int
    kind: ArrowKind = "flow"


@dataclass
class Picture:
    title: str
    boxes: list[Box]
    arrows: list[Arrow]
    remarks: list[str] = field(default_factory=list)  # such as what was left out

    def groups(self) -> list[tuple[Group, ...]]:
        """Each group as the path that leads to it, parents first."""
        paths = (box.groups[:end] for box in self.boxes for end in range(1, len(box.groups) + 1))
        return list(dict.fromkeys(paths))
