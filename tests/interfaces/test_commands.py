"""One traced run, read again by every command."""

import json
import re
from xml.etree import ElementTree

import pytest

SCRIPT = """
    import atexit, msgspec
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    total = 0

    def at_the_end():
        optimizer.zero_grad()
        loss = model(torch.ones(2)).mul(0).sqrt().sum()
        loss.backward()
        optimizer.step()
        print(msgspec.OWNER)

    atexit.register(at_the_end)
    while True:
        optimizer.zero_grad()
        loss = model(torch.ones(2)).square().sum()
        loss.backward()
        optimizer.step()
        total += loss  # gradscope: ignore[graph-growth]
        print("step")
"""


@pytest.fixture(scope="module")
def traced(module_project):
    script = module_project.write("train.py", SCRIPT)
    module_project.write("msgspec.py", "OWNER = 'the user'")
    result = module_project.trace(
        "--max-iterations", "60", "--keep-iteration", "20", "--fail-on", "warning", "train.py"
    )
    script.unlink()
    return result


@pytest.fixture
def read(module_project, traced):
    def command(*arguments):
        result = module_project.python("-X", "importtime", "-m", "gradscope", *arguments)
        assert result.returncode == 0, result.stderr[-500:]
        assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
        return result.stdout

    return command


def test_the_script_stops_after_its_iterations_and_the_gate_fails(module_project, traced):
    assert traced.stdout == "step\n" * 60 + "the user\n"
    assert traced.returncode == 3
    report = module_project.report()
    assert (report["exit_status"], report["silenced"], report["incomplete"]) == (0, 1, False)
    assert [finding["code"] for finding in report["findings"]] == ["nonfinite"]


def test_report_repeats_what_trace_printed(read, traced):
    assert read("report") == traced.stderr
    assert ".sqrt()" in traced.stderr


def test_report_formats(read, module_project):
    assert json.loads(read("report", "--format", "json")) == module_project.report()
    (result,) = json.loads(read("report", "--format", "sarif"))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "train.py"
    assert re.search(r"torch \d", read("report", "--format", "markdown", str(module_project.out)))


def test_graph(read, module_project):
    assert ElementTree.fromstring(read("graph", "--iteration", "20", "--saved")).tag.endswith("svg")
    assert "train.py:" in read("graph", "--format", "text", "--compare", "1", "20")
    missing = module_project.gradscope("graph", "--iteration", "30")
    assert missing.returncode == 2
    assert "--keep-iteration" in missing.stderr


def test_why(read, module_project):
    assert "steps" in read("why", "model.0.weight")
    unknown = module_project.gradscope("why", "model.0.wieght")
    assert unknown.returncode == 2
    assert "model.0.weight" in unknown.stderr


def test_explain(read):
    assert "detach" in read("explain", "stale-graph")


def test_help_imports_nothing_heavy(project):
    result = project.python("-X", "importtime", "-m", "gradscope", "--help")
    assert "trace" in result.stdout
    assert not re.search(r"\| +(torch|rich|msgspec|jinja2|libcst)$", result.stderr, re.MULTILINE)


def test_a_new_run_replaces_the_last(project):
    project.write("train.py", "")
    notes = project.write("gradscope-out/notes.json", "mine")
    assert project.trace("train.py").returncode == 0
    (record,) = project.out.glob("record-*")
    record.write_text("damaged")
    assert "is damaged" in project.gradscope("report").stderr
    assert project.trace("--fail-on", "error", "train.py").returncode == 3  # no autograd is no pass
    assert not record.exists()
    assert notes.read_text() == "mine"
