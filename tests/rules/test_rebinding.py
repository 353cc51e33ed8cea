"""A trained tensor is replaced by a new leaf, and its optimizer may or may not learn of that."""

import pytest
from programs import assert_explained, assert_quiet, programs, run

LOOP = """
model, z = mlp(), torch.randn(6, 4, requires_grad=True)
opt = torch.optim.SGD([z, *model.parameters()], lr=0.1)
for step in range(12):
    opt.zero_grad(); model(z).square().mean().backward(); opt.step()
    if step == 7:
        {change}
"""

FAULTS = """
=== a projection | z | copy_()
z = z.detach().clamp(-1, 1).requires_grad_()  # cause
=== a new nn.Parameter | z | copy_()
z = nn.Parameter(z.detach() / 2)  # cause
=== a restart from new values | z | copy_()
z = torch.randn(6, 4, requires_grad=True)  # cause
=== a weight of a module | model.0 | copy_()
model[0].weight = nn.Parameter(model[0].weight.detach().clamp(-1, 1))  # cause
"""

CORRECT = """
=== in place
z.data.clamp_(-1, 1)
=== the optimizer is made again
z = z.detach().requires_grad_(); opt = torch.optim.SGD([z, *model.parameters()], lr=0.1)
=== the optimizer is given the new tensor
z = opt.param_groups[0]["params"][0] = z.detach().requires_grad_()
=== it is meant to stay fixed from now on
z = z.detach()
=== its copy is probed
probe = z.detach().requires_grad_(); model(probe).sum().backward(); probe.grad.abs().max().item()
"""


@pytest.mark.parametrize(("change", "expected"), programs(FAULTS))
def test_fault(change, expected):
    finding = assert_explained(run(LOOP.format(change=change.strip())), "not-optimized", *expected)
    assert "the tensor that it replaced" in finding.title


@pytest.mark.parametrize(("change", "_"), programs(CORRECT))
def test_look_alike(change, _):
    assert_quiet(run(LOOP.format(change=change.strip())))


def test_a_tensor_that_has_grown_cannot_be_copied_into_the_old_one():
    result = run(LOOP.format(change="z = torch.cat([z, z]).detach().requires_grad_()  # cause"))
    assert "copy_" not in assert_explained(result, "not-optimized", "z", "create `opt` again").help


def test_a_trained_tensor_may_be_the_input_of_a_later_training():
    result = run("""
        model, z = mlp(), torch.randn(6, 4, requires_grad=True)
        def fit(inputs, opt):
            for _ in range(4):
                opt.zero_grad(); model(inputs).square().mean().backward(); opt.step()
        fit(z, torch.optim.SGD([z, *model.parameters()], lr=0.1))
        z = z.detach().requires_grad_()
        fit(z, sgd(model))
    """)
    assert_quiet(result)


def test_averaged_weights_may_stand_in_during_an_evaluation():
    result = run("""
        model = mlp(); opt = sgd(model)
        for step in range(12):
            opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
            if step % 4 == 3:
                live, probe = model[0].weight, x.clone().requires_grad_()
                model[0].weight = nn.Parameter(live.detach() * 0.99)
                model(probe).sum().backward(); probe.grad.abs().max().item()
                model[0].weight = live
    """)
    assert_quiet(result)


def test_an_optimizer_that_is_given_another_new_tensor_is_one_fault():
    result = run("""
        cloud = {"points": nn.Parameter(torch.randn(3, 4))}; opt = torch.optim.SGD(cloud.values(), lr=0.1)
        for step in range(12):
            opt.zero_grad(); cloud["points"].square().mean().backward(); opt.step()
            if step in (3, 7):
                grown = opt.param_groups[0]["params"][0].detach().repeat(2, 1)
                opt.param_groups[0]["params"][0] = nn.Parameter(grown)
                cloud["points"] = nn.Parameter(grown.clone())  # cause
    """)
    assert_explained(result, "not-optimized", "points")
