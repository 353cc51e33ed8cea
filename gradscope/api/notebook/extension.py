"""`%load_ext gradscope`: watches the following cells, and shows each finding under the cell where it appears."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from gradscope.api.notebook.timed import keep_timed_source
from gradscope.api.watching import Watching
from gradscope.capture.handle import TracerHandle
from gradscope.findings import Report
from gradscope.process.tracebacks import hide_own_frames
from gradscope.record.facts import Failure
from gradscope.render.terminal import report_text
from gradscope.render.views import finding_svg
from gradscope.report.building import build_report

_loaded: list[_CellWatcher] = []


def load_ipython_extension(shell: Any) -> None:
    if TracerHandle.current is None:  # otherwise `gradscope trace` is running this notebook, and will report
        _loaded.append(_CellWatcher(shell))


def unload_ipython_extension(shell: Any) -> None:
    while _loaded:
        _loaded.pop().close()


class _CellWatcher:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._watching = Watching()
        self._watching.start()
        self._activity = self._watching.activity
        self._shown: set[Hashable] = set()
        self._past_failures: list[Failure] = []
        self._show_traceback: Callable[..., None] = shell.showtraceback
        shell.showtraceback = self._show_users_traceback
        shell.ast_transformers.append(self)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        self._shell.ast_transformers.remove(self)
        self._shell.showtraceback = self._show_traceback
        self._watching.stop()

    def visit(self, cell: ast.AST) -> ast.AST:
        """As an AST transformer, this is called when a cell has its file name but has not yet run."""
        for filename in list(linecache.cache):
            if label := self._shell.compile.format_code_name(filename):
                self._watching.rename_source(filename, label[1])
        return cell

    def _show_users_traceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = sys.exc_info()[1]
        if exc_tuple is None and error is not None:
            self._watching.note_ending(error)
            hide_own_frames(error)
            exc_tuple = (type(error), error, error.__traceback__)
        self._show_traceback(exc_tuple, *args, **kwargs)

    def _before_cell(self, info: Any) -> None:
        number = len(self._shell.history_manager.input_hist_raw)  # `execution_count` differs between versions
        keep_timed_source(self._shell, info.raw_cell, f"In[{number}]")

    def _after_cell(self, result: Any) -> None:
        if self._watching.activity == self._activity and getattr(result, "success", True):
            return
        self._activity = self._watching.activity
        report = self._new_findings()
        if report.findings or report.internal_errors:
            self._shell.display_pub.publish({"text/plain": report_text(report).rstrip()})
        if not hasattr(self._shell, "kernel"):  # a terminal shows no pictures
            return
        for index in range(len(report.findings)):
            if svg := finding_svg(report, index):
                self._shell.display_pub.publish({"image/svg+xml": svg})

    def _new_findings(self) -> Report:
        """This cell's failure, and the errors and warnings that no earlier cell has shown."""
        record = self._watching.snapshot()
        failures = record.failures
        record.failures = [failure for failure in failures if failure not in self._past_failures]
        self._past_failures = deepcopy(failures)
        record.internal_errors = [fault for fault in record.internal_errors if fault not in self._shown]
        report = build_report([record], None)
        fresh = tuple(
            finding for finding in report.alarms if finding.fatal or report.key_of(finding) not in self._shown
        )
        self._shown.update(map(report.key_of, fresh), record.internal_errors)
        return replace(report, findings=fresh, exit_status=0)
