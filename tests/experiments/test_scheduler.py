"""Loss terms, stop-gradients, and how the experiments keep out of the program's way and of each other's."""

import pytest
import torch
from experiments.checking import assert_row, checked, row
from programs import run

from gradscope.capture.options import TraceOptions

TWO_TERMS = """
    model = nn.ModuleDict({"trunk": nn.Linear(4, WIDTH), "head": nn.Linear(WIDTH, 1)})
    features = model["trunk"](x)
    fit = F.mse_loss(model["head"](features), y)
    spread = features.square().mean()
    weight = list(model["trunk"].parameters())
    def gradient(term):
        return torch.cat([part.flatten() for part in torch.autograd.grad(term, weight, retain_graph=True)])
    one, other = gradient(fit), gradient(spread)
    print(float(other.norm()) / 20, float(F.cosine_similarity(one, -other, 0)))
    loss = (fit - 0.1 * spread) / 2
    SCALED.backward()
"""


@pytest.mark.parametrize(("width", "loss"), [(8, "loss"), (9000, "torch.GradScaler('cpu').scale(loss)")])
def test_terms_are_measured_with_their_weights(width, loss):
    result = checked(TWO_TERMS.replace("WIDTH", str(width)).replace("SCALED", loss))

    norm, cosine = map(float, result.output.split())
    (test,) = result.record.experiments.terms
    assert [term.name for term in test.terms] == ["fit", "spread"]
    assert torch.tensor(list(test.terms[1].norms.values())).norm() == pytest.approx(norm, rel=1e-3)
    assert test.cosines == [(0, 1, pytest.approx(cosine, abs=0.03))]
    assert "`spread` none" in row(result, "loss terms").detail.splitlines()[2]


def test_terms_are_not_measured_through_a_reentrant_checkpoint():
    body = """
        first, second = nn.Linear(4, 4), nn.Linear(4, 1)
        output = checkpoint(second, first(x), use_reentrant=True)
        fit, size = F.mse_loss(output, y), output.abs().mean()
        (fit + size).backward()
    """
    assert_row(checked(body), "loss terms", "inconclusive", "use_reentrant")


def test_terms_are_measured_once_a_function_has_been_tested():
    body = """
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: 2 * h)
            backward = staticmethod(lambda ctx, grad: 2 * grad)
        model = mlp()
        for _ in range(3):
            output = Double.apply(model(x))
            fit, size = F.mse_loss(output, y), output.abs().mean()
            (fit + size).backward()
    """
    assert_row(checked(body), "loss terms", "passed", "cosine of `fit` and `size`")


def test_a_detach_on_a_residual_path_is_listed():
    body = """
        stem, block, head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = sgd(stem, block, head)
        for _ in range(3):
            h = stem(x)
            loss = F.mse_loss(head(h.detach() + block(h)), y)
            print(loss.detach())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    result = checked(body)
    line = result.source.splitlines().index("    loss = F.mse_loss(head(h.detach() + block(h)), y)") + 1
    assert row(result, "stop-gradients").detail.endswith(f":{line}: `.detach()` cuts off `stem`")
    assert "\n" not in row(result, "stop-gradients").detail


def test_the_program_computes_what_it_would_without_the_experiments():
    body = """
        class Reversible(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h, layer):
                ctx.h, ctx.layer = h.detach(), layer
                return layer(h)
            @staticmethod
            def backward(ctx, grad):
                h = ctx.h.requires_grad_()
                del ctx.h
                with torch.enable_grad():
                    ctx.layer(h).backward(grad)
                return h.grad, None
        class Model(nn.Sequential):
            def forward(self, h):
                self.calls.add_(1)
                self[0].weight.data.mul_(0.99)
                return Reversible.apply(super().forward(h * self.calls), inner)
        model = Model(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2, inplace=True))
        model.register_buffer("calls", torch.ones(1))
        inner = nn.Linear(4, 1)
        optimizer = sgd(model, inner)
        for _ in range(5):
            output = model(x.clone())
            fit, size = F.mse_loss(output, y), output.abs().mean()
            optimizer.zero_grad()
            (fit + size).backward()
            optimizer.step()
        print([value.tolist() for value in (*model.state_dict().values(), inner.weight, torch.rand(1))])
    """
    result = checked(body)

    assert result.output == run(body, traced=False).output
    assert row(result, "custom backward").status == row(result, "sample mixing").status == "passed"
    assert "safe to run twice" in row(result, "loss terms").detail


def test_one_experiment_that_fails_leaves_the_others(monkeypatch):
    monkeypatch.setattr("gradscope.capture.experiments.scheduler.alignments", lambda *_: 1 / 0)

    result = run("F.mse_loss(mlp()(x), y).backward()", options=TraceOptions(study="check"))

    assert_row(result, "causality", "inconclusive", "failed inside gradscope (ZeroDivisionError")
    assert_row(result, "sample mixing", "passed")


def test_nothing_passes_without_a_backward_call():
    assert {check.status for check in checked("mlp()(x)").report.checks} == {"inconclusive"}


def test_a_trace_does_no_experiments():
    assert run("F.mse_loss(mlp()(x), y).backward()").report.checks == ()


def test_the_experiments_run_under_ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        result = checked("F.mse_loss(nn.parallel.DistributedDataParallel(mlp())(x), y).backward()")
    finally:
        torch.distributed.destroy_process_group()
    assert_row(result, "sample mixing", "passed")
