"""`pytest --gradscope`. pytest loads this in every run, so without the flag it imports nothing more."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from gradscope.errors import GradscopeError

if TYPE_CHECKING:
    from gradscope.api.watching import Watching
    from gradscope.report.settings import Settings


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradscope").addoption(
        "--gradscope", action="store_true", help="fail a test in which gradscope finds an error or a warning"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradscope(ignore=[codes]): finding codes that do not fail this test")
    if config.getoption("--gradscope"):
        from gradscope.report.settings import load_settings

        try:
            config.pluginmanager.register(_Judge(load_settings(config.rootpath)), "gradscope-judge")
        except GradscopeError as error:
            raise pytest.UsageError(str(error)) from None


class _Judge:
    """Watches each test afresh, from its fixtures on, and judges it when its body has run."""

    _watching: Watching

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ignored: tuple[str, ...] = ()
        self._noted: BaseException | None = None
        self._verdict: BaseException | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        from gradscope.api.watching import Watching

        self._watching = Watching(settings=self._settings)
        self._watching.start()
        try:
            return (yield)
        finally:
            self._watching.stop()
            self._ignored, self._noted, self._verdict = (), None, None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        from gradscope.process.tracebacks import hide_own_frames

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
        from gradscope.render.terminal import report_text
        from gradscope.report.building import build_report, has_finding

        record = self._watching.snapshot()
        record.process.ignore += self._ignored
        report = build_report([record], int(self._noted is not None))
        for fault in report.internal_errors:
            item.warn(pytest.PytestWarning(f"gradscope saw only part of this test: {fault}"))
        return report_text(report) if has_finding(report, "warning") else ""


def _ignored_codes(item: pytest.Item) -> tuple[str, ...]:
    from gradscope.report.settings import checked_codes

    codes: tuple[str, ...] = ()
    for marker in item.iter_markers("gradscope"):
        if marker.args or marker.kwargs.keys() != {"ignore"}:
            pytest.fail('the marker is written @pytest.mark.gradscope(ignore=["graph-cut"])', pytrace=False)
        try:
            codes += checked_codes(marker.kwargs["ignore"], "@pytest.mark.gradscope")
        except GradscopeError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return codes
