"""Correct programs that look like faults."""

import pytest
from programs import assert_quiet, programs, run

CORRECT = """
=== a straight-through estimator as the loss
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x).abs()
    opt.zero_grad(); (out + (out.round() - out).detach()).mean().backward(); opt.step()
=== a loss with one value and another gradient
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    soft, hard = F.mse_loss(out, y), F.mse_loss(out.detach().round(), y)
    opt.zero_grad(); (hard + soft - soft.detach()).backward(); opt.step()
=== a perturbation between two backward calls
model = mlp()
opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).sum().backward()
    push = 0.01 * model[0].bias.grad
    model[0].bias.data.add_(push); model(x).sum().backward(); model[0].bias.data.sub_(push)
    opt.step()
=== a stable logsumexp
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    top = out.max().detach()
    opt.zero_grad(); ((out - top).exp().sum().log() + top).backward(); opt.step()
=== a float that weighs a term
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    weight = 1 / (1 + out.abs().mean().item())
    main = weight * F.mse_loss(out, y)
    opt.zero_grad(); (main + 1.0).backward(); opt.step()
=== a running total beside the loss
model, total = mlp(), 0.0
opt = sgd(model)
for _ in range(4):
    loss = F.mse_loss(model(x), y) + 1e-8
    total = total + loss.item()
    opt.zero_grad(); loss.backward(); opt.step()
=== a backbone in eval mode under no_grad
backbone, head = mlp(4).eval(), mlp()
opt = sgd(backbone, head)
for _ in range(4):
    with torch.no_grad():
        features = backbone(x)
    opt.zero_grad(); head(features).sum().backward(); opt.step()
=== a teacher in the optimizer that follows by averaging
student = mlp()
teacher = copy.deepcopy(student)
opt = sgd(student, teacher)
for _ in range(4):
    with torch.no_grad():
        goal = teacher(x + 1)
    opt.zero_grad(); F.mse_loss(student(x), goal).backward(); opt.step()
    for slow, fast in zip(teacher.parameters(), student.parameters()):
        slow.data.lerp_(fast.data, 0.1)
=== second-order meta-learning
model = mlp()
opt = sgd(model)
for _ in range(3):
    fast = dict(model.named_parameters())
    for _ in range(14):
        loss = F.mse_loss(torch.func.functional_call(model, fast, x), y)
        grads = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        fast = {name: w - 0.01 * g for (name, w), g in zip(fast.items(), grads)}
    opt.zero_grad(); F.mse_loss(torch.func.functional_call(model, fast, x), -y).backward(); opt.step()
=== first-order meta-learning
model = mlp()
opt = sgd(model)
for _ in range(3):
    fast = dict(model.named_parameters())
    for _ in range(14):
        loss = F.mse_loss(torch.func.functional_call(model, fast, x), y)
        grads = torch.autograd.grad(loss, list(fast.values()))
        fast = {name: w - 0.01 * g for (name, w), g in zip(fast.items(), grads)}
    opt.zero_grad(); F.mse_loss(torch.func.functional_call(model, fast, x), -y).backward(); opt.step()
=== a Jacobian by rows
x.requires_grad_()
out = mlp(20)(x)
rows = []
for column in range(20):
    x.grad = None
    out[:, column].sum().backward(retain_graph=True)
    rows.append(x.grad.clone())
=== a trunk that is retained over micro-batches
trunk, head = mlp(4), mlp()
opt = sgd(trunk, head)
for _ in range(3):
    opt.zero_grad()
    shared = trunk(x)
    for row in range(6):
        head(shared[row]).sum().backward(retain_graph=True)
    opt.step()
=== an unrolled model that is evaluated once without no_grad
class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(4, 4)
    def forward(self, t):
        for _ in range(40):
            t = self.cell(t)
        return t
model = Unrolled()
opt = sgd(model)
for _ in range(3):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
print(model(x).sum())
=== a window of recent losses
import collections
model, recent = mlp(), collections.deque(maxlen=8)
opt = sgd(model)
for _ in range(20):
    loss = model(x).sum()
    opt.zero_grad(); loss.backward(); opt.step()
    recent.append(loss)
=== gradients in one flat buffer
model = mlp()
opt = sgd(model)
sizes = [p.numel() for p in model.parameters()]
flat = torch.zeros(sum(sizes))
for p, piece in zip(model.parameters(), flat.split(sizes)):
    p.grad = piece.view_as(p)
for _ in range(5):
    flat.zero_(); model(x).sum().backward(); opt.step()
=== a step in a gradient hook
model = mlp()
opts = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
def step(p):
    opts[p].step(); opts[p].zero_grad()
for p in model.parameters():
    p.register_post_accumulate_grad_hook(step)
for _ in range(5):
    model(x).sum().backward()
=== a live view of the gradients
model = mlp()
model(x).sum().backward()
grads = [p.grad for p in model.parameters()]
for _ in range(5):
    model.zero_grad(set_to_none=False); model(x).sum().backward()
    with torch.no_grad():
        for p, g in zip(model.parameters(), grads):
            p -= 0.01 * g
=== a loop variable that still holds a gradient
model = mlp()
for _ in range(5):
    model(x).sum().backward()
    for p in model.parameters():
        g = p.grad.data
        p.data -= 0.01 * g + 0.001 * g.sign()
        p.grad.data.zero_()
=== gradients that are kept and then released
model = mlp()
opt = sgd(model)
for _ in range(5):
    opt.zero_grad(); model(x).sum().backward()
    first = [p.grad for p in model.parameters()]
    opt.zero_grad(); model(x).var().backward()
    for p, g in zip(model.parameters(), first):
        p.grad += g
    opt.step()
=== a worker whose gradients the shared model aliases once
worker = mlp()
shared = copy.deepcopy(worker)
opt = sgd(shared)
for _ in range(5):
    worker.load_state_dict(shared.state_dict())
    worker.zero_grad(set_to_none=False); worker(x).sum().backward()
    for ours, theirs in zip(worker.parameters(), shared.parameters()):
        if theirs.grad is None:
            theirs.grad = ours.grad
    opt.step()
=== a trunk that steps after its two heads
trunk, one, two = mlp(4), mlp(), mlp()
opt_trunk, opt_one, opt_two = sgd(trunk), sgd(one), sgd(two)
for _ in range(4):
    opt_trunk.zero_grad()
    opt_one.zero_grad(); one(trunk(x)).sum().backward(); opt_one.step()
    opt_two.zero_grad(); two(trunk(x)).sum().backward(); opt_two.step()
    opt_trunk.step()
=== two optimizers that take turns on one line
one, two = mlp(4), mlp()
opts = sgd(one), sgd(two)
for _ in range(4):
    for opt in opts:
        opt.zero_grad(); two(one(x)).sum().backward(); opt.step()
=== saliency maps after training
model = mlp()
opt = sgd(model)
for _ in range(3):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
for _ in range(4):
    model.zero_grad()
    hidden = model[0](x)
    hidden.retain_grad()
    model[1:](hidden).sum().backward()
    print(hidden.grad.sum())
=== a step that is skipped when the gradient is not finite
model = mlp()
opt = sgd(model)
for step in range(8):
    opt.zero_grad(); (model(x) * (float("inf") if step == 3 else 1)).sum().backward()
    if all(p.grad.isfinite().all() for p in model.parameters()):
        opt.step()
=== NaN that is masked off harmlessly
model = mlp()
opt = sgd(model)
y[0] = float("nan")
for _ in range(4):
    error = model(x) - y
    opt.zero_grad(); error[~y.isnan()].abs().mean().backward(); opt.step()
=== binary weights through .data
model = mlp()
opt = sgd(model)
for _ in range(4):
    real = model[2].weight.data.clone()
    model[2].weight.data = real.sign()
    opt.zero_grad(); model(x).sum().backward()
    model[2].weight.data.copy_(real)
    opt.step()
=== spectral and weight normalisation
model = mlp()
nn.utils.spectral_norm(model[0]); nn.utils.parametrizations.weight_norm(model[2])
opt = sgd(model)
for _ in range(8):
    opt.zero_grad(); (model(x) - model(x + 1)).sum().backward(); opt.step()
=== sparse gradients and lazy layers
table, head = nn.Embedding(9, 4, sparse=True), nn.LazyLinear(1)
opt = sgd(table, head)
for _ in range(4):
    opt.zero_grad(); head(table(torch.tensor([1, 2]))).sum().backward(); opt.step()
=== complex weights
w = torch.randn(4, dtype=torch.cfloat, requires_grad=True)
opt = torch.optim.Adam([w])
for _ in range(4):
    opt.zero_grad(); (x * w).sqrt().abs().sum().backward(); opt.step()
=== a model for each fold
for _ in range(3):
    model = mlp()
    opt = sgd(model)
    for _ in range(4):
        opt.zero_grad(); model(x).sum().backward(); opt.step()
=== pretraining, and then a new head on a fixed encoder
encoder, decoder, head = mlp(4), mlp(4), mlp()
for last, opt in ((decoder, sgd(encoder, decoder)), (head, sgd(head))):
    for _ in range(4):
        opt.zero_grad(); last(encoder(x)).sum().backward(); opt.step()
=== optimising an input through a fixed network
model = mlp().eval()
x.requires_grad_()
opt = torch.optim.Adam([x])
for _ in range(6):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
=== steps that only plot a schedule
model = mlp()
opt, schedule = (opt := sgd(model)), torch.optim.lr_scheduler.StepLR(opt, 2)
model(x)
for _ in range(6):
    opt.step(); schedule.step()
=== kept gradient accumulators
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
opt, kept = sgd(model), [weight.view_as(weight).grad_fn.next_functions[0][0] for weight in model.parameters()]
for _ in range(8):
    opt.zero_grad(); F.mse_loss(model(x), x).backward(); opt.step()
=== Variables in the old style
from torch.autograd import Variable
cell, head, h = nn.RNNCell(4, 4), nn.Linear(4, 1), torch.zeros(6, 4)
opt = sgd(cell, head)
for _ in range(8):
    h = cell(Variable(x, requires_grad=True), Variable(h))
    opt.zero_grad(); F.mse_loss(head(h), Variable(y)).backward(); opt.step()
=== a look ahead that rebinds the loop variable
model, ahead = mlp(), []
for _ in range(4):
    model.zero_grad(); model(x).sum().backward()
    for p in model.parameters():
        p = p.detach() - 0.1 * p.grad
        ahead.append(p)
=== attention to a single key
query, value = mlp(), mlp()
opt = sgd(query, value)
for _ in range(4):
    opt.zero_grad(); F.mse_loss(query(x).softmax(-1) * value(x), y).backward(); opt.step()
=== a policy that draws with torch.normal and learns by log_prob
policy = mlp()
opt = sgd(policy)
for _ in range(4):
    mean = policy(x)
    action = torch.normal(mean, 1.0)
    opt.zero_grad(); ((action - mean).square() * y).mean().backward(); opt.step()
=== weights initialised from computed values
model = mlp()
opt = sgd(model)
model[0].bias.data.copy_(-model[0](x).mean(0).detach())
for _ in range(4):
    penalty = sum(weight.square().sum() for weight in model.parameters())
    opt.zero_grad(); (F.mse_loss(model(x), y) + 0.01 * penalty).backward(); opt.step()
=== loop variables that are reused for scores
model, total = mlp(), 0
for _ in range(4):
    model.zero_grad(); model(x).sum().backward()
    for p in model.parameters():
        p = p.detach() + p.grad; total += p.sum()
    for g in [p.grad for p in model.parameters()]:
        g = g + 1
=== a first step with a batch of one and a weight of zero
model = mlp(3)
(0 * F.cross_entropy(model(x[:1]), torch.tensor([1]))).backward(); sgd(model).step()
=== collocation points that require grad
model = mlp()
opt = sgd(model)
x.requires_grad_()
for _ in range(8):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    opt.zero_grad(); slope.square().sum().add(model(x).sum()).backward(); opt.step()
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "_expected"), programs(CORRECT))
def test_correct_program(body, _expected):
    assert_quiet(run(body))
