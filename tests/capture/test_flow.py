"""The gradient at every node, and losses and norms without a GradScaler's scale."""

import pytest
import torch
from programs import run

from gradscope.capture.torchapi import measures


def nodes_of(record, flow, op):
    return [index for index, node in enumerate(record.graphs[flow.backward.graph].nodes) if node.op.startswith(op)]


def test_the_norms_are_those_that_autograd_computes():
    result = run("""
        model = mlp()
        hidden = model[0](x)
        hidden.retain_grad()
        model[2](hidden.tanh()).square().mean().backward()
        print(hidden.grad.norm().item())
    """)
    (flow,) = result.record.flows
    (tanh,) = nodes_of(result.record, flow, "Tanh")
    assert flow.received[0] == 1
    assert flow.passed[tanh] == pytest.approx((float(result.output),), rel=1e-3)


def test_a_long_run_keeps_its_first_and_latest_flows_over_one_graph():
    record = run("""
        model = mlp(); opt = sgd(model)
        for _ in range(40):
            opt.zero_grad(); model(x).square().mean().backward(); opt.step()
    """).record
    assert [flow.backward.iteration for flow in record.flows] == [1, 8, 16, 32]
    assert len({flow.backward.graph for flow in record.flows}) == 1


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Linear(4, 8)", (6, 4)),
        ("Linear(4, 8)", (6, 5, 4)),
        ("Conv1d(4, 8, 1)", (6, 4, 5)),
        ("Conv2d(4, 8, 1)", (6, 4, 3, 3)),
    ],
)
def test_dead_units_are_counted_along_the_features(layer, shape):
    record = run(f"""
        layer = nn.{layer}
        layer.bias.data[:3], layer.bias.data[3:] = -100, 100
        layer(torch.randn{shape}).relu().sum().backward()
    """).record
    assert [(units.blocked, units.total) for units in record.flows[0].units.values()] == [(3, 8)]


@pytest.mark.parametrize("value", [1e-30, 1e30])
def test_squares_that_leave_the_range_make_no_norm_zero_or_infinite(value):
    assert value * 0.99 < measures.norm_from(measures.size_of(torch.full((4,), -value)).tolist()) < value * 2.01


@pytest.mark.parametrize("scaler", ["torch.amp.GradScaler", "ShardedGradScaler"])
def test_a_scaler_changes_no_recorded_number(scaler):
    plain, scaled = (
        run(f"""
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
            model, scaler = mlp(), {scaler}("cpu", enabled={enabled})
            scaler.scale(model(x).square().mean()).backward()
        """).record
        for enabled in (False, True)
    )
    assert scaled.samples[0].loss == pytest.approx(plain.samples[0].loss)
    assert scaled.samples[0].gradient_norms == pytest.approx(plain.samples[0].gradient_norms)
    assert scaled.parameters[0].last_norm == pytest.approx(plain.parameters[0].last_norm)
    assert scaled.flows[0].received[1:] == pytest.approx(plain.flows[0].received)


def test_a_norm_does_not_overflow_in_half_precision():
    record = run("""
        weight = nn.Parameter(torch.zeros(100, dtype=torch.float16))
        (weight * 30_000).sum().backward()
    """).record
    assert record.parameters[0].last_norm == pytest.approx(300_000, rel=1e-3)


def test_an_adapter_is_named_like_the_model_that_it_was_added_to():
    record = run("""
        model = nn.Sequential(mlp())
        model(x)
        def adapt(base):
            base[0].append(nn.Linear(1, 1))
            return nn.Sequential(base)
        wrapped = adapt(model)
        sgd(wrapped); wrapped(x).sum().backward()
    """).record
    assert record.module_classes["model.0.3"] == "Linear"
    assert [(one.name, one.other_name) for one in record.parameters][-1] == ("model.0.3.bias", "wrapped.0.0.3.bias")
