"""A trained tensor is replaced by a new leaf or a constant, and its optimizer may or may not learn of that."""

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

PROJECTING_LOOP = LOOP.replace("step == 7", "step >= 3")

PROJECTIONS = """
=== under no_grad | z | `z.copy_(...)`
with torch.no_grad(): z = F.normalize(z)  # cause
=== through .data | z | `z.copy_(...)`
z = z.data.clamp(-1, 1)  # cause
=== of a detached tensor | z | `z.copy_(...)`
z = torch.clamp(z.detach(), -1, 1)  # cause
"""

FREEZINGS = """
=== detached in every step
z = z.detach().clone()
=== rounded for good
with torch.no_grad(): z = z.round()
=== projected one last time
with torch.no_grad(): z = z.clamp(-1, 1) if step == 3 else z
=== projected in place
with torch.no_grad(): z.copy_(z.clamp(-1, 1))
"""


@pytest.mark.parametrize(("change", "expected"), programs(PROJECTIONS))
def test_a_projection_that_leaves_a_constant(change, expected):
    assert_explained(run(PROJECTING_LOOP.format(change=change.strip())), "not-optimized", *expected)


@pytest.mark.parametrize(("change", "_"), programs(FREEZINGS))
def test_a_look_alike_of_such_a_projection(change, _):
    assert_quiet(run(PROJECTING_LOOP.format(change=change.strip())))


def test_the_help_spells_the_tensor_as_the_assignment_does():
    result = run("""
        factors, offset = [torch.rand(4, 1, requires_grad=True)], torch.zeros(1, requires_grad=True)
        opt = torch.optim.SGD([*factors, offset], lr=0.1)
        @torch.no_grad()
        def project(values):
            return values / values.norm()
        for step in range(6):
            opt.zero_grad(); F.mse_loss(x @ factors[0] + offset, y).backward(); opt.step()
            for k in range(len(factors)):
                unit = project(factors[k])
                factors[k] = unit  # cause
    """)
    assert_explained(result, "not-optimized", "factors", "`factors[k].copy_(...)`")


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


def test_each_stage_may_fix_other_tensors_by_dropping_their_gradients():
    result = run("""
        model = mlp(); opt = sgd(model)
        for fixed in (model[0], model[2]):
            for _ in range(4):
                opt.zero_grad(); F.mse_loss(model(x), y).backward()
                for weight in fixed.parameters():
                    weight.grad = None
                opt.step()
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
