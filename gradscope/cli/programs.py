"""Tells what a command was given to run: a program for this Python, or a launcher that starts its own."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from gradscope.errors import GradscopeError

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip", ".ipynb")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_PYTHON_OPTION = re.compile(r"-[bBEIOPqsuv]+|-[WX].+")  # those under which gradscope can run the program
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")
_OPTIONS_WITHOUT_EFFECT_ON_TRIALS = {"-u", "-B"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]  # what would follow `python` and its options; of a launcher, all its words
    python_options: tuple[str, ...] = ()
    is_launcher: bool = False


def checked_program(action: str, words: Sequence[str], is_module: bool) -> Program:
    """From what follows `gradscope ACTION` and its options."""
    first, *arguments = words
    if is_module:
        _check_module(first)
        return Program(("-m", *words))
    if _is_python_file(Path(first)):
        _check_script(Path(first))
        return Program(tuple(words))
    executable = shutil.which(first)
    if executable is None:
        raise GradscopeError(_why_no_command(action, first, arguments))
    if _is_this_python(executable):
        return _after_python(arguments) or Program(tuple(words), is_launcher=True)
    if _is_this_python(_interpreter_of(Path(executable))):  # a console script, such as torchrun
        return Program((executable, *arguments))
    return Program(tuple(words), is_launcher=True)


def checked_command(action: str, words: Sequence[str], is_module: bool) -> tuple[str, ...]:
    """What would follow `python`, for a command that runs trials."""
    program = checked_program(action, words, is_module)
    if program.is_launcher:
        raise GradscopeError(
            f"`gradscope {action}` cannot run {words[0]}: it keeps your files safe only from a script or a module "
            f"that runs in its own Python ({sys.executable}). Give it that script, as in "
            f"`gradscope {action} train.py`. `gradscope trace` takes any command."
        )
    if not _OPTIONS_WITHOUT_EFFECT_ON_TRIALS.issuperset(program.python_options):
        form = (words[0], *program.python_options, "-m", "gradscope", action, *program.command)
        raise GradscopeError(f"give Python's options to gradscope's own interpreter. Run: {shlex.join(form)}")
    return program.command


def _is_python_file(path: Path) -> bool:
    """Whether this is meant for Python, even if it cannot be run. A file is, unless it shows otherwise."""
    if os.path.isdir(path):  # a folder of settings may have the name of its command
        return (path / "__main__.py").is_file() or not shutil.which(path.name)
    if not os.path.exists(path):
        return path.suffix in _PYTHON_SUFFIXES and not shutil.which(str(path))
    if path.suffix in _PYTHON_SUFFIXES or not path.is_file():  # reading a pipe would empty it
        return True
    first_line = _first_line(path)
    if first_line.startswith(b"#!"):
        return b"python" in first_line
    return path.suffix not in _SHELL_SUFFIXES and not (b"\0" in first_line and os.access(path, os.X_OK))


def _why_no_command(action: str, first: str, arguments: list[str]) -> str:
    path = Path(first)
    if os.path.isfile(path):
        form = [os.path.join(os.curdir, first)]
        if not os.access(path, os.X_OK):
            form = [*(os.fsdecode(_first_line(path)).partition("#!")[2].split() or ["bash"]), first]
        form = ["gradscope", "trace", *form, *arguments]
        return f"{first} is neither a Python script nor a command. Run: {shlex.join(form)}"
    if _ASSIGNMENT.match(first):
        variable, _, value = first.partition("=")
        form = ["gradscope", action, *arguments]
        return f"set the variable before gradscope. Run: {variable}={shlex.quote(value)} {shlex.join(form)}"
    return f"cannot run {first}: no such file or command"


def _after_python(arguments: list[str]) -> Program | None:
    """None for what only the interpreter itself can run, such as `-c`."""
    position = 0
    while position < len(arguments):
        if arguments[position] in _PYTHON_OPTIONS_WITH_VALUES:
            position += 2
        elif _PYTHON_OPTION.fullmatch(arguments[position]):
            position += 1
        else:
            break
    options, command = tuple(arguments[:position]), tuple(arguments[position:])
    if len(command) > 1 and command[0] == "-m":
        _check_module(command[1])
    elif command and not command[0].startswith("-"):
        _check_script(Path(command[0]))
    else:
        return None
    return Program(command, options)


def _is_this_python(executable: str) -> bool:
    """Virtual environments link to one interpreter, so the folder has to agree too."""
    theirs, ours = Path(executable), Path(sys.executable)
    if not _PYTHON.fullmatch(theirs.name):
        return False
    return theirs.parent.resolve() == ours.parent.resolve() and theirs.resolve() == ours.resolve()


def _interpreter_of(script: Path) -> str:
    """The program that its `#!` line names, if that gives it no options."""
    first_line = _first_line(script)
    if not first_line.startswith(b"#!"):
        return ""
    match os.fsdecode(first_line[2:]).split():
        case [interpreter]:
            return interpreter
        case ["/usr/bin/env", name]:
            return shutil.which(name) or ""
    return ""


def _first_line(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.readline(500)
    except OSError:
        return b""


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
