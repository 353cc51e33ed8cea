"""The right form of `gradscope trace` or `fix` for a command that was put where the script belongs."""

import re
import shlex
import shutil
from pathlib import Path

from gradscope.errors import GradscopeError

_PYTHON = re.compile(r"py(thon[\d.]*)?(\.exe)?")
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")
_FORMS = {
    "torchrun": ("-m", "torch.distributed.run"),
    "accelerate": ("-m", "accelerate.commands.accelerate_cli"),
}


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
