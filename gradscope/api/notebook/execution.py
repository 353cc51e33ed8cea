"""Runs a notebook's cells in this process, magics included, up to the first that fails."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradscope.api.notebook.cells import code_cells
from gradscope.api.notebook.timed import keep_timed_source
from gradscope.process.runner import Program


class _Compiler(CachingCompiler):
    cell_name = ""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.cell_name


class _Shell(InteractiveShell):
    """Leaves errors to the runner, which prints them as Python does: once, and on stderr."""

    swallowed_error: BaseException | None = None  # magics such as `%%capture` show an error and go on

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        self.swallowed_error = sys.exc_info()[1]

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        pass

    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib` asks for an event loop, which a run without a window does not need."""


def prepare(command: Sequence[str]) -> Program:
    path = Path(command[0]).absolute()
    cells = code_cells(path)
    sys.argv = list(command)
    os.chdir(path.parent)  # as Jupyter does
    shell = _Shell.instance(config=Config(HistoryManager={"enabled": False}), compiler_class=_Compiler)
    sys.path.insert(0, str(path.parent))
    warnings.filterwarnings("ignore", "To exit: use", module="IPython")
    return partial(_run_cells, shell, path, cells)


def _run_cells(shell: Any, path: Path, cells: dict[int, str]) -> None:
    for number, source in cells.items():
        shell.compile.cell_name = f"{path}, cell {number}"
        keep_timed_source(shell, source, shell.compile.cell_name)
        result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec or shell.swallowed_error
        if error is not None:
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith(str(path)):
                frames = frames.tb_next
            raise error.with_traceback(frames)
