"""The loop of trace, fix and trace, as a tool drives it."""

import json
import shlex

import pytest
from programs import run

from gradscope.render.json_report import report_data

CARRIED_STATE = """
import torch
weight = torch.ones(2, requires_grad=True)
state = torch.ones(2)
for _ in range(3):
    weight.grad = None
    state = state * weight
    state.sum().backward()
"""


def test_the_next_command_gives_a_patch_after_which_the_trace_is_clean(project):
    script = project.write("my train.py", CARRIED_STATE)
    assert project.trace("my train.py").returncode == 1
    (finding,) = project.report()["findings"]
    assert (finding["code"], finding["basis"]) == ("stale-graph", "observed")

    _, action, *arguments = shlex.split(finding["next"])
    fixed = project.gradscope(action, "--apply", *arguments)
    answer = json.loads(fixed.stdout)
    assert (fixed.returncode, answer["applied"], answer["files"]) == (0, True, ["my train.py"])
    assert (answer["remaining"], answer["problem"]) == ([], None)
    (added,) = [line[1:] for line in answer["patch"].splitlines() if line.startswith("+ ")]
    assert added in script.read_text().splitlines()
    (repair,) = answer["repairs"]
    assert repair["finding"]["cause"] == finding["cause"]
    assert repair["changes"] == ["detach `state` between iterations"]
    assert "the finding is gone, and no new one appears" in repair["checks"]

    assert project.trace("--fail-on", "warning", "my train.py").returncode == 0


def test_fix_answers_in_json_when_there_is_nothing_to_patch(project):
    project.write("train.py", "print('noise'); raise SystemExit(4)")
    fixed = project.gradscope("fix", "--format", "json", "train.py")
    answer = json.loads(fixed.stdout)
    assert (fixed.returncode, answer["patch"], answer["repairs"]) == (1, "", [])
    assert "ended with status 4" in answer["problem"]


@pytest.mark.parametrize(
    ("loss", "basis"),
    [("model(x).sum().detach()", "observed"), ("torch.tensor(float(model(x).sum().item()) / 2)", "inferred")],
)
def test_a_path_through_python_numbers_is_inferred(loss, basis):
    result = run(f"model = mlp()\nloss = {loss}\nloss.backward()")
    (finding,) = report_data(result.report)["findings"]
    assert (finding["code"], finding["basis"]) == ("graph-cut", basis)
