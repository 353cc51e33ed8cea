"""Patches for faults within one iteration: shared graphs, writes in place, cuts and the life of a gradient."""

import pytest

from .bench import repair

GAN = """
    g, d = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    g_opt, d_opt = torch.optim.SGD(g.parameters(), 0.1), torch.optim.SGD(d.parameters(), 0.1)
    for z in torch.randn(5, 4, 2):
        fake = g(z)
"""
MODEL = """
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for x in torch.randn(6, 4, 2):
"""


def looped(head: str, *lines: str) -> str:
    return head + "".join(f"        {line}\n" for line in lines)


def training(*lines: str) -> str:
    return looped(MODEL, *lines, "opt.zero_grad()", "loss.backward()", "opt.step()")


def added(outcome) -> list[str]:
    return [line[1:] for line in outcome.changes if line[0] == "+"]


def test_fake_batch_is_detached_for_the_discriminator(tmp_path):
    updates = "d_opt.zero_grad()", "d(fake).mean().backward()", "d_opt.step()"
    updates += "g_opt.zero_grad()", "(-d(fake).mean()).backward()", "g_opt.step()"
    outcome = repair(tmp_path, looped(GAN, *updates))
    assert added(outcome) == ["d(fake.detach()).mean().backward()"], outcome.messages


def test_step_is_not_delayed_past_a_loss_that_would_add_to_its_gradients(tmp_path):
    updates = "score = d(fake).mean()", "d_opt.zero_grad()", "score.backward(retain_graph=True)", "d_opt.step()"
    updates += "g_opt.zero_grad()", "(-score).backward()", "g_opt.step()"
    outcome = repair(tmp_path, looped(GAN, *updates))
    assert outcome.changes == [], outcome.messages


def test_step_is_delayed_past_a_loss_for_other_weights(tmp_path):
    updates = "score = d(fake).mean()", "d_opt.zero_grad()"
    updates += "score.backward(inputs=list(d.parameters()), retain_graph=True)", "d_opt.step()"
    updates += "g_opt.zero_grad()", "(-score).backward(inputs=list(g.parameters()))", "g_opt.step()"
    outcome = repair(tmp_path, looped(GAN, *updates))
    assert outcome.changes == ["-d_opt.step()", "+d_opt.step()"], outcome.messages


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            looped(
                MODEL,
                "y = net(x)",
                "a, b = y.sum(), y.std()",
                "opt.zero_grad()",
                "a.backward()",
                "b.backward()",
                "opt.step()",
            ),
            ["(a + b).backward()"],
        ),
        (
            training("loss = net(x).sum()", "print(torch.autograd.grad(loss, net[0].weight))"),
            ["print(torch.autograd.grad(loss, net[0].weight, retain_graph=True))"],
        ),
        (
            training(
                "y = net(x.requires_grad_()).sum()", "slope = torch.autograd.grad(y, x)[0]", "loss = y + slope.norm()"
            ),
            ["slope = torch.autograd.grad(y, x, create_graph=True)[0]"],
        ),
        (training("y = net(x).sigmoid()", "y *= x + 1", "loss = y.sum()"), ["y = y * (x + 1)"]),
        (training("y = net(x).exp()", "y.mul_(2).add_(1)", "loss = y.sum()"), ["y = y.mul(2).add(1)"]),
        (training("y = net(x).exp()", "y[:, 0] = 0", "loss = y.sum()"), ["y = y.clone()"]),
        (
            training("y = net(x).exp()", "loss = nn.functional.relu(y, inplace=True).sum()"),
            ["loss = nn.functional.relu(y).sum()"],
        ),
        (
            training("act = nn.Sequential(nn.Sigmoid(), nn.ReLU(True))", "loss = act(net(x)).sum()"),
            ["act = nn.Sequential(nn.Sigmoid(), nn.ReLU())"],
        ),
        (
            training("loss = torch.tensor([net(row).sum() for row in x], requires_grad=True).mean()"),
            ["loss = torch.stack([net(row).sum() for row in x]).mean()"],
        ),
        (training("loss = net(x).sum()", "print(loss.numpy())"), ["print(loss.detach().numpy())"]),
        (looped(MODEL, "net(x).sum().backward()", "opt.step()"), ["opt.zero_grad()"]),
    ],
    ids=["add", "retain", "create", "augmented", "chain", "item", "flag", "module", "stack", "numpy", "clear"],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_patch_reads_as_expected(tmp_path, program, expected):
    outcome = repair(tmp_path, program)
    assert added(outcome) == expected, outcome.messages


