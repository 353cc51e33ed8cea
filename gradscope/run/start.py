"""Replaces the command line's process by a fresh interpreter, so that the program inherits none of its imports."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gradscope.record.folder import OutputFolder
from gradscope.run.plan import ENTRY, Plan


def start(plan: Plan, python_options: Sequence[str] = ()) -> NoReturn:
    OutputFolder(Path(plan.out)).prepare()
    command = interpreter_command("gradscope.run.program", python_options)
    environment = plan.environment(os.environ)
    if os.name == "posix":  # the program keeps this process id, and so receives its signals itself
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment))


def interpreter_command(module: str, python_options: Sequence[str] = ()) -> list[str]:
    """Starts an interpreter with this one's options and the given ones, which calls the module's `main`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False) and not os.environ.get("PYTHONUNBUFFERED"):
        flags.append("-u")
    return [sys.executable, *flags, *python_options, ENTRY, module]
