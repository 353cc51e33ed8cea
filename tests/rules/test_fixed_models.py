"""Models that get gradients and are in no optimizer, with and without a sign that they should stay fixed."""

import pytest
from programs import run

TRAINING = """
optimizer = sgd(online)
for step in range(4):
    optimizer.zero_grad(); F.mse_loss(online(x), y + second(x)).backward(); optimizer.step()
"""


def only_finding(setup, after=""):
    [finding] = run("online, second = mlp(), mlp()\n" + setup + TRAINING + after).report.findings
    assert finding.code == "not-optimized"
    return finding


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_are_loaded_before_the_optimizer_exists_may_stay_fixed(assign):
    finding = only_finding(f"saved = mlp().state_dict()\nsecond.load_state_dict(saved, assign={assign})")
    assert finding.severity == "note"


def test_a_target_network_is_not_sent_to_the_optimizer_before_its_first_refresh():
    refresh = "    if step == 500:\n        second.load_state_dict(online.state_dict())"
    finding = only_finding("second = copy.deepcopy(online)", refresh)
    assert finding.severity == "note"
    assert "torch.no_grad()" in finding.help
    assert "add the parameters" not in finding.help


@pytest.mark.parametrize(
    "setup",
    [
        "second = copy.deepcopy(online)",
        "online.load_state_dict(second.state_dict())",
        "if False:\n    second.load_state_dict(torch.load('resume.pt'))",
        "with torch.no_grad():\n    for weight in second.parameters():\n        weight.copy_(weight / 2)",
    ],
)
def test_other_copies_do_not_excuse_a_forgotten_model(setup):
    assert only_finding(setup).severity == "warning"


def test_a_model_whose_input_alone_is_optimized_gets_only_a_note():
    result = run("""
        model, delta = mlp(), torch.zeros(4, requires_grad=True); opt = torch.optim.SGD([delta], lr=0.1)
        for _ in range(6):
            opt.zero_grad(); F.mse_loss(model(x + delta), y).backward(); opt.step()
    """)
    assert [(finding.severity, finding.code) for finding in result.report.findings] == [("note", "not-optimized")]
