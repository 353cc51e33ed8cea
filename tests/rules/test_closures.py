"""Closures that a step calls several times, and where their gradients are cleared."""

import pytest
from programs import assert_explained, assert_quiet, programs, run

LBFGS = "model = mlp(); opt = torch.optim.LBFGS(model.parameters(), max_iter=3)\n"

FAULTS = """
=== cleared only before each step | model | opt.zero_grad() at the start of the closure
def closure():
    loss = F.mse_loss(model(x), y); loss.backward()  # cause
    return loss
for _ in range(3):
    opt.zero_grad(); opt.step(closure)
=== never cleared | model | at the start of the closure
def closure():
    loss = F.mse_loss(model(x), y); loss.backward()  # cause
    return loss
for _ in range(3):
    opt.step(closure=closure)
=== a single step, in a helper | model | solver.zero_grad()
def polish(solver):
    def closure():
        loss = F.mse_loss(model(x), y); loss.backward()  # cause
        return loss
    solver.step(closure)
polish(opt)
=== a coefficient outside the model is not cleared | scale | opt.zero_grad()
scale = torch.ones(1, requires_grad=True); opt = torch.optim.LBFGS([*model.parameters(), scale], max_iter=3)
def closure():
    model.zero_grad()  # cause
    loss = F.mse_loss(scale * model(x), y); loss.backward()
    return loss
for _ in range(3):
    opt.step(closure)
=== inside a wrapper that passes the closure on | model | at the start of the closure
class Wrapper(torch.optim.Optimizer):
    def step(self, closure):
        return opt.step(closure)
def closure():
    loss = F.mse_loss(model(x), y); loss.backward()  # cause
    return loss
Wrapper(model.parameters(), {}).step(closure)
"""

CLEARINGS = {
    "by the optimizer": "opt.zero_grad(); loss.backward()",
    "in place": "model.zero_grad(set_to_none=False); loss.backward()",
    "by assigning zeros": "[setattr(p, 'grad', torch.zeros_like(p)) for p in weights]; loss.backward()",
    "by assigning gradients": "[setattr(p, 'grad', g) for p, g in zip(weights, torch.autograd.grad(loss, weights))]",
    "before two backward calls": "opt.zero_grad(); loss.backward(); model(x).mean().backward()",
    "after a call for the log": "model(x).sum().backward(); weights[0].grad.norm(); opt.zero_grad(); loss.backward()",
}


@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_fault(body, expected):
    result = run(LBFGS + body)
    assert result.error is None
    assert_explained(result, "grad-lifecycle", *expected)


@pytest.mark.parametrize("clearing", CLEARINGS)
def test_a_closure_may_clear_in_any_way(clearing):
    closure = f"def closure():\n    loss = F.mse_loss(model(x), y); {CLEARINGS[clearing]}\n    return loss\n"
    result = run(f"{LBFGS}weights = list(model.parameters())\n{closure}for _ in range(3): opt.step(closure)")
    assert_quiet(result)
    assert not result.record.carried_gradients


@pytest.mark.parametrize("calls", ["opt.step(closure); closure()", "closure(); opt.step(closure)"])
def test_a_closure_may_be_called_for_its_loss(calls):
    result = run(f"""
        model, scale = mlp(), torch.ones(1, requires_grad=True)
        trainer, opt = sgd(model), torch.optim.LBFGS([scale], max_iter=3)
        def closure():
            opt.zero_grad(); loss = F.mse_loss(outputs * scale, y); loss.backward()
            return loss
        for _ in range(4):
            trainer.zero_grad(); F.mse_loss(model(x), y).backward(); trainer.step()
            with torch.no_grad():
                outputs = model(x)
            {calls}
    """)
    assert_quiet(result)


def test_a_closure_that_is_called_once_may_be_cleared_outside():
    result = run("""
        model = mlp(); opt = torch.optim.LBFGS(model.parameters(), max_iter=1)
        def closure():
            loss = F.mse_loss(model(x), y); loss.backward()
            return loss
        for _ in range(4):
            opt.zero_grad(); opt.step(closure)
    """)
    assert_quiet(result)


def test_an_optimizer_of_the_scripts_own_may_add_up_the_calls():
    result = run("""
        class Averaging(torch.optim.Optimizer):
            def step(self, closure):
                self.zero_grad(); closure(); closure()
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.05 * weight.grad
        model = mlp(); opt = Averaging(model.parameters(), {})
        for _ in range(4):
            opt.step(lambda: F.mse_loss(model(x + torch.randn(4)), y).backward())
    """)
    assert_quiet(result)
    assert [(finding.severity, finding.code) for finding in result.report.findings] == [("note", "grad-lifecycle")]
