"""The answer of `gradscope memory --format json`."""

from __future__ import annotations

from typing import Any

from gradscope.render.memory.breakdown import Breakdown, Part


def answer_data(breakdown: Breakdown) -> dict[str, Any]:
    profile = breakdown.profile
    return {
        "peak_bytes": profile.peak,
        "device": profile.device,
        "phase": profile.phase,
        "iteration": profile.iteration,
        "out_of_memory": profile.failed,
        "requested_bytes": breakdown.requested,
        "reserved_bytes": profile.reserved,
        "step_seconds": profile.step_seconds,
        "kinds": breakdown.kinds,
        "lines": [
            {"file": line.span.file, "line": line.span.line, "bytes": line.size, "parts": list(map(_part, line.parts))}
            for line in breakdown.lines
            if line.span is not None
        ],
        "modules": [{"name": share.name, "bytes": share.size, "kinds": share.kinds} for share in breakdown.modules],
        "patches": [
            {
                "summary": saving.summary,
                "peak_bytes": saving.peak,
                "step_seconds": saving.step_seconds,
                "checks": saving.checks,
                "diff": saving.diff,
            }
            for saving in profile.savings
        ],
        "notes": list(filter(None, [*breakdown.notes, breakdown.verdict])),
    }


def _part(part: Part) -> dict[str, Any]:
    largest = part.allocations[0]
    return {
        "bytes": part.size,
        "kind": part.kind,
        "reason": part.reason,
        "count": len(part.allocations),
        "shape": largest.shape,
        "dtype": largest.dtype or None,
    }
