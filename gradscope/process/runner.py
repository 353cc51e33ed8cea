"""Runs a script or a module exactly as `python` does, from `sys.argv` to the last `atexit` handler."""

from __future__ import annotations

import atexit
import builtins
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NoReturn
from zipimport import ZipImportError, zipimporter

from gradscope.process.tracebacks import hide_own_frames

Program = Callable[[], object]
INTERRUPTED = -signal.SIGINT.value


def prepare(command: Sequence[str]) -> Program:
    """Set up `sys.argv`, `sys.path` and `__main__` for `python *command`, and return what then runs it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.orig_argv = [*sys.orig_argv[: -len(sys.argv)], *command]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        _search_first(os.getcwd())
        return partial(run_module, command[1])
    sys.argv = list(command)
    path = os.path.join(os.getcwd(), command[0])
    if os.path.isdir(path) or _is_zip(path):
        sys.path.insert(0, path)
        return partial(run_module, "__main__", False)
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return partial(_execute_file, loader, main)


def run_user_code(program: Program) -> BaseException | None:
    """Returns the exception that ended the program. The tracer's stack walks end at this function's name."""
    try:
        program()
    except BaseException as error:
        return error
    return None


def announce_ending(error: BaseException | None) -> int:
    """Print what Python prints when a program ends so, and return its exit status: negative for a signal."""
    flush_streams()
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        return _exit_status(error)
    hide_own_frames(error)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    hook_error = run_user_code(partial(sys.excepthook, type(error), error, error.__traceback__))
    if isinstance(hook_error, SystemExit):
        return _exit_status(hook_error)
    if hook_error is not None:
        hide_own_frames(hook_error)
        _print_error("Error in sys.excepthook:", hook_error)
        _print_error("\nOriginal exception was:", error)
    return INTERRUPTED if type(error) is KeyboardInterrupt else 1


def wind_down() -> None:
    """Wait for threads and run `atexit` handlers now, as multiprocessing does, so that the report covers them."""
    error = run_user_code(threading._shutdown)  # type: ignore[attr-defined]
    if error is not None:
        hide_own_frames(error)
        _print_error(f"Exception ignored in: {threading!r}", error)
        threading._shutdown = lambda: None  # type: ignore[attr-defined]  # Python waits only once
    run_user_code(atexit._run_exitfuncs)
    flush_streams()


def leave(status: int) -> NoReturn:
    if status != INTERRUPTED:
        sys.exit(status)
    # Python dies of SIGINT, after its usual clean-up, only if this exception reaches it. It has been printed already.
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # the script may have closed or replaced it
            stream.flush()


def _search_first(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, folder)


def _is_zip(path: str) -> bool:
    try:
        zipimporter(path)
    except ZipImportError:
        return False
    return True


def _execute_file(loader: SourceFileLoader | SourcelessFileLoader, main: ModuleType) -> None:
    if isinstance(loader, SourcelessFileLoader):
        code: Any = loader.get_code("__main__")
    else:  # from bytes, so that a BOM and a coding line are honoured
        code = compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _exit_status(error: SystemExit) -> int:
    if error.code is None:
        return 0
    if isinstance(error.code, int):
        return error.code & 0xFF if os.name == "posix" else error.code
    with suppress(Exception):
        print(error.code, file=sys.stderr or sys.__stderr__)
    return 1


def _print_error(heading: str, error: BaseException) -> None:
    with suppress(Exception):
        sys.stderr.write(heading + "\n")
    sys.__excepthook__(type(error), error, error.__traceback__)
