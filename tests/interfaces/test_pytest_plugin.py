import runpy
from xml.etree import ElementTree

import pytest

from gradscope import pytest_plugin

TESTS = """
    import unittest
    import pytest, torch

    @pytest.fixture
    def weight():
        return torch.ones(2, requires_grad=True)

    def leak(weight):
        total = 0
        for _ in range(100):
            weight.grad = None
            loss = (weight * 2).sum()
            loss.backward()
            total += loss
        return total

    def backward_twice():
        loss = torch.ones(2, requires_grad=True).square().sum()
        loss.backward()
        loss.backward()

    def test_silent_fault(weight):
        leak(weight)

    def test_healthy(weight):
        (weight * 2).sum().backward()

    def test_without_autograd():
        pass

    def test_crash():
        backward_twice()

    class TestClassic(unittest.TestCase):
        def test_unittest_crash(self):
            backward_twice()

    @pytest.mark.gradscope(ignore=["graph-growth"])
    def test_marked(weight):
        leak(weight)

    @pytest.mark.gradscope(ignore=["graph-grow"])
    def test_mistyped():
        pass
"""


def test_findings_fail_their_test(project):
    project.write("test_model.py", TESTS)
    result = project.python("-m", "pytest", "--gradscope", "--strict-markers", "--junitxml", "results.xml")
    assert result.returncode == 1, result.stdout
    cases = list(ElementTree.parse(project.folder / "results.xml").iter("testcase"))
    failures = {case.get("name"): case[0].text for case in cases if len(case)}
    assert len(cases) == 7
    assert failures.keys() == {"test_silent_fault", "test_crash", "test_unittest_crash", "test_mistyped"}
    assert failures["test_silent_fault"].count("warning[graph-growth]") == 1
    for name in ("test_crash", "test_unittest_crash"):
        assert "RuntimeError" in failures[name]
        assert "error[double-backward]" in failures[name]
    assert "gradscope/capture" not in failures["test_crash"]
    assert failures["test_mistyped"] == (
        "@pytest.mark.gradscope: 'graph-grow' is not a finding code. Did you mean graph-growth?"
    )


def test_without_the_flag_nothing_is_loaded(project):
    project.write(
        "test_model.py",
        """
        import sys, pytest

        @pytest.mark.gradscope(ignore=["graph-growth"])
        def test_imports():
            loaded = {name for name in sys.modules if name.startswith(("gradscope", "torch", "msgspec"))}
            assert loaded == {"gradscope", "gradscope.errors", "gradscope.pytest_plugin"}
        """,
    )
    result = project.python("-m", "pytest", "--strict-markers")
    assert result.returncode == 0, result.stdout


def test_the_plugin_loads_under_a_pluggy_without_new_style_wrappers(monkeypatch):
    monkeypatch.setattr(pytest, "hookimpl", None)
    assert "pytest_addoption" in runpy.run_path(pytest_plugin.__file__)
