"""The last process of a run: it merges the records, fills the output folder and prints the report."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from gradscope.errors import GradscopeError
from gradscope.findings import Report
from gradscope.record import store
from gradscope.record.folder import OutputFolder
from gradscope.record.model import Record
from gradscope.record.runs import companions
from gradscope.render.folder import render_files
from gradscope.render.page.build import page_template
from gradscope.render.terminal import print_report
from gradscope.report.building import build_report, fails
from gradscope.run.plan import TOLD_UNSAVED, Plan

_SECONDS_FOR_STRAGGLERS = 3.0


def report_from_pipe() -> NoReturn:
    """Reads the first process's record from stdin, and exits with 0 if the run passes `--fail-on`."""
    plan = Plan.inherited()
    assert plan is not None
    try:
        first, out = store.decode(sys.stdin.buffer.read(), "the record"), Path(plan.out)
        report = build_report([first, *_awaited_companions(first, out)], first.process.exit_status)
        publish(report, out)
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as error:
        cause = error if isinstance(error, GradscopeError) else f"a fault in gradscope: {error!r}"
        sys.exit(f"gradscope: the report is incomplete, because of {cause}")
    sys.exit(int(plan.fail_on is not None and fails(report, plan.fail_on)))


def _awaited_companions(first: Record, out: Path) -> list[Record]:
    """Other ranks may end just after the first process: under Lightning, or when all of them get SIGTERM."""
    deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
    while True:
        others = companions(first, out)
        children = [other.process for other in others if other.process.run_id == first.process.run_id]
        if all(child.exit_status is not None for child in children) or time.monotonic() > deadline:
            return others
        time.sleep(0.2)


def publish(report: Report, out: Path) -> None:
    """Fill the prepared output folder, and print the report."""
    try:
        with ThreadPoolExecutor(1) as pool:  # the template loads while Graphviz works
            rendered = render_files(report, pool.submit(page_template).result)
        messages = [*rendered.messages, *OutputFolder(out).write(rendered.files)]
    except OSError as error:
        print_report(report, sys.stderr)
        if TOLD_UNSAVED not in sys.argv:
            print(f"gradscope: cannot save the report in {out}: {error.strerror}", file=sys.stderr)
        return
    except Exception:
        print_report(report, sys.stderr)  # the diagnosis never depends on the pictures
        raise
    for message in messages:
        print(f"gradscope: {message}", file=sys.stderr)
    directory = report.records[0].process.directory
    shown = out.relative_to(directory) if out.is_relative_to(directory) else out
    print_report(report, sys.stderr, out=shown, graphs=rendered.graphs)
