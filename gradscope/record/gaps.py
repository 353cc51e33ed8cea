"""What a record does not hold, so that no rule takes "not seen" for "did not happen"."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

GapKind = Literal[
    "graph-nodes", "graphs", "leaves", "checkpoint-shapes", "call-stacks", "cuts", "cut-sources", "crossings",
    "gradient-reads", "gradient-events", "timeline", "kept-gradients", "hidden-writes", "write-log",
    "holder-searches", "name-searches", "nan-hooks", "nan-scans", "zero-gradients", "failures", "compiled-operations",
    "compiled-region", "backward-calls", "operations", "torch-feature", "ended-early",
    "gradient-flow",
]  # fmt: skip
"""Which sight was lost. docs/limits.md says what each kind costs."""


class Gap(Struct, omit_defaults=True):
    kind: GapKind
    first_iteration: int = 1
    dropped: int = 1  # how many facts, or chances to see one
    message: str = ""  # for the report; empty where the loss is detail that a user need not hear of
