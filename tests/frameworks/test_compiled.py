"""Faults in and around torch.compile."""

import pytest
import torch
from programs import assert_explained, assert_quiet, run

pytestmark = pytest.mark.filterwarnings("ignore")
TRAINING = """
    model = mlp()
    opt, state = sgd(model), torch.zeros(6, 1)
    @torch.compile(backend="aot_eager", fullgraph=True)
    def forward(t, state):
        h = (model(t) + state).relu()
        {}
        return h
    for _ in range(4):
        {}
        opt.zero_grad(); state.sum().backward(); opt.step()
"""
DETACHED = "state = forward(x, state.detach())"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_healthy_training_is_quiet_and_the_report_says_where_sight_ends():
    result = run(TRAINING.format("", DETACHED))
    assert_quiet(result)
    assert result.report.iterations == 4
    assert "torch.compile" in result.report.limits[0]


def test_a_write_inside_the_region():
    assert_explained(run(TRAINING.format("h += 1  # cause", DETACHED)), "modified-inplace", "h")


def test_a_nan_inside_the_region():
    finding = assert_explained(run(TRAINING.format("h = (h * 0).sqrt() + model(t)  # cause", DETACHED)), "nonfinite")
    assert "inferred" in finding.notes[0]


def test_state_carried_through_the_region():
    assert_explained(run(TRAINING.format("", "state = forward(x, state)  # cause")), "stale-graph", "state")


@pytest.mark.parametrize("result", ["model(t).softmax(1).view(-1, 3)", "model(t).log_softmax(1)"])
def test_an_activation_that_ends_the_region(result):
    traced = run(f"""
        model = mlp(3); opt = sgd(model)
        @torch.compile(backend="aot_eager", dynamic=True)
        def forward(t):
            return {result}  # cause
        opt.zero_grad(); F.cross_entropy(forward(x), torch.zeros(6).long()).backward(); opt.step()
    """)
    if "log_softmax" in result:
        assert_quiet(traced)
    else:
        assert_explained(traced, "double-activation")
