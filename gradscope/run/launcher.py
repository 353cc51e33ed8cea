"""Runs a command that is not this Python, such as a shell script. Its interpreters attach as children."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from gradscope.errors import GradscopeError
from gradscope.record import store
from gradscope.record.folder import OutputFolder
from gradscope.record.model import Process, Record
from gradscope.run.plan import Plan, attach_children
from gradscope.run.reporter_link import ReporterLink
from gradscope.run.terminal import Terminal

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def launch(plan: Plan) -> NoReturn:
    OutputFolder(Path(plan.out)).prepare()
    reporter = ReporterLink(plan, Terminal())
    reporter.start_early()
    os.environ.update(plan.environment(os.environ))
    attach_children()

    child = _start(plan.command)
    _pass_signals_to(child)
    _save_record(plan, None)
    status = child.wait()
    _leave(reporter.report(_save_record(plan, status), status, told_unsaved=False))


def _start(command: tuple[str, ...]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, close_fds=False)  # as a shell would, for `3< file` and `<(command)`
    except OSError as error:
        if error.errno == errno.ENOEXEC and os.name == "posix":  # a shell runs a file with no `#!` line itself
            return _start(("sh", "-c", '"$@"', "sh", *command))
        cause = error.strerror
        if error.errno == errno.ENOENT:  # the file itself was there
            cause = "the interpreter that its `#!` line names does not exist"
        raise GradscopeError(f"cannot run {command[0]}: {cause}") from None


def _pass_signals_to(child: subprocess.Popen[bytes]) -> None:
    def pass_on(number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if child.returncode is not None:
            if name == "SIGINT":
                raise KeyboardInterrupt  # ends the wait for the report
        elif not (name in _FROM_KEYBOARD and _has_keyboard()):  # the terminal has sent it to the child as well
            child.send_signal(number)

    for name in _PASSED_ON:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)


def _has_keyboard() -> bool:
    if os.name != "posix":
        return True
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _save_record(plan: Plan, status: int | None) -> Record:
    """This process sees no autograd. Its record holds the command and the exit status of the whole run."""
    process = Process(
        plan.run_id,
        plan.command,
        plan.directory,
        exit_status=status,
        first=True,
        started=plan.started,
        updated=time.time(),
        ignore=plan.ignore,
        is_launcher=True,
    )
    record = Record(process=process)
    with suppress(OSError):  # the reporter meets the same disk, and says so
        store.save(record, store.record_path(Path(plan.out), plan.run_id, os.getpid()))
    return record


def _leave(status: int) -> NoReturn:
    """A negative status is a signal, of which this process then dies too."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of ours would replace the command's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