def test_write_through_a_view_keeps_reaching_its_base(tmp_path):
    outcome = repair(tmp_path, training("y = net(x) * 2", "tail = y[:, 1:]", "tail /= tail.norm()", "loss = y.sum()"))
    assert added(outcome) == ["tail /= tail.clone().norm()"], outcome.messages


def test_patch_that_changes_the_loss_is_rejected(tmp_path):
    lines = "y = net(x).exp()", "kept = max([y])", "y += 1", "loss = y.sum() + kept.sum()"
    outcome = repair(tmp_path, training(*lines))
    assert any("rejected: the loss of iteration 1 would be" in line for line in outcome.messages)
    assert added(outcome) == ["y = net(x).exp().clone()"], outcome.messages


def test_updates_by_hand_share_one_no_grad_block(tmp_path):
    outcome = repair(
        tmp_path,
        """
        w, b = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
        for x in torch.randn(5, 2):
            (w @ x + b).pow(2).sum().backward()
            w -= 0.1 * w.grad
            b -= 0.1 * b.grad
            w.grad.zero_()
            b.grad.zero_()
    """,
    )
    assert added(outcome) == [
        "with torch.no_grad():", "w -= 0.1 * w.grad", "b -= 0.1 * b.grad", "w.grad.zero_()", "b.grad.zero_()",
    ], outcome.messages  # fmt: skip


def test_fault_that_a_crash_hid_is_patched_with_it(tmp_path):
    outcome = repair(
        tmp_path,
        """
        w = torch.ones(2, requires_grad=True)
        for x in torch.randn(6, 2):
            (w @ x).pow(2).backward()
            w -= 0.1 * w.grad
    """,
    )
    assert added(outcome) == ["with torch.no_grad():", "w -= 0.1 * w.grad", "w.grad = None"], outcome.messages


def test_clearing_moves_to_the_step_of_an_accumulation(tmp_path):
    lines = "opt.zero_grad()", "net(x).sum().backward()", "count += 1", "if count % 2 == 0:", "    opt.step()"
    outcome = repair(tmp_path, looped("    count = 0" + MODEL, *lines))
    assert outcome.changes == ["-opt.zero_grad()", "+opt.zero_grad()"], outcome.messages


def test_kept_gradient_is_cloned(tmp_path):
    lines = "opt.zero_grad(set_to_none=False)", "net(x).sum().backward()", "first = net[0].weight.grad"
    lines += "net(x).std().backward()", "print((first - net[0].weight.grad).norm())", "opt.step()"
    outcome = repair(tmp_path, looped(MODEL, *lines))
    assert added(outcome) == ["first = net[0].weight.grad.clone()"], outcome.messages


def test_layers_appended_to_a_plain_list_are_registered(tmp_path):
    outcome = repair(
        tmp_path,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(2, 1)
                self.layers = []
                for _ in range(2):
                    self.layers.append(nn.Linear(2, 2))

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return self.head(x)

        net = Net()
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(6, 2):
            opt.zero_grad()
            net(x).sum().backward()
            opt.step()
    """,
    )
    assert added(outcome) == ["self.layers = nn.ModuleList()"], outcome.messages


@pytest.mark.parametrize(("before", "within"), [("w *= 0.5", "pass"), ("pass", "w.clamp_(0, 1)")])
def test_plain_leaf_keeps_its_name(tmp_path, before, within):
    outcome = repair(
        tmp_path,
        f"""
        w = torch.ones(2, requires_grad=True)
        {before}
        opt = torch.optim.SGD([w], 0.1)
        for x in torch.randn(5, 2):
            {within}
            opt.zero_grad()
            (w @ x).pow(2).backward()
            opt.step()
    """,
    )
    assert added(outcome) == ["with torch.no_grad():", within if before == "pass" else before], outcome.messages


def test_crash_that_hid_two_faults_is_patched_with_both(tmp_path):
    lines = (
        "net[0].weight.clamp_(-1, 1)",
        "loss = net(x).pow(2).sum()",
        "loss.backward()",
        "opt.step()",
        "total += loss",
    )
    outcome = repair(tmp_path, looped("    total = 0" + MODEL.replace("6, 4", "12, 4"), *lines))
    assert {"with torch.no_grad():", "opt.zero_grad()", "total += loss.item()"} <= set(added(outcome)), outcome.messages


def test_gradients_are_cleared_inside_the_closure(tmp_path):
    program = """
        net, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(8, 2)
        opt = torch.optim.LBFGS(net.parameters(), max_iter=3)
        def closure():
            loss = net(x).square().mean()
            loss.backward()
            return loss
        for _ in range(4):
            opt.step(closure)
    """
    outcome = repair(tmp_path, program)
    assert added(outcome) == ["opt.zero_grad()"], outcome.messages
