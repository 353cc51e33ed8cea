"""Broadcasts and double activations on the way to a loss, and the correct programs that resemble them."""

import pytest
from programs import assert_explained, assert_quiet, programs, run

SETUP = """\
from torch.distributions import Bernoulli, Categorical, Normal
flat, labels, other = y[:, 0].clone(), torch.tensor([0, 1, 2, 0, 1, 2]), torch.randn(6, 4)
def train(model, objective, steps=3):
    optimizer = sgd(model)
    for step in range(steps):
        optimizer.zero_grad(); objective().backward(); optimizer.step()
one, three = mlp(), mlp(3)
"""


def with_setup(table):
    return "".join(f"=== {part.replace(chr(10), chr(10) + SETUP, 1)}" for part in table.split("=== ")[1:])


FAULTS = with_setup("""
=== by hand | loss-broadcast | flat | `one(x).squeeze(1)`
train(one, lambda: (one(x) - flat).pow(2).mean())  # cause
=== in a loss module | loss-broadcast | flat | squeeze(1)
criterion = nn.L1Loss()
train(one, lambda: criterion(one(x), flat))  # cause
=== in an unreduced loss | loss-broadcast | flat | squeeze(1)
train(one, lambda: F.mse_loss(one(x), flat, reduction="none").sum(1).mean())  # cause
=== target unsqueezed for a model that squeezes | loss-broadcast | flat | squeeze(1)
train(one, lambda: (one(x)[:, 0] - flat.unsqueeze(1)).abs().mean())  # cause
=== target without a graph | loss-broadcast | flat | `flat.unsqueeze(1)`
def objective():
    with torch.no_grad():
        target = flat + 0.9 * one(other)  # cause
    return (one(x) - target).square().mean()
train(one, objective)
=== all flat tensors are named | loss-broadcast | alive | squeeze(1)
alive = torch.ones(6)
def objective():
    future = one(other).detach() * alive  # cause
    return F.smooth_l1_loss(one(x).squeeze(1), flat + future)
train(one, objective)
=== weights of samples | loss-broadcast | y | `y.squeeze(1)`
train(three, lambda: (F.cross_entropy(three(x), labels, reduction="none") * y).mean())  # cause
=== clipped policy ratio | loss-broadcast | y
def objective():
    ratio = (Categorical(logits=three(x)).log_prob(labels) - y).exp()  # cause
    return -torch.min(ratio * flat, ratio.clamp(0.8, 1.2) * flat).mean()
train(three, objective)
=== advantages unsqueezed in a clipped objective | loss-broadcast | flat
def objective():
    ratio = three(x)[:, 0].exp()
    return torch.min(ratio * flat.unsqueeze(1), ratio.detach()).mean()  # cause
train(three, objective)
=== two terms that are added and summed | loss-broadcast | flat
train(one, lambda: (one(x).square() + flat).sum())  # cause
=== two terms that are added and weighted | loss-broadcast | flat
train(one, lambda: ((one(x).square() + flat) * y.abs()).mean())  # cause
=== a difference that is multiplied by itself | loss-broadcast | flat
def objective():
    error = one(x) - flat  # cause
    return (error * error).mean()
train(one, objective)
=== a sum in a denominator | loss-broadcast | flat
train(one, lambda: (torch.tensor(1.0) / (one(x).exp() + flat.exp())).mean())  # cause
=== a sum in a number's denominator | loss-broadcast | flat
train(one, lambda: (1 / (one(x).exp() + flat.exp())).mean())  # cause
=== cross entropy by hand | loss-broadcast | flat
train(one, lambda: -(flat.sigmoid() * one(x).sigmoid().log()).mean())  # cause
=== dice loss | loss-broadcast | mask | squeeze(1)
net, images, mask = nn.Conv2d(2, 1, 1), torch.randn(3, 2, 5, 5), torch.rand(3, 5, 5)
def objective():
    inside = net(images).sigmoid()
    overlap = (inside * mask).sum((1, 2, 3))  # cause
    return 1 - (2 * overlap / (inside.sum() + mask.sum())).mean()
train(net, objective)
=== normal distribution | loss-broadcast | flat | squeeze(1)
train(one, lambda: -Normal(one(x), 1.0).log_prob(flat).mean())  # cause
=== categorical distribution | loss-broadcast | actions
actions = labels[:, None]
train(three, lambda: -Categorical(logits=three(x)).log_prob(actions).mean())  # cause
=== two columns of one output | loss-broadcast | out
def objective():
    out = three(x)
    return ((out[:, :1] - y).square() / out[:, 1].exp()).mean()  # cause
train(three, objective)
=== term that begins late | loss-broadcast | flat
steps = iter(range(100))
def objective():
    out = one(x)
    if next(steps) < 5:
        return out.square().mean()
    return (out - flat).square().mean()  # cause
train(one, objective, 8)
=== softmax through views | double-activation | scores | remove the softmax
def objective():
    scores = three(x).softmax(1)  # cause
    return F.cross_entropy(scores.t().contiguous().t().reshape(-1, 3)[:6], labels)
train(three, objective)
=== layer in a container | double-activation | net.1 | remove the sigmoid
net = nn.Sequential(one, nn.Sigmoid())  # cause
train(net, lambda: nn.BCEWithLogitsLoss()(net(x).squeeze(1), flat.sigmoid()))
=== sigmoid before cross entropy | double-activation
train(three, lambda: F.cross_entropy(three(x).sigmoid(), labels))  # cause
=== probabilities that other code needs | double-activation | chance | `chance.logit(eps=1e-6)`
def objective():
    chance = one(x).sigmoid()  # cause
    print(chance > 0.5)
    return F.binary_cross_entropy_with_logits(chance, y.sigmoid())
train(one, objective)
=== steps of a long sequence | double-activation
def objective():
    steps = [three(x).softmax(1) for _ in range(70)]  # cause
    return F.cross_entropy(torch.cat(steps), labels.repeat(70))
train(three, objective, 1)
=== steps written into a buffer | double-activation
def objective():
    steps = torch.zeros(2, 6, 3)
    for at in range(2):
        steps[at] = three(x).softmax(1)  # cause
    return F.cross_entropy(steps.view(-1, 3), labels.repeat(2))
train(three, objective)
=== average of an ensemble | double-activation | mixed | log()
def objective():
    mixed = (three(x).softmax(1) + three(other).softmax(1)) / 2  # cause
    return F.cross_entropy(mixed, labels)
train(three, objective)
=== softmax by hand | double-activation
def objective():
    weights = three(x).exp()
    scores = weights / weights.sum(1, keepdim=True)  # cause
    return F.cross_entropy(scores, labels)
train(three, objective)
=== temperature on probabilities | double-activation
def objective():
    student = three(x).softmax(1)  # cause
    return F.kl_div(F.log_softmax(student / 4, 1), other[:, :3].softmax(1), reduction="batchmean")
train(three, objective)
=== nll_loss on probabilities | double-activation | | log_softmax in place
train(three, lambda: nn.NLLLoss()(three(x).softmax(1), labels))  # cause
=== nll_loss on raw scores | double-activation | | `three(x).log_softmax(-1)`
train(three, lambda: F.nll_loss(three(x), labels))  # cause
=== masked nll_loss on raw scores | double-activation
train(three, lambda: (F.nll_loss(three(x).relu(), labels, reduction="none") * flat.abs()).mean())  # cause
=== kl_div on probabilities | double-activation
train(three, lambda: F.kl_div(three(x).softmax(1), other[:, :3].softmax(1), reduction="batchmean"))  # cause
=== kl_div with a target that is no logarithm | double-activation | teacher | log()
teacher = other[:, :3].softmax(1)
train(three, lambda: F.kl_div(three(x).log_softmax(1), teacher, reduction="sum", log_target=True))  # cause
=== ctc_loss on raw scores | double-activation
train(three, lambda: F.ctc_loss(three(x)[:, None], torch.tensor([[1, 2]]), [6], [2]))  # cause
=== probabilities as logits | double-activation | | `probs=`
train(three, lambda: -Categorical(logits=three(x).softmax(1)).log_prob(labels).mean())  # cause
=== log-probabilities as probabilities | double-activation | | `logits=`
train(three, lambda: -Categorical(three(x).log_softmax(1)).log_prob(labels).mean())  # cause
=== bernoulli | double-activation | | `probs=`
train(one, lambda: -Bernoulli(logits=one(x).sigmoid()).log_prob(torch.ones(6, 1)).mean())  # cause
=== second sigmoid in a dice loss | double-activation | chance | remove the second sigmoid
def objective():
    chance = one(x).sigmoid()  # cause
    return 1 - (torch.sigmoid(chance) * y).sum()
train(one, objective)
""")

