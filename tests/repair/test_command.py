"""`gradscope fix` as a user runs it."""

import json

import pytest

MODEL = """
    from torch import nn


    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x).sigmoid()
            y += 1  # shift
            return y
"""
TRAIN = """
    import itertools
    import sys

    import torch
    from model import Net

    net = Net(2, 1)
    for step in itertools.count():
        torch.save(net.state_dict(), sys.argv[1])
        net.load_state_dict(torch.load(sys.argv[1]))
        net(torch.randn(4, 2)).sum().backward()
        with torch.no_grad():
            for weight in net.parameters():
                weight -= 0.1 * weight.grad
        net.zero_grad()
"""


def test_imported_module_is_patched_and_the_checkpoint_is_left_alone(project):
    model, checkpoint = project.write("model.py", MODEL), project.write("best.pt", "precious")
    project.write("train.py", TRAIN)
    expected = model.read_text().replace("y += 1", "y = y + 1")

    result = project.gradscope("fix", "--apply", "--max-iterations", "5", "train.py", "best.pt")

    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("--- a/model.py\n+++ b/model.py\n")
    assert "-        y += 1  # shift\n+        y = y + 1  # shift\n" in result.stdout
    assert "the network, other programs" in result.stderr
    assert "the program ran for 21 iterations" in result.stderr
    assert "the losses that were computed without the patch are unchanged (1)" in result.stderr
    assert (model.read_text(), checkpoint.read_text()) == (expected, "precious")


def test_modelling_decision_gets_advice_and_no_patch(project):
    script = project.write("train.py", "import torch\ntorch.ones(3, requires_grad=True).exp().backward()\n")
    before = script.read_bytes()
    result = project.gradscope("fix", "--apply", "train.py")
    assert (result.returncode, result.stdout, script.read_bytes()) == (1, "", before)
    assert "= help:" in result.stderr
    assert "no mechanical repair" in result.stderr


def test_json_says_why_a_finding_is_left(project):
    project.write("train.py", "import torch\ntorch.ones(3, requires_grad=True).exp().backward()\n")
    (left,) = json.loads(project.gradscope("fix", "--format", "json", "train.py").stdout)["remaining"]
    assert left["finding"]["code"] == "backward-seed"
    assert "no mechanical repair" in left["reason"]


def test_failure_of_another_kind_is_shown(project):
    project.write("train.py", "raise KeyError('lr')\n")
    result = project.gradscope("fix", "train.py")
    assert result.returncode == 1
    assert "KeyError: 'lr'" in result.stderr


@pytest.mark.parametrize(("script", "cause"), [("absent.py", "no such file"), ("book.ipynb", "it is a notebook")])
def test_bad_input_is_named(project, script, cause):
    result = project.gradscope("fix", script)
    assert result.returncode == 2
    assert cause in result.stderr


def test_help_does_not_load_libcst(project):
    result = project.python("-X", "importtime", "-m", "gradscope", "fix", "--help")
    assert "--apply" in result.stdout
    assert "libcst" not in result.stderr
