import importlib
import importlib.util
import sys

import pytest

from gradscope.process.imports import when_imported


@pytest.fixture
def package(project, monkeypatch):
    project.write("hooked/__init__.py", "")
    project.write("hooked/inner.py", "VALUE = 1")
    project.write("hooked/broken.py", "raise ValueError")
    monkeypatch.syspath_prepend(project.folder)
    finders = list(sys.meta_path)
    yield importlib.import_module("hooked")
    assert sys.meta_path == finders
    for name in ("hooked", "hooked.inner"):
        sys.modules.pop(name, None)


def test_every_callback_runs_once_after_the_import(package):
    seen = []
    for _ in range(2):
        when_imported("hooked.inner", lambda: seen.append(package.inner.VALUE))
    assert importlib.util.find_spec("hooked.inner").loader.get_source("hooked.inner") == "VALUE = 1"
    assert seen == []
    module = importlib.reload(importlib.import_module("hooked.inner"))
    assert seen == [1, 1]
    assert module.__loader__ is module.__spec__.loader


def test_a_module_that_is_there_calls_back_at_once(package):
    seen = []
    when_imported("hooked", lambda: seen.append(True))()
    assert seen == [True]


def test_no_callback_after_cancelling_or_a_failed_import(package):
    seen = []
    when_imported("hooked.inner", lambda: seen.append(True))()
    importlib.import_module("hooked.inner")
    cancel = when_imported("hooked.broken", lambda: seen.append(True))
    with pytest.raises(ValueError):
        importlib.import_module("hooked.broken")
    cancel()
    assert seen == []
