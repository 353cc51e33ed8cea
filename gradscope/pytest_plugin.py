"""`pytest --gradscope`. pytest loads this in every run, so without the flag it imports nothing more."""

from __future__ import annotations

import pytest

from gradscope.errors import GradscopeError


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradscope").addoption(
        "--gradscope", action="store_true", help="fail a test in which gradscope finds an error or a warning"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradscope(ignore=[codes]): finding codes that do not fail this test")
    if config.getoption("--gradscope"):
        if pytest.version_tuple < (8,):
            raise pytest.UsageError("--gradscope needs pytest 8 or later")
        from gradscope.api.pytest_session import TestWatcher
        from gradscope.report.settings import load_settings

        try:
            config.pluginmanager.register(TestWatcher(load_settings(config.rootpath)), "gradscope-judge")
        except GradscopeError as error:
            raise pytest.UsageError(str(error)) from None
