"""The first process of a trial. It traces the program as `gradscope trace` does, and leaves only the record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from gradscope.run.plan import Plan, attach_children
from gradscope.run.program import run_to_the_end
from gradscope.run.recorder import Recorder
from gradscope.run.supervisor import Supervisor
from gradscope.run.terminal import Terminal
from gradscope.trial.confine import confine, confine_children


def main(preloaded: Iterable[str]) -> NoReturn:
    confine()
    plan = Plan.inherited()
    assert plan is not None
    supervisor = Supervisor(plan, Recorder(plan, Terminal(), lambda record, status, told_unsaved: status))
    attach_children()
    confine_children()
    run_to_the_end(plan, supervisor, preloaded)
