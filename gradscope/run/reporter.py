"""A process beside the run. It logs findings as they come, then merges the records and writes the report."""

from __future__ import annotations

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gradscope.errors import GradscopeError
from gradscope.findings import Report
from gradscope.process.tracebacks import print_if_debugging
from gradscope.record import store
from gradscope.record.folder import OutputFolder
from gradscope.record.model import Record
from gradscope.record.runs import companions
from gradscope.render.folder import render_files
from gradscope.render.page.build import page_template
from gradscope.render.terminal import print_report
from gradscope.report.building import build_report, fails
from gradscope.run.live_log import LiveLog
from gradscope.run.plan import FAILED, PASSED, REQUEST_HEADER, Plan
from gradscope.run.terminal import Terminal

_SECONDS_FOR_STRAGGLERS = 3.0
_POLL_SECONDS = 0.25
_NOTHING_TRACED = (
    "gradscope: if the command did train, its Python was not reached. That Python needs gradscope installed, and the "
    "variables PYTHONPATH and GRADSCOPE_RUN: write `PYTHONPATH=src:$PYTHONPATH`, not `PYTHONPATH=src`."
)


def serve() -> NoReturn:
    """Waits for the first process's last record on stdin, and answers on stdout whether the run passes `--fail-on`."""
    plan = Plan.inherited()
    assert plan is not None
    request = _await_request(plan)
    with suppress(OSError):
        os.unlink(plan.turns_file)
    if request is not None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        answer = PASSED if _report(plan, *request) else FAILED
        with suppress(OSError):
            sys.stderr.flush()
            os.write(sys.stdout.fileno(), answer)
    os._exit(0)  # whoever reads the run's stderr would wait for the interpreter's clean-up


def _await_request(plan: Plan) -> tuple[bytes, bool] | None:
    log = LiveLog(plan, Terminal())
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(_read_request)
        try:
            page_template()
            while not plan.pdb and not wait([request], _POLL_SECONDS).done:  # a line would land in the debugger
                log.poll()
            if request.result() is None:
                log.flush()
        except Exception as error:  # the report meets the same fault, and tells of it
            print_if_debugging(error)
        return request.result()


def _read_request() -> tuple[bytes, bool] | None:
    """None if the first process is gone."""
    header = sys.stdin.buffer.read(REQUEST_HEADER.size)
    if len(header) < REQUEST_HEADER.size:
        return None
    length, told_unsaved = REQUEST_HEADER.unpack(header)
    return sys.stdin.buffer.read(length), told_unsaved


def _report(plan: Plan, data: bytes, told_unsaved: bool) -> bool:
    """Returns whether the run passes `--fail-on`."""
    try:
        first, out = store.decode(data, "the record"), Path(plan.out)
        others = _awaited_companions(first, out)
        report = build_report([first, *others], first.process.exit_status)
        publish(report, out, told_unsaved)
        if plan.is_launcher and not others:
            print(_NOTHING_TRACED, file=sys.stderr)
    except KeyboardInterrupt:
        return False
    except Exception as error:
        cause = error if isinstance(error, GradscopeError) else f"a fault in gradscope: {error!r}"
        with suppress(OSError):
            print(f"gradscope: the report is incomplete, because of {cause}", file=sys.stderr)
        return False
    return plan.fail_on is None or not fails(report, plan.fail_on)


def _awaited_companions(first: Record, out: Path) -> list[Record]:
    """Other ranks may end just after the first process: under Lightning, or when all of them get SIGTERM."""
    deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
    while True:
        others = companions(first, out)
        children = [other.process for other in others if other.process.run_id == first.process.run_id]
        if all(child.exit_status is not None for child in children) or time.monotonic() > deadline:
            return others
        time.sleep(0.2)


def publish(report: Report, out: Path, told_unsaved: bool = False) -> None:
    """Fill the prepared output folder, and print the report."""
    try:
        with ThreadPoolExecutor(1) as pool:  # the template loads while Graphviz works
            rendered = render_files(report, pool.submit(page_template).result)
        messages = [*rendered.messages, *OutputFolder(out).write(rendered.files)]
    except OSError as error:
        print_report(report, sys.stderr)
        if not told_unsaved:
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
