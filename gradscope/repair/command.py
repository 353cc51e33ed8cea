"""`gradscope fix` from the first run to the exit status."""

from __future__ import annotations

import sys

from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.render.console import open_console, write_lines
from gradscope.render.sources import Sources
from gradscope.render.terminal import finding_lines
from gradscope.render.wording import printable
from gradscope.repair.checks import identity
from gradscope.repair.search import Search
from gradscope.repair.workspace import Workspace, shown
from gradscope.report.settings import Settings
from gradscope.trial.result import Trial
from gradscope.trial.runner import NOTICE, trial_runner

_MOST_REPAIRS = 20


def fix_program(command: tuple[str, ...], settings: Settings, limit: int, apply: bool) -> int:
    _say(f"gradscope: the program will run several times. {NOTICE}")
    workspace = Workspace()
    with trial_runner(command, settings) as runner:
        trial = runner.run({}, limit)
        if not trial.alarms:
            return _nothing_to_repair(trial)
        trial = _repair_in_turn(Search(runner.run, workspace, _say), trial)
    sys.stdout.buffer.write(workspace.diff(trial.overlay))
    sys.stdout.flush()
    files = ", ".join(map(shown, sorted(trial.overlay)))
    if trial.overlay and apply:
        workspace.apply(trial.overlay)
        _say(f"gradscope: patched {files}.")
    elif trial.overlay:
        _say(f"gradscope: nothing was changed. Add --apply to patch {files}.")
    if trial.alarms:
        ending = "." if trial.overlay else ", and nothing was changed."
        _say(f"gradscope: {counted(len(trial.alarms), 'finding')} left to repair by hand{ending}")
    return int(bool(trial.alarms))


def _repair_in_turn(search: Search, trial: Trial) -> Trial:
    """Returns the run that has every proved patch in place."""
    given_up: set[tuple[str, ...]] = set()
    for _ in range(_MOST_REPAIRS):
        finding = next((other for other in trial.alarms if identity(other, trial) not in given_up), None)
        if finding is None:
            break
        _show(finding, trial)
        if repair := search.repair(finding, trial):
            _say(f"proved: {'; then '.join(repair.summaries)}")
            for check in repair.checks:
                _say(f"  - {check}")
            trial = repair.trial
        else:
            reason = "no candidate passed its trial" if search.trials else "there is no mechanical repair for this code"
            _say(f"no patch: {reason}. The help above says what to change.")
            given_up.add(identity(finding, trial))
    return trial


def _nothing_to_repair(trial: Trial) -> int:
    report = trial.report
    if report.exit_status != 0:
        print(trial.stderr, file=sys.stderr)
        _say(f"gradscope: the program ended with status {report.exit_status}, and not for a fault of autograd.")
    elif report.internal_errors:
        _say(f"gradscope: nothing was found, but the trace is incomplete: {report.internal_errors[0]}")
    elif not report.nodes:
        _say("gradscope: the program made no use of autograd, so nothing was checked.")
    else:
        further = " Raise --max-iterations to look further." if trial.reached_limit else ""
        _say(f"gradscope: nothing to repair in {counted(report.iterations, 'iteration')}.{further}")
        return 0
    return 1


def _show(finding: Finding, trial: Trial) -> None:
    console = open_console(sys.stderr)
    _say("")
    write_lines(console, finding_lines(finding, Sources(trial.report.records[finding.record]), console.width))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