CORRECT = with_setup("""
=== all pairs of one tensor
def objective():
    scores = one(x)
    return F.softplus(scores - scores.squeeze(1)).mean()
train(one, objective)
=== masked pairs
train(one, lambda: ((one(x) - flat).square() * (labels[:, None] == labels)).mean())
=== pairs picked by a mask
train(one, lambda: (one(x) - flat)[labels[:, None] < labels].square().mean())
=== hinge over positives and negatives
train(one, lambda: (1 - one(x)[:, 0][:, None] + one(other)[:, 0]).relu().mean())
=== both axes written out
train(one, lambda: (one(x) - flat[None, :]).abs().mean())
=== energy distance
def distance(a, b):
    return (a[:, None] - b).abs().mean()
def objective():
    drawn = one(x)[:, 0]
    return 2 * distance(drawn, flat) - distance(drawn, drawn)
train(one, objective)
=== squared distances by expansion
def objective():
    a, b = three(x), three(other)
    return (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T).mean()
train(three, objective)
=== kernel density
train(one, lambda: -(-(one(x) - flat).square()).exp().mean(1).log().mean())
=== nearest neighbours
train(three, lambda: (three(x)[:, None] - other[:, :3]).square().sum(-1).min(1).values.mean())
=== as many features as samples
centres, head = torch.randn(6), nn.Linear(6, 1)
train(head, lambda: F.mse_loss(head((y - centres).square()), y))
=== as many outputs as samples
times, curves = torch.randn(6), torch.randn(6, 6)
train(one, lambda: F.mse_loss(one(x) * times, curves))
=== lengths that are equal only at first
sizes = iter([6, 5, 4])
train(one, lambda: (one(x) - flat[: next(sizes)]).square().mean())
=== solution on a square grid
exact = (flat.exp()[:, None] * other[:, 0].sin()).reshape(-1, 1)
train(one, lambda: F.mse_loss(one(x.repeat(6, 1)), exact))
=== minibatches of a square table
table = y * other[:, 0]
wide = mlp(6)
train(wide, lambda: (wide(x[:2]) - table[:2]).square().mean())
=== targets that are sums over a table
goal = (y * other[:, 0]).sum(1)
train(one, lambda: F.mse_loss(one(x)[:, 0], goal))
=== batch of one
train(one, lambda: (one(x[:1]) - flat[:1]).square().mean())
=== log_softmax twice
train(three, lambda: F.cross_entropy(three(x).log_softmax(1), labels))
=== logarithm of a mixture
train(three, lambda: F.nll_loss((three(x).softmax(1) + three(other).softmax(1) + 1e-8).log(), labels))
=== attention over logits
train(three, lambda: F.cross_entropy((x @ x.T).softmax(1) @ three(x), labels))
=== gated logits
train(three, lambda: F.cross_entropy(three(other).sigmoid() * three(x), labels))
=== bounded logits
train(three, lambda: F.cross_entropy(30 * three(x).sigmoid(), labels) + F.cross_entropy(three(x).tanh(), labels))
=== bounded in place
train(three, lambda: F.cross_entropy(three(x).sigmoid().clone().mul_(30), labels))
=== normalised by hand
def objective():
    scores = three(x)
    return F.nll_loss(scores - scores.logsumexp(1, keepdim=True), labels)
train(three, objective)
=== normaliser added to the loss
def objective():
    scores = three(x)
    return F.nll_loss(scores, labels) + scores.logsumexp(1).mean()
train(three, objective)
=== nll_loss picks probabilities for a formula
train(three, lambda: (1 - (-F.nll_loss(three(x).softmax(1), labels, reduction="none")) ** 0.7).mean())
=== softmax over each axis in turn
train(three, lambda: (three(x).softmax(0).softmax(1) * other[:, :3]).sum())
=== probabilities beside the logits
def objective():
    scores = three(x)
    return F.cross_entropy(scores, other[:, :3].softmax(1)) + scores.softmax(1).square().mean()
train(three, objective)
=== positive weights as probabilities
train(three, lambda: -Categorical(three(x).relu() + 0.01).log_prob(labels).mean())
=== firing rates as logits
train(three, lambda: F.cross_entropy(torch.stack([three(x).sigmoid(), three(other).sigmoid()]).mean(0), labels))
=== input that raises a logit
three.requires_grad_(False)
image = x.clone().requires_grad_()
optimizer = torch.optim.SGD([image], 0.1)
for step in range(3):
    optimizer.zero_grad(); F.nll_loss(three(image), labels).backward(); optimizer.step()
""")


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_fault(body, expected):
    assert_explained(run(body), *expected)


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_correct_program(body, expected):
    assert_quiet(run(body))


