"""The first process of a trial. It traces the program as `gradscope trace` does, and leaves only the record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from gradscope.capture.launch import runner
from gradscope.capture.launch.shadowing import yield_names
from gradscope.capture.trial.confine import confine_children
from gradscope.session.observer import Observer
from gradscope.session.plan import Plan, attach_children
from gradscope.session.recorder import Recorder
from gradscope.session.terminal import Terminal


def run_trial(preloaded: Iterable[str]) -> NoReturn:
    plan = Plan.inherited()
    assert plan is not None
    observer = Observer(plan, Recorder(plan, Terminal(), lambda record, status, told_unsaved: status))
    attach_children()
    confine_children()
    program = runner.prepare(plan.command)
    yield_names(preloaded)
    observer.begin()

    error = runner.run_user_code(program)
    if error is not None:
        observer.note_ending(error)
    status = runner.announce_ending(error)
    del error
    runner.wind_down()
    runner.leave(observer.finish(status))
