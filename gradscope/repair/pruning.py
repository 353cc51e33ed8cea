"""Drops the patches that later ones have made needless."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradscope.repair.checks import is_same_training
from gradscope.trial.result import Overlay, Trial


@dataclass(frozen=True)
class Patch:
    summary: str
    before: Overlay  # of each file that it changes
    after: Overlay


def without_needless(
    run: Callable[[Overlay, int], Trial], patches: Sequence[Patch], trial: Trial, on_drop: Callable[[Patch], None]
) -> Trial:
    """`trial` has all the patches in place. One is needless if the program trains just the same without it."""
    for patch in patches[:-1]:
        reverted = {file: _reverted(old, patch.after[file], trial.overlay[file]) for file, old in patch.before.items()}
        if None in reverted.values():
            continue
        overlay = {file: reverted.get(file) or content for file, content in trial.overlay.items()}
        shorter = run(overlay, trial.max_iterations)
        if is_same_training(trial, shorter):
            on_drop(patch)
            trial = shorter
    return trial


def _reverted(before: bytes, after: bytes, latest: bytes) -> bytes | None:
    """`latest` without the change from `before` to `after`, or None if a later change touches the same lines."""
    old, new, lines = (content.splitlines(keepends=True) for content in (before, after, latest))
    kept = difflib.SequenceMatcher(None, new, lines, autojunk=False).get_matching_blocks()
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for kind, old_start, old_end, start, end in reversed(changes):
        if kind == "equal":
            continue
        block = next((block for block in kept if block.a <= start and end <= block.a + block.size), None)
        if block is None:
            return None
        shift = block.b - block.a
        lines[start + shift : end + shift] = old[old_start:old_end]
    return b"".join(lines)
