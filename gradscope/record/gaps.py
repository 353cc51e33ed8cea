"""What a record does not hold, so that no rule takes "not seen" for "did not happen"."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

GapKind = Literal[
    "backward-calls",
    "call-stacks",
    "checkpoint-shapes",
    "compiled-autograd",
    "compiled-operations",
    "compiled-region",
    "crossings",
    "cut-sources",
    "cuts",
    "ended-early",
    "failures",
    "gradient-events",
    "gradient-flow",
    "gradient-reads",
    "graph-nodes",
    "graph-replays",
    "graphs",
    "hidden-writes",
    "holder-searches",
    "kept-gradients",
    "late-lines",
    "leaves",
    "name-searches",
    "nan-hooks",
    "nan-scans",
    "operations",
    "quiet-iterations",
    "step-effects",
    "spikes",
    "timeline",
    "torch-feature",
    "trails",
    "values",
    "write-log",
    "zero-gradients",
]
"""Which sight was lost. docs/limits.md says what each kind costs."""


class Gap(Struct, omit_defaults=True):
    kind: GapKind
    first_iteration: int = 1
    dropped: int = 1  # how many facts, or chances to see one
    message: str = ""  # for the report; empty where the loss is detail that a user need not hear of
