"""Replaces the command line's process by a fresh interpreter, so that the program inherits none of its imports."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from gradscope.api.notebook.cells import code_cells, is_notebook
from gradscope.errors import GradscopeError
from gradscope.record.folder import OutputFolder
from gradscope.run.plan import ENTRY, Plan


def start(plan: Plan) -> NoReturn:
    if plan.command[0] == "-m":
        _check_module(plan.command[1])
    else:
        _check_script(Path(plan.command[0]))
    OutputFolder(Path(plan.out)).prepare()
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False) and not os.environ.get("PYTHONUNBUFFERED"):
        flags.append("-u")
    command = [sys.executable, *flags, ENTRY, "trace"]
    environment = plan.environment(os.environ)
    if os.name == "posix":  # the program keeps this process id, and so receives its signals itself
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment))


def _check_module(name: str) -> None:
    package = name.partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise GradscopeError(f"no module named {name!r}")


def _check_script(script: Path) -> None:
    if script.is_dir():
        if not (script / "__main__.py").is_file():
            raise GradscopeError(f"cannot run {script}: it is a folder with no __main__.py")
    elif not script.exists():
        raise GradscopeError(f"cannot run {script}: no such file")
    elif not os.access(script, os.R_OK):
        raise GradscopeError(f"cannot run {script}: permission denied")
    elif is_notebook(script.name):
        code_cells(script)
        if find_spec("IPython") is None:
            raise GradscopeError(f"running {script} needs IPython: pip install ipython")