def test_a_broadcast_shows_where_each_shape_came_from():
    result = run(
        SETUP
        + "def objective():\n    out = one(x)\n    goal = x.sum(1)\n    return (2 * out - goal.exp()).abs().mean()"
        "\ntrain(one, objective)"
    )
    origins = {site.label: result.line(site).strip() for site in result.alarms[0].sites}
    assert origins == {
        "`2 * out` gets the shape [6, 1] here, from `one.2`": "out = one(x)",
        "`goal.exp()` gets the shape [6] here": "goal = x.sum(1)",
    }


def test_a_broadcast_in_a_metric_is_a_note():
    result = run(SETUP + "train(one, lambda: one(x).square().mean())\nprint((one(x).detach() - flat).abs().mean())")
    assert [(finding.code, finding.severity) for finding in result.report.findings] == [("loss-broadcast", "note")]


@pytest.mark.parametrize("total", ["terms.mean()", "-(0.5 * terms + 1).mean()", "(terms / 2).mean(1).mean()"])
def test_a_broadcast_that_leaves_the_mean_unchanged_is_a_note(total):
    objective = f"def objective():\n    terms = one(x).square() + one(other).abs().sum(1)\n    return {total}\n"
    [finding] = run(SETUP + objective + "train(one, objective)").report.findings
    assert (finding.code, finding.severity) == ("loss-broadcast", "note")
    assert "the mean is still right" in finding.notes[0]


def test_one_activation_names_every_loss_that_it_feeds():
    result = run(
        SETUP + "net = nn.Sequential(three, nn.Softmax(1))\ndef objective():\n"
        "    first = F.cross_entropy(net(x), labels)\n    return first + F.cross_entropy(net(other), labels)\n"
        "train(net, objective)"
    )
    [finding] = result.alarms
    second_line = len(result.source.splitlines()) - 1
    assert finding.notes[-1].startswith("the same fault is at")
    assert finding.notes[-1].endswith(f":{second_line}")
