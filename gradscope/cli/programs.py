"""Checks what a command was given to run, and names the right form where that is no script or module."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from gradscope.errors import GradscopeError

_PYTHON = re.compile(r"py(thon[\d.]*)?(\.exe)?")
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")
_FORMS = {
    "torchrun": ("-m", "torch.distributed.run"),
    "accelerate": ("-m", "accelerate.commands.accelerate_cli"),
}


def checked_command(action: str, words: Sequence[str], is_module: bool) -> tuple[str, ...]:
    """What would follow `python`, from the script and arguments given to `gradscope ACTION`."""
    if is_module:
        _check_module(words[0])
        return ("-m", *words)
    refuse_launcher(action, *words)
    _check_script(Path(words[0]))
    return tuple(words)


def refuse_launcher(action: str, script: str, *arguments: str) -> None:
    path = Path(script)
    if _PYTHON.fullmatch(path.name) and not path.is_dir():
        form = ("gradscope", action, *(_after_python(arguments) or ("train.py",)))
        raise GradscopeError(f"leave out {script}: gradscope starts Python itself. Run: {shlex.join(form)}")
    if path.exists():
        return
    if script == "pytest":
        form = ("pytest", "--gradscope", *arguments)
    elif script in _FORMS:
        form = ("gradscope", action, *_FORMS[script], *arguments)
    elif (program := shutil.which(script)) and _is_python_script(program):
        form = ("gradscope", action, program, *arguments)
    else:
        return
    raise GradscopeError(f"{script} is a command, not a script. Run: {shlex.join(form)}")


def _check_module(name: str) -> None:
    package = name.partition(".")[0]
    if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise GradscopeError(f"no module named {name!r}")


def _check_script(script: Path) -> None:
    from gradscope.api.notebook.cells import code_cells, is_notebook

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


def _after_python(arguments: tuple[str, ...]) -> tuple[str, ...]:
    """Without the interpreter's own options, which gradscope would take for its own."""
    while arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        if arguments[0] == "-c":
            return ()
        arguments = arguments[2 if arguments[0] in _PYTHON_OPTIONS_WITH_VALUES else 1 :]
    return arguments


def _is_python_script(program: str) -> bool:
    try:
        with open(program, "rb") as file:
            first = file.readline(500)
    except OSError:
        return False
    return first.startswith(b"#!") and b"python" in first
