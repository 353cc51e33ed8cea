"""`%%time` often heads a training cell, and IPython compiles what is below it without keeping the source."""

from __future__ import annotations

import linecache
from typing import Any

from gradscope.capture.handle import TracerHandle

_FILENAMES = ("<timed exec>", "<timed eval>")


def keep_timed_source(shell: Any, cell: str, cell_name: str) -> None:
    """Call this before a cell runs."""
    heading, _, body = cell.lstrip().partition("\n")
    if "%time" not in cell or TracerHandle.current is None:
        return
    # The line magic uses the same file names, and must not be given an earlier cell's source.
    is_timed = heading.split()[0] == "%%time"
    source = shell.transform_cell(body) if is_timed else ""
    for filename in _FILENAMES:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        TracerHandle.current.rename_source(filename, f"{cell_name} below %%time" if is_timed else filename)
