"""The first process of a trial. It traces the program as `gradscope trace` does, and leaves only the record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from gradscope.process import runner
from gradscope.run.plan import Plan, attach_children
from gradscope.run.program import run_to_the_end
from gradscope.run.recorder import Recorder
from gradscope.run.supervisor import Supervisor
from gradscope.run.terminal import Terminal
from gradscope.trial.confine import confine_children


def run_trial(preloaded: Iterable[str]) -> NoReturn:
    plan = Plan.inherited()
    assert plan is not None
    supervisor = Supervisor(plan, Recorder(plan, Terminal(), lambda record, status, told_unsaved: status))
    attach_children()
    confine_children()
    run_to_the_end(runner.prepare(plan.command), supervisor, preloaded)
