"""Rewrites the JSON of each released format into the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradscope.record.gaps import GapKind

Json = dict[str, Any]

# Format 1 had sentences in the place of gaps.
_LIMIT_KINDS: dict[str, GapKind] = {
    "backward calls are not seen": "backward-calls",
    "a graph has more than": "graph-nodes",
    "call stacks": "call-stacks",
    "history was dropped": "cuts",
    "inside torch.compile": "compiled-region",
}
_LONGEST_HISTORY, _LONGEST_TIMELINE = 32, 200  # format 1 dropped later events, and did not say so
_PASSES_OF_A_LEAK, _LEVEL_WHEN_BOUNDED = 4, 3  # format 1 kept only what had passed these


def _from_format_1(record: Json) -> Json:
    gaps = [{"kind": _kind_of_limit(limit), "message": limit} for limit in record.pop("limits", [])]
    if any(len(history["events"]) >= _LONGEST_HISTORY for history in record.get("histories", [])):
        gaps.append({"kind": "gradient-events"})
    if len(record.get("timeline", [])) >= _LONGEST_TIMELINE:
        gaps.append({"kind": "timeline"})
    record["gaps"] = gaps
    record["observed"] = [[1, record["iterations"]]] if record.get("iterations") else []
    record["live_nodes"] = record.pop("piles", [])
    for nodes in record["live_nodes"]:
        nodes["rising"], nodes["freed"] = nodes.pop("iterations", 0), nodes.pop("spent", 0)
        if nodes["rising"]:
            nodes["passes"] = _PASSES_OF_A_LEAK
        if nodes.pop("bounded", False):
            nodes["level"] = _LEVEL_WHEN_BOUNDED
    return record


def _kind_of_limit(limit: str) -> GapKind:
    return next((kind for words, kind in _LIMIT_KINDS.items() if words in limit), "torch-feature")


MIGRATIONS: dict[int, Callable[[Json], Json]] = {1: _from_format_1}
"""Whoever raises `FORMAT` adds an entry for the old number."""
