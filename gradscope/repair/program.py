"""The first process of a trial. It traces the program as `gradscope trace` does, and leaves only the record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from gradscope.capture.launch import runner
from gradscope.capture.trial.confine import confine_children
from gradscope.session.plan import Plan, attach_children
from gradscope.session.program import run_to_the_end
from gradscope.session.recorder import Recorder
from gradscope.session.supervisor import Supervisor
from gradscope.session.terminal import Terminal


def run_trial(preloaded: Iterable[str]) -> NoReturn:
    plan = Plan.inherited()
    assert plan is not None
    supervisor = Supervisor(plan, Recorder(plan, Terminal(), lambda record, status, told_unsaved: status))
    attach_children()
    confine_children()
    run_to_the_end(runner.prepare(plan.command), supervisor, preloaded)
