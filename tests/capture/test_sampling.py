"""`--sample`: what is observed, what is still found, and what is said of the rest."""

import pytest
from programs import assert_explained, assert_quiet, run

from gradscope.capture.options import TraceOptions

SAMPLED = TraceOptions(sample=True)
LOOP = """
model, total, state = nn.Sequential(mlp(), nn.Dropout(0.1)), 0, torch.zeros(6, 1)
opt = sgd(model)
for step in range(1, {end} + 1):
    opt.zero_grad()
    loss = {loss}
    loss.backward()
    opt.step()
    {after}
print(loss.item(), torch.is_anomaly_enabled())
"""
SHAPES = {
    "accumulation": """
        for step in range(150):
            F.mse_loss(model(x), y).backward()
            if step % 4 == 3:
                opt.step(); opt.zero_grad()
    """,
    "closures": """
        def closure():
            opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward()
            return loss
        for step in range(150):
            opt.step(closure)
    """,
    "a generator that steps every third time": """
        critic = nn.Linear(1, 1); critic_opt = sgd(critic)
        for step in range(150):
            fake = model(x)
            critic_opt.zero_grad(); critic(fake.detach()).square().mean().backward(); critic_opt.step()
            if step % 3 == 0:
                opt.zero_grad(); (critic(fake) - y).square().mean().backward(); opt.step()
    """,
    "graphs of many sizes": """
        for step in range(150):
            loss = sum(F.mse_loss(model(x), y) for _ in range(1 + step * 7 % 50)) / 50
            opt.zero_grad(); loss.backward(); opt.step()
    """,
    "a new model for each fold": """
        for fold in range(3):
            model = mlp(); opt = sgd(model)
            for step in range(45):
                opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
    """,
    "a branch that is taken once, unobserved": """
        rare = nn.Linear(4, 1); opt = sgd(model, rare)
        for step in range(100):
            opt.zero_grad(); F.mse_loss((rare if step == 40 else model)(x), y).backward(); opt.step()
    """,
    "a phase at rate zero that ends unobserved": """
        for step in range(100):
            opt.param_groups[0]["lr"] = 0.05 * (not 30 < step < 85)
            opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
    """,
}


def loop(end=100, loss="F.mse_loss(model(x), y)", after="", options=SAMPLED):
    return run(LOOP.format(end=end, loss=loss, after=after), options=options)


def test_a_steady_loop_is_observed_at_first_and_then_around_powers_of_two():
    result = loop(end=300)
    assert_quiet(result)
    assert (result.record.iterations, result.record.observed) == (300, [(1, 16), (60, 67), (124, 131), (252, 259)])
    assert "--sample observed 40 of the 300 iterations in full" in [gap.message for gap in result.record.gaps]
    assert result.output == run(LOOP.format(end=300, loss="F.mse_loss(model(x), y)", after=""), traced=False).output


@pytest.mark.parametrize("shape", SHAPES)
def test_other_loops_are_counted_right_and_left_alone(shape):
    prelude = "model = mlp()\n        opt = sgd(model)"
    body = f"\n        {prelude}{SHAPES[shape]}"
    sampled = run(body, options=SAMPLED)
    assert_quiet(sampled)
    assert sampled.record.observed_iterations < sampled.record.iterations == run(body).record.iterations


def test_a_loop_without_an_optimizer_is_observed_throughout():
    body = (
        "w = torch.ones(2, requires_grad=True)\nfor _ in range(40):\n    w.data -= torch.autograd.grad(w.sum(), w)[0]"
    )
    assert run(body, options=SAMPLED).record.observed == [(1, 40)]


def test_a_new_graph_wakes_it():
    result = loop(loss="F.mse_loss(model(x), y) + (model(x).abs().mean() if step >= 30 else 0)")
    assert result.record.observed[1] == (31, 38)


def test_a_leak_that_begins_late_is_found_in_the_next_window():
    assert_explained(loop(after="total += loss if step > 30 else 0  # cause"), "graph-growth", "total")


def test_a_leak_in_a_late_validation_is_found():
    validation = """if step == 30:
        model.eval()
        for _ in range(20):
            total += model(x).sum()  # cause
        model.train()"""
    assert_explained(loop(after=validation), "graph-growth", "total")


@pytest.mark.parametrize(
    ("loss", "after", "code", "iteration"),
    [
        ("(model(x).exp() * (step != 40)).sqrt().mean()", "", "nonfinite", 41),
        ("F.mse_loss(model(x) + state, y)", "state = loss.square() if step == 39 else 0", "stale-graph", 40),
        ("(model(x).exp().add_(1) if step == 40 else model(x)).mean()", "", "modified-inplace", 40),
    ],
)
def test_a_quiet_fault_gets_its_kind_and_the_option_that_observes_it(loss, after, code, iteration):
    (finding,) = loop(loss=loss, after=after).alarms
    assert finding.code == code
    assert f"in iteration {iteration}" in finding.title
    assert f"--sample --keep-iteration {iteration}`" in finding.help
    (observed,) = loop(loss=loss, after=after, options=TraceOptions(sample=True, keep_iterations=(iteration,))).alarms
    (in_full,) = loop(loss=loss, after=after, options=TraceOptions()).alarms
    assert (observed.title, observed.cause.line) == (in_full.title, in_full.cause.line)


def test_a_dispatch_mode_of_the_script_does_not_see_the_loss_being_read():
    body = """
        from torch.utils._python_dispatch import TorchDispatchMode
        class Listing(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                operations.append(func.__name__)
                return func(*args, **(kwargs or {}))
        operations, model = [], mlp()
        opt = sgd(model)
        for step in range(30):
            opt.zero_grad(); loss = F.mse_loss(model(x), y)
            operations.clear()
            with Listing():
                loss.backward()
            opt.step()
        print(operations)
    """
    sampled = run(body, options=SAMPLED)
    assert sampled.record.observed == [(1, 16)]
    assert sampled.output == run(body, traced=False).output != ""
