"""`gradscope memory` from the first trial to the exit status."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.memory.advice import measure_savings
from gradscope.memory.comparing import ran_well
from gradscope.record.folder import OutputFolder
from gradscope.render.folder import render_files
from gradscope.render.memory.answer import answer_data
from gradscope.render.memory.breakdown import Breakdown, measured_record
from gradscope.render.memory.terminal import print_advice, print_breakdown
from gradscope.render.wording import printable
from gradscope.report.settings import Settings
from gradscope.trial.result import Overlay, Trial
from gradscope.trial.runner import NOTICE, trial_runner


def measure_program(command: tuple[str, ...], settings: Settings, limit: int, out: Path, as_json: bool) -> int:
    folder = OutputFolder(out)
    folder.prepare()
    _say(f"gradscope: the program will run once, and again for each patch that is tried. {NOTICE}")
    with trial_runner(command, settings) as runner:

        def run(overlay: Overlay) -> Trial:
            return runner.run(overlay, limit, study="memory")

        trial = run({})
        record = measured_record(trial.report)
        if record is None or record.memory is None:
            raise GradscopeError(_why_nothing_was_measured(trial), 1)
        breakdown = Breakdown(trial.report, record, trial.reached_limit)
        is_answered = ran_well(trial) or record.memory.failed
        if not is_answered:
            _say(trial.stderr)
        if not as_json:
            print_breakdown(breakdown, sys.stdout)
        if is_answered:
            record.memory.savings = measure_savings(run, trial, record, _say)
    if as_json:
        print(json.dumps(answer_data(breakdown), indent=2))
    else:
        print_advice(breakdown, sys.stdout)
    trial.save_records(out)
    rendered = render_files(trial.report)
    try:
        messages = [*rendered.messages, *folder.write(rendered.files)]
    except OSError as error:
        raise GradscopeError(f"cannot save the report in {out}: {error.strerror}", 1) from None
    for message in (*messages, f"the picture is in {out / 'report.html'}"):
        _say(f"gradscope: {message}")
    return int(not is_answered)


def _why_nothing_was_measured(trial: Trial) -> str:
    report = trial.report
    if report.internal_errors:
        return f"memory could not be measured: {report.internal_errors[0]}"
    if not ran_well(trial):
        return f"the program failed before it made a tensor:\n{trial.stderr}"
    return "the program made no tensor, so there is nothing to measure"


def _say(message: str) -> None:
    for line in message.splitlines():
        print(printable(line), file=sys.stderr, flush=True)
