"""`gradscope fix` from the first run to the exit status."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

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
from gradscope.trial.trials import Run, Trials

_WARNING = (
    "gradscope: the program will run several times. What it writes through Python's file functions and torch.save goes"
    " to a scratch folder. That does not cover the network, other programs, or libraries that write from native code."
)
_MOST_REPAIRS = 20


def fix_program(command: tuple[str, ...], settings: Settings, limit: int, apply: bool) -> int:
    _say(_WARNING)
    workspace = Workspace()
    with tempfile.TemporaryDirectory(prefix="gradscope-", ignore_cleanup_errors=True) as scratch:
        trials = Trials(command, settings, Path(scratch))
        run = trials.run({}, limit)
        if not run.alarms:
            return _nothing_to_repair(run)
        run = _repair_in_turn(Search(trials.run, workspace, _say), run)
    sys.stdout.buffer.write(workspace.diff(run.overlay))
    sys.stdout.flush()
    files = ", ".join(map(shown, sorted(run.overlay)))
    if run.overlay and apply:
        workspace.apply(run.overlay)
        _say(f"gradscope: patched {files}.")
    elif run.overlay:
        _say(f"gradscope: nothing was changed. Add --apply to patch {files}.")
    if run.alarms:
        ending = "." if run.overlay else ", and nothing was changed."
        _say(f"gradscope: {counted(len(run.alarms), 'finding')} left to repair by hand{ending}")
    return int(bool(run.alarms))


def _repair_in_turn(search: Search, run: Run) -> Run:
    """Returns the run that has every proved patch in place."""
    given_up: set[tuple[str, ...]] = set()
    for _ in range(_MOST_REPAIRS):
        finding = next((one for one in run.alarms if identity(one, run) not in given_up), None)
        if finding is None:
            break
        _show(finding, run)
        if repair := search.repair(finding, run):
            _say(f"proved: {'; then '.join(repair.summaries)}")
            for check in repair.checks:
                _say(f"  - {check}")
            run = repair.run
        else:
            reason = "no candidate passed its trial" if search.trials else "there is no mechanical repair for this code"
            _say(f"no patch: {reason}. The help above says what to change.")
            given_up.add(identity(finding, run))
    return run


def _nothing_to_repair(run: Run) -> int:
    report = run.report
    if report.exit_status != 0:
        print(run.errors, file=sys.stderr)
        _say(f"gradscope: the program ended with status {report.exit_status}, and not for a fault of autograd.")
    elif report.internal_errors:
        _say(f"gradscope: nothing was found, but the trace is incomplete: {report.internal_errors[0]}")
    elif not report.nodes:
        _say("gradscope: the program made no use of autograd, so nothing was checked.")
    else:
        further = "" if run.is_whole else " Raise --max-iterations to look further."
        _say(f"gradscope: nothing to repair in {counted(report.iterations, 'iteration')}.{further}")
        return 0
    return 1


def _show(finding: Finding, run: Run) -> None:
    console = open_console(sys.stderr)
    _say("")
    write_lines(console, finding_lines(finding, Sources(run.report.records[finding.record]), console.width))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
