"""The first process of a run: it runs the user's program, and has the report made when that ends."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable
from typing import NoReturn

from gradscope.api.notebook.cells import is_notebook
from gradscope.process import runner
from gradscope.process.shadowing import yield_names
from gradscope.record.model import Record
from gradscope.record.store import encode
from gradscope.run.plan import ENTRY, TOLD_UNSAVED, Plan, attach_children
from gradscope.run.recorder import Recorder
from gradscope.run.supervisor import Supervisor
from gradscope.run.terminal import Terminal

GATE_FAILED = 3


def main(preloaded: Iterable[str]) -> NoReturn:
    plan = Plan.inherited()
    assert plan is not None
    terminal = Terminal()
    reporter = _Reporter(plan, terminal)
    supervisor = Supervisor(plan, Recorder(plan, terminal, reporter.report))
    attach_children()
    run_to_the_end(plan, supervisor, preloaded)


def run_to_the_end(plan: Plan, supervisor: Supervisor, preloaded: Iterable[str]) -> NoReturn:
    program = _prepare(plan.command)
    yield_names(preloaded)
    supervisor.begin()

    error = runner.run_user_code(program)
    if error is not None:
        supervisor.note_ending(error)
    status = runner.announce_ending(error)
    del error  # as in Python, the frames that a SystemExit holds are released before `atexit` handlers run
    runner.wind_down()
    runner.leave(supervisor.finish(status))


def _prepare(command: tuple[str, ...]) -> runner.Program:
    if not is_notebook(command[0]):
        return runner.prepare(command)
    from gradscope.api.notebook import execution  # imports IPython

    return execution.prepare(command)


class _Reporter:
    """Reports from a process of its own, which nothing that the program did to this one can disturb."""

    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self._plan = plan
        self._terminal = terminal
        self._command = [sys.executable, ENTRY, "report"]
        self._environment = plan.environment(os.environ)

    def report(self, record: Record, status: int, told_unsaved: bool) -> int:
        try:
            passed = not subprocess.run(
                [*self._command, TOLD_UNSAVED] if told_unsaved else self._command,
                input=encode(record),  # not through the folder, whose disk may be full
                stdout=subprocess.DEVNULL,
                stderr=self._terminal.descriptor,
                cwd=self._plan.directory if os.path.isdir(self._plan.directory) else None,
                env=self._environment,
            ).returncode
        except (OSError, KeyboardInterrupt) as error:
            self._terminal.say(f"the report was not finished ({error!r}); try `gradscope report {self._plan.out}`")
            passed = False
        return GATE_FAILED if status == 0 and self._plan.fail_on and not passed else status
