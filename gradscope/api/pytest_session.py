"""What `pytest --gradscope` does with each test. Its hook wrappers need pluggy 1.1, so it is imported on demand."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from gradscope.api.watching import Watching
from gradscope.errors import GradscopeError
from gradscope.process.tracebacks import hide_own_frames
from gradscope.render.terminal import report_text
from gradscope.report.building import build_report, has_finding
from gradscope.report.settings import Settings, checked_codes


class TestWatcher:
    """Watches each test afresh, from its fixtures on, and judges it when its body has run."""

    _watching: Watching

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ignored: tuple[str, ...] = ()
        self._noted: BaseException | None = None
        self._verdict: BaseException | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._watching = Watching(settings=self._settings)
        self._watching.start()
        try:
            return (yield)
        finally:
            self._watching.stop()
            self._ignored, self._noted, self._verdict = (), None, None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        self._ignored = _ignored_codes(item)
        try:
            result = yield
        except Exception as error:
            self._note(error)
            hide_own_frames(error)
            raise
        if diagnosis := self._diagnose(item):
            self._verdict = pytest.fail.Exception(diagnosis, pytrace=False)
            raise self._verdict
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if error is not None and error is not self._verdict and call.when != "teardown" and report.failed:
            self._note(error)  # errors of fixtures and of unittest's tests do not pass through the hook above
            if hasattr(report.longrepr, "addsection") and (diagnosis := self._diagnose(item)):
                report.longrepr.addsection("gradscope", diagnosis)
        return report

    def _note(self, error: BaseException) -> None:
        if error is not self._noted:
            self._noted = error
            self._watching.note_ending(error)

    def _diagnose(self, item: pytest.Item) -> str:
        """Empty if there is no error and no warning."""
        record = self._watching.snapshot()
        record.process.ignore += self._ignored
        report = build_report([record], int(self._noted is not None))
        for fault in report.internal_errors:
            item.warn(pytest.PytestWarning(f"gradscope saw only part of this test: {fault}"))
        return report_text(report) if has_finding(report, "warning") else ""


def _ignored_codes(item: pytest.Item) -> tuple[str, ...]:
    codes: tuple[str, ...] = ()
    for marker in item.iter_markers("gradscope"):
        if marker.args or marker.kwargs.keys() != {"ignore"}:
            pytest.fail('the marker is written @pytest.mark.gradscope(ignore=["graph-cut"])', pytrace=False)
        try:
            codes += checked_codes(marker.kwargs["ignore"], "@pytest.mark.gradscope")
        except GradscopeError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return codes
