"""Places in the user's source."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})  # what lies under one is not the user's source

StackId = int
"""An index into `Record.stacks`."""

Context = Literal[
    "checkpoint", "reentrant", "recomputation", "function", "optimizer", "scaler", "clipping", "loading", "sampling",
    "copying", "scoring", "graphing",
]  # fmt: skip
"""A part of torch that a call passed through. `function` is a custom `autograd.Function`, and `scoring` is
`Distribution.log_prob`. `graphing` is the warm-up of `make_graphed_callables`."""


class Span(Struct, frozen=True, array_like=True):
    """An expression. Columns are UTF-8 byte offsets, as in `ast`, and None when only the line is known."""

    file: str  # a key of `Record.sources`: an absolute path, or a name such as "<string>"
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None
    function: str = ""


class Stack(Struct, frozen=True, omit_defaults=True):
    frames: tuple[Span, ...] = ()  # the user's frames only, outermost first
    module: str = ""  # the innermost running nn.Module, such as "model.layers.0.linear"
    within: tuple[Context, ...] = ()
    library: str = ""  # the Python module that made the call, when that is not the user's code

    @property
    def span(self) -> Span | None:
        return self.frames[-1] if self.frames else None
