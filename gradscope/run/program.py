"""The first process of a run: it runs the user's program, and has the report made when that ends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from gradscope.api.notebook.cells import is_notebook
from gradscope.process import runner
from gradscope.process.shadowing import yield_names
from gradscope.run.plan import Plan, attach_children
from gradscope.run.recorder import Recorder
from gradscope.run.reporter_link import ReporterLink
from gradscope.run.supervisor import Supervisor
from gradscope.run.terminal import Terminal


def main(preloaded: Iterable[str]) -> NoReturn:
    plan = Plan.inherited()
    assert plan is not None
    terminal = Terminal()
    reporter = ReporterLink(plan, terminal)
    reporter.start_early()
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
