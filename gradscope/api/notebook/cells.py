"""Reads the code of an .ipynb file."""

from __future__ import annotations

from pathlib import Path

import msgspec

from gradscope.errors import GradscopeError


class _Metadata(msgspec.Struct):
    tags: list[str] = []


class _Cell(msgspec.Struct):
    cell_type: str
    source: str | list[str] = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)

    @property
    def is_run(self) -> bool:
        return self.cell_type == "code" and "skip-execution" not in self.metadata.tags  # as in nbclient


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def is_notebook(script: str) -> bool:
    return script.lower().endswith(".ipynb")


def code_cells(path: Path) -> dict[int, str]:
    """By position in the notebook, from 1, counting cells of every kind."""
    try:
        cells = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Notebook).cells
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise GradscopeError(f"cannot run {path}: it is not a notebook of format 4: {error}") from None
    return {number: "".join(cell.source) for number, cell in enumerate(cells, 1) if cell.is_run}
