"""`gradscope fix` from the first run to the exit status."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

from gradscope.findings import Finding
from gradscope.quantities import counted
from gradscope.record.keys import FindingKey
from gradscope.render.console import open_console, write_lines
from gradscope.render.sources import Sources
from gradscope.render.terminal import finding_lines
from gradscope.render.wording import printable
from gradscope.repair.outcome import Attempt, Outcome, outcome_data
from gradscope.repair.pruning import Patch, without_needless
from gradscope.repair.search import Search
from gradscope.repair.workspace import Workspace, shown
from gradscope.report.settings import Settings
from gradscope.trial.result import Overlay, Trial
from gradscope.trial.runner import NOTICE, trial_runner

_MOST_REPAIRS = 20


def fix_program(command: tuple[str, ...], settings: Settings, limit: int, apply: bool, as_json: bool = False) -> int:
    _say(f"gradscope: the program will run several times. {NOTICE}")
    workspace, outcome = Workspace(), Outcome()
    with trial_runner(command, settings) as runner:
        trial = runner.run({}, limit)
        had_alarms = bool(trial.alarms)
        trial = repair_all(runner.run, workspace, trial, outcome)
    overlay = workspace.changed(trial.overlay)
    outcome.diff, outcome.files = workspace.diff(overlay), [shown(file) for file in sorted(overlay)]
    if not as_json:
        sys.stdout.buffer.write(outcome.diff)
        sys.stdout.flush()
    try:
        if overlay and apply:
            workspace.apply(overlay)
            outcome.applied = True
        if had_alarms:
            _summarize(outcome, trial)
        else:
            outcome.problem = _nothing_to_repair(trial)
    finally:  # a patch that cannot be applied is still given
        if as_json:
            print(json.dumps(outcome_data(outcome, trial), indent=2))
    return int(bool(trial.alarms or outcome.problem))


def _summarize(outcome: Outcome, trial: Trial) -> None:
    files = ", ".join(outcome.files)
    if outcome.applied:
        _say(f"gradscope: patched {files}.")
    elif files:
        _say(f"gradscope: nothing was changed. Add --apply to patch {files}.")
    if trial.alarms:
        ending = "." if files else ", and nothing was changed."
        _say(f"gradscope: {counted(len(trial.alarms), 'finding')} left to repair by hand{ending}")


def repair_all(run: Callable[[Overlay, int], Trial], workspace: Workspace, trial: Trial, outcome: Outcome) -> Trial:
    """Takes the findings in turn, and returns the trial that has every patch in place."""
    search = Search(run, workspace, _say)
    patches: list[Patch] = []
    given_up: set[FindingKey] = set()
    for _ in range(_MOST_REPAIRS):
        finding = next((alarm for alarm in trial.alarms if trial.report.key_of(alarm) not in given_up), None)
        if finding is None:
            break
        _show(finding, trial)
        if repair := search.repair(finding, trial):
            _say(f"checked: {'; then '.join(patch.summary for patch in repair.patches)}")
            for check in repair.checks:
                _say(f"  - {check}")
            patches += repair.patches
            outcome.attempts.append(Attempt(trial.report, finding, repair.patches, repair.checks))
            trial = repair.trial
        else:
            _say(f"no patch: {_why_no_patch(search)}. The help above says what to change.")
            outcome.attempts.append(Attempt(trial.report, finding, failure=_why_no_patch(search)))
            given_up.add(trial.report.key_of(finding))

    def note_dropped(patch: Patch) -> None:
        _say(f"dropped, as a later patch makes it needless: {patch.summary}")
        outcome.dropped.append(patch)

    return without_needless(run, patches, trial, note_dropped)


def _why_no_patch(search: Search) -> str:
    if search.trials:
        return "no candidate passed its trial"
    if search.withheld:
        return "no candidate could be checked"
    return "there is no mechanical repair for this code"


def _nothing_to_repair(trial: Trial) -> str:
    """Says so, and returns what keeps the run from being a pass, if anything does."""
    report = trial.report
    if report.exit_status != 0:
        print(trial.stderr, file=sys.stderr)
        problem = f"the program ended with status {report.exit_status}, and not for a fault of autograd."
    elif report.internal_errors:
        problem = f"nothing was found, but the trace is incomplete: {report.internal_errors[0]}"
    elif not report.nodes:
        problem = "the program made no use of autograd, so nothing was checked."
    else:
        further = " Raise --max-iterations to look further." if trial.reached_limit else ""
        _say(f"gradscope: nothing to repair in {counted(report.iterations, 'iteration')}.{further}")
        return ""
    _say(f"gradscope: {problem}")
    return problem


def _show(finding: Finding, trial: Trial) -> None:
    console = open_console(sys.stderr)
    _say("")
    write_lines(console, finding_lines(finding, Sources(trial.report.records[finding.record]), console.width))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
