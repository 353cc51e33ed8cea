"""Clips with no effect, updates that are lost, and gradients of zero, each with its correct look-alikes."""

import pytest
import torch
from programs import assert_explained, assert_quiet, programs, run

from gradscope.capture.torchapi import digests

FAULTS = """
=== a clip after the step | grad-clipping | model | before opt.step()
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward(); opt.step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause
=== a clip before backward | grad-clipping | model | after the backward call
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause
    model(x).square().sum().backward(); opt.step()
=== a clip of zeroed gradients | grad-clipping | model | after the backward call
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(set_to_none=False)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause
    model(x).square().sum().backward(); opt.step()
=== a clip by value after the step | grad-clipping | model | before opt.step()
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward(); opt.step()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)  # cause
=== a generator that serves one clip | grad-clipping | weights | list(
import warnings; model = mlp(); opt = sgd(model)
weights = model.parameters()
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nn.utils.clip_grad_norm_(weights, 1.0)  # cause
    opt.step()
=== a clip of the target network | grad-clipping | target | parameters that `opt` updates
model = mlp(); target = copy.deepcopy(model); opt = sgd(model)
for _ in range(4):
    with torch.no_grad(): goal = target(x) + 1
    opt.zero_grad(); F.mse_loss(model(x), goal).backward()
    nn.utils.clip_grad_norm_(target.parameters(), 1.0)  # cause
    opt.step()
=== the critic is clipped for the generator's step | grad-clipping | critic | parameters that `g_opt` updates
maker, critic = mlp(4), mlp(); g_opt, d_opt = sgd(maker), sgd(critic)
for _ in range(4):
    d_opt.zero_grad(); (critic(maker(x).detach()) - critic(x)).mean().backward()
    nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
    d_opt.step()
    g_opt.zero_grad(); (-critic(maker(x))).mean().backward()
    nn.utils.clip_grad_norm_(critic.parameters(), 1.0)  # cause
    g_opt.step()
=== a clamp by hand after the step | grad-clipping | p | before opt.step()
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward(); opt.step()
    for p in model.parameters():
        p.grad.data.clamp_(-1, 1)  # cause
=== a clamp by hand before backward | grad-clipping | opt | after the backward call
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad()
    for p in model.parameters():  # cause
        if p.grad is not None:
            p.grad.clamp_(-1, 1)
    model(x).square().sum().backward()
    opt.step()
=== a clamp whose result is dropped | grad-clipping | clamp | clamp_()
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward()
    for p in model.parameters():
        p.grad.clamp(-1, 1)  # cause
    opt.step()
=== a helper that iterates twice | grad-clipping | weights | list(
def clip(weights, limit):
    norm = torch.stack([p.grad.norm() for p in weights]).norm()
    for p in weights:
        p.grad.mul_(min(1, limit / norm))
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward()
    clip(model.parameters(), 0.1)  # cause
    opt.step()
=== a loop over what the optimizer consumed | grad-clipping | weights | list(
model = mlp(); weights = (p for p in model.parameters()); opt = torch.optim.SGD(weights, 0.1)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward()
    for p in weights:  # cause
        p.grad.clamp_(-1, 1)
    opt.step()
=== a clip under a scaler | grad-clipping | scaler | scaler.unscale_(opt)
model = mlp(); opt = sgd(model); scaler = torch.amp.GradScaler("cpu")
for _ in range(4):
    opt.zero_grad(); scaler.scale(model(x).square().mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause
    scaler.step(opt); scaler.update()
=== a new clamped gradient under a scaler | grad-clipping | scaler | scaler.unscale_(opt)
model = mlp(); opt = sgd(model); scaler = torch.amp.GradScaler("cpu")
for _ in range(4):
    opt.zero_grad(); scaler.scale(model(x).square().mean()).backward()
    for p in model.parameters():
        p.grad = p.grad.clamp(-1, 1)  # cause
    scaler.step(opt); scaler.update()
=== a clip under a loss scale by hand | grad-clipping | model | divide the gradients
model = mlp(); opt = sgd(model); SCALE = 1024
for _ in range(4):
    opt.zero_grad(); loss = model(x).square().mean()
    (loss * SCALE).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # cause
    for p in model.parameters():
        p.grad.div_(SCALE)
    opt.step()
=== a schedule that is shorter than the run | update-lost | model | as long as the run
model = mlp(); opt = sgd(model)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: max(0, 1 - step / 4))  # cause
for _ in range(20):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step(); schedule.step()
=== a warm-up that is never stepped | update-lost | model | never called
model = mlp(); opt = sgd(model)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, step / 4))  # cause
for _ in range(10):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step()
=== a scheduler that multiplies a rate of zero | update-lost | model | peak rate
model = mlp()
opt = torch.optim.Adam(model.parameters(), lr=0.0)  # cause
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.01 * (step + 1))
for _ in range(10):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step(); schedule.step()
=== a warm-up by hand that sets one group | update-lost | head | rate
body, head = mlp(4), mlp()
opt = torch.optim.SGD([
    {"params": body.parameters(), "lr": 0.0},
    {"params": head.parameters(), "lr": 0.0},  # cause
])
for step in range(10):
    opt.param_groups[0]["lr"] = 0.01 * (step + 1)
    opt.zero_grad(); head(body(x)).square().mean().backward(); opt.step()
=== a decay by hand that compounds | update-lost | model | whole run
model = mlp(); opt = sgd(model)
for step in range(30):
    for group in opt.param_groups:
        group["lr"] *= 0.5**step  # cause
    opt.zero_grad(); model(x).square().mean().backward(); opt.step()
=== weights in bfloat16 | update-lost | bfloat16 | float32
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model.bfloat16()  # cause
opt = torch.optim.Adam(model.parameters(), lr=2e-5)
for _ in range(10):
    opt.zero_grad(); model(x.bfloat16()).square().mean().backward(); opt.step()
=== an update by hand in float16 | update-lost | w | float32
w = torch.ones(4, dtype=torch.float16, requires_grad=True)  # cause
for _ in range(10):
    (x.half() * w).sum().backward()
    with torch.no_grad():
        w -= 1e-5 * w.grad
    w.grad = None
=== a chain of sigmoids | update-lost | sigmoid | ReLU
model = nn.Sequential(*[layer for _ in range(14) for layer in (nn.Linear(4, 4), nn.Sigmoid())]); opt = sgd(model)
for _ in range(10):
    loss = model(x).square().mean()  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== a target network copied the wrong way | update-lost | model | swapped
model, target = mlp(), mlp(); opt = sgd(model)
for step in range(20):
    opt.zero_grad(); model(torch.randn(6, 4)).square().mean().backward(); opt.step()
    if step % 3 == 2:
        model.load_state_dict(target.state_dict())  # cause
=== an average with a warm-up copied the wrong way | update-lost | model | swapped
model = mlp(); average = copy.deepcopy(model); opt = sgd(model)
for step in range(10):
    opt.zero_grad(); model(torch.randn(6, 4)).square().mean().backward(); opt.step()
    for kept, live in zip(average.parameters(), model.parameters()):
        live.data.lerp_(kept.data, 1 - 1 / (step + 3))  # cause
=== a blend in two operations | update-lost | model | swapped
model, average = mlp(), mlp(); opt = sgd(model)
for step in range(10):
    opt.zero_grad(); model(torch.randn(6, 4)).square().mean().backward(); opt.step()
    for kept, live in zip(average.parameters(), model.parameters()):
        live.data.mul_(0.01).add_(kept.data, alpha=0.99)  # cause
=== perturbed weights restored after the step | update-lost | model | before the step
model = mlp(); opt = sgd(model)
for step in range(10):
    saved, batch = copy.deepcopy(model.state_dict()), torch.randn(6, 4)
    opt.zero_grad(); model(batch).square().mean().backward()
    for p in model.parameters():
        p.data.add_(p.grad, alpha=0.05)
    opt.zero_grad(); model(batch).square().mean().backward(); opt.step()
    model.load_state_dict(saved)  # cause
=== a dead ReLU | zero-gradient | first | bias
first, last = nn.Linear(4, 8), nn.Linear(8, 1); opt = sgd(first, last)
nn.init.constant_(first.bias, -20)
for _ in range(8):
    hidden = first(x).relu()  # cause
    opt.zero_grad(); F.mse_loss(last(hidden), y).backward(); opt.step()
=== a ReLU that one step kills | zero-gradient | model | learning rate
model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), 5.0)
nn.init.constant_(model.bias, 9)
for _ in range(12):
    out = F.relu(model(x.abs()))  # cause
    opt.zero_grad(); F.mse_loss(out, y.abs()).backward(); opt.step()
=== a gate and its branch at zero | zero-gradient | gate | random
body, branch, gate = mlp(), nn.Linear(4, 1, bias=False), nn.Parameter(torch.zeros(()))
branch.weight.data.zero_()  # cause
opt = torch.optim.SGD([*body.parameters(), *branch.parameters(), gate], 0.1)
for _ in range(8):
    opt.zero_grad(); F.mse_loss(body(x) + branch(x) * gate.tanh(), y).backward(); opt.step()
=== a softmax over the one chosen expert | zero-gradient | router | several values
body, router = mlp(), nn.Linear(4, 3); opt = sgd(body, router)
for _ in range(8):
    share = router(x).topk(1).values.softmax(-1)  # cause
    opt.zero_grad(); F.mse_loss(body(x) * share, y).backward(); opt.step()
=== a value minus itself | zero-gradient | side | itself
body, side = mlp(), mlp(); opt = sgd(body, side)
for _ in range(8):
    code = side(x)
    gap = code - code  # cause
    opt.zero_grad(); F.mse_loss(body(x) + gap, y).backward(); opt.step()
=== a weight that integer division keeps at zero | zero-gradient | side | weight
body, side = mlp(), mlp(); opt = sgd(body, side)
for step in range(8):
    term = (step // 100) * side(x).square().mean()  # cause
    opt.zero_grad(); (body(x).square().mean() + term).backward(); opt.step()
"""

CORRECT = """
=== an attack that is switched off, and would normalise its own gradient
def perturbed(model, attack):
    noise = torch.zeros_like(x, requires_grad=attack)
    if attack:
        for _ in range(2):
            model(x + noise).sum().backward()
            noise.grad.div_(noise.grad.norm())
            noise.data.add_(noise.grad)
    return x + noise.detach()
model = mlp(); opt = sgd(model)
for _ in range(4):
    batch = perturbed(model, attack=False)
    opt.zero_grad()
    model(batch).square().mean().backward()
    opt.step()
=== a clip at infinity, and a huge one, that read the norm
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().sum().backward(); opt.step()
    print(nn.utils.clip_grad_norm_(model.parameters(), float("inf")))
    print(nn.utils.clip_grad_norm_(model.parameters(), 1e9))
=== a clip for each part, one of them frozen
body, head = mlp(4).requires_grad_(False), mlp(); opt = sgd(head)
for _ in range(4):
    opt.zero_grad(); head(body(x)).square().sum().backward()
    nn.utils.clip_grad_norm_(body.parameters(), 1.0)
    nn.utils.clip_grad_norm_(head.parameters(), 1.0)
    opt.step()
=== a clip after unscale_, with averaging before it
model = mlp(); opt = sgd(model); scaler = torch.amp.GradScaler("cpu")
for step in range(4):
    opt.zero_grad(); scaler.scale(model(x).square().mean()).backward()
    print(sum(p.grad.norm() for p in model.parameters()))
    for p in model.parameters():
        p.grad.div_(step + 1)
    scaler.unscale_(opt); nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt); scaler.update()
=== a limit that follows the loss scale
model = mlp(); opt = sgd(model); scaler = torch.amp.GradScaler("cpu")
for _ in range(4):
    opt.zero_grad(); scaler.scale(model(x).square().mean()).backward()
    limit = 0.5 * scaler.get_scale()
    nn.utils.clip_grad_norm_(model.parameters(), limit)
    scaler.step(opt); scaler.update()
=== a clip before the gradients go to master weights
model = mlp().bfloat16(); masters = [p.detach().float().requires_grad_() for p in model.parameters()]
opt = torch.optim.SGD(masters, 1e-5)
for _ in range(10):
    model.zero_grad(); model(x.bfloat16()).square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for master, p in zip(masters, model.parameters()):
        master.grad = p.grad.float()
    opt.step()
    for master, p in zip(masters, model.parameters()):
        p.data.copy_(master.data)
=== a clip by hand that never needs to scale
def clip(weights, limit):
    weights = list(weights)
    norm = torch.stack([p.grad.norm() for p in weights]).norm()
    if norm > limit:
        for p in weights:
            p.grad.mul_(limit / norm)
model = mlp(); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().mean().backward()
    clip(model.parameters(), 100)
    opt.step()
=== clipped gradients of single samples, summed by hand
model = mlp(); opt = sgd(model)
for _ in range(4):
    sums = [torch.zeros_like(p) for p in model.parameters()]
    for row in x:
        opt.zero_grad(); model(row).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for total, p in zip(sums, model.parameters()):
            total += p.grad
    for total, p in zip(sums, model.parameters()):
        p.grad = total / len(x)
    opt.step()
=== a warm-up from zero, and a schedule that ends at zero
model = mlp(); opt = sgd(model)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: max(0, min(step / 6, (20 - step) / 14)))
for _ in range(25):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step(); schedule.step()
=== a long phase at rate zero that ends
model = mlp(); opt = sgd(model)
for step in range(22):
    opt.param_groups[0]["lr"] = 0.0 if step < 19 else 0.1
    opt.zero_grad(); model(x).square().mean().backward(); opt.step()
=== a group that is frozen by its rate
body, head = mlp(4), mlp()
opt = torch.optim.SGD([{"params": body.parameters(), "lr": 0.0}, {"params": head.parameters()}], lr=0.1)
for step in range(10):
    opt.zero_grad(); head(body(x)).square().mean().backward(); opt.step()
=== Kahan summation
class Compensated(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            rest = self.state[p].setdefault("rest", torch.zeros_like(p)).sub_(p.grad, alpha=1e-5)
            old = p.clone(); p.add_(rest); rest.add_(old - p)
model = mlp().bfloat16(); opt = Compensated(model.parameters(), {"lr": 1e-5})
for _ in range(10):
    opt.zero_grad(); model(x.bfloat16()).square().mean().backward(); opt.step()
=== steps that a scaler skips
model = mlp(); opt = sgd(model); scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28)
for _ in range(20):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(x).float().square().mean()
    opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
=== Reptile with a small outer step
model = mlp(); opt = sgd(model)
for step in range(12):
    start = [p.detach().clone() for p in model.parameters()]
    opt.zero_grad(); model(torch.randn(6, 4)).square().mean().backward(); opt.step()
    for old, p in zip(start, model.parameters()):
        p.data.lerp_(old, 0.9)
=== adaptation at test time, with a reset after each batch
model = mlp(); opt = sgd(model); start = copy.deepcopy(model.state_dict())
for step in range(12):
    batch = torch.randn(6, 4)
    opt.zero_grad(); model(batch).square().mean().backward(); opt.step()
    with torch.no_grad(): print(model(batch))
    model.load_state_dict(start)
=== all rows but one are put back
table = nn.Embedding(2000, 4); opt = torch.optim.AdamW(table.parameters(), 0.1); start = table.weight.detach().clone()
for step in range(12):
    opt.zero_grad(); table(torch.arange(2000)).square().mean().backward(); opt.step()
    table.weight.data[:1999] = start[:1999]
=== signs of the weights for each pass, taken back before the step
model = mlp(); opt = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(10):
    real = [p.data.clone() for p in model.parameters()]
    for p in model.parameters():
        p.data.sign_()
    opt.zero_grad(); model(x).square().mean().backward()
    for p, values in zip(model.parameters(), real):
        p.data.copy_(0.9999 * values)
    opt.step()
=== weights clipped after each step
model = mlp(); opt = torch.optim.RMSprop(model.parameters(), 0.01)
for step in range(12):
    opt.zero_grad(); model(torch.randn(6, 4)).mean().backward(); opt.step()
    for p in model.parameters():
        p.data.clamp_(-0.01, 0.01)
=== a chain that comes alive from a last layer of zeros
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)); opt = sgd(model)
nn.init.zeros_(model[2].weight)
for _ in range(8):
    opt.zero_grad(); F.mse_loss(model(x), y).backward(); opt.step()
=== a bias that cancels in a ranking loss
model = mlp(); opt = sgd(model)
for _ in range(10):
    opt.zero_grad(); F.softplus(model(x) - model(x.flip(1))).mean().backward(); opt.step()
=== an idle expert behind a mask, and one that gets no rows
experts = nn.ModuleList(mlp() for _ in range(3)); opt = sgd(experts); chosen = torch.tensor([0, 1] * 3)
for _ in range(10):
    dense = sum((chosen == index)[:, None] * expert(x) for index, expert in enumerate(experts))
    sparse = sum(expert(x[chosen == index]).sum() for index, expert in enumerate(experts))
    opt.zero_grad(); (dense.square().mean() + sparse).backward(); opt.step()
=== a hinge that is satisfied
model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), 2.0)
for _ in range(20):
    opt.zero_grad(); F.relu(1 - model(x.abs())).mean().backward(); opt.step()
=== a spare head kept in the graph, and a term that is switched off
body, spare, side = mlp(), mlp(), mlp(); opt = sgd(body, spare, side); side_weight = 0.0
for _ in range(10):
    loss = body(x).square().mean() + 0 * spare(x).sum() + side_weight * side(x).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
=== a stable log-sum-exp
model = mlp(3); opt = sgd(model)
for _ in range(10):
    logits = model(x); top = logits.max(1, keepdim=True).values
    opt.zero_grad(); ((logits - top).exp().sum(1, keepdim=True).log() + top).mean().backward(); opt.step()
=== attention to a single key
attention = nn.MultiheadAttention(4, 1, kdim=2, vdim=2); opt = sgd(attention)
for _ in range(10):
    opt.zero_grad(); attention(x, x[:1, :2], x[:1, :2])[0].square().mean().backward(); opt.step()
"""


@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_fault(body, expected):
    result = run(body)
    assert result.error is None
    assert_explained(result, *expected)


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_look_alike(body, expected):
    assert_quiet(run(body))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_fingerprint_sees_one_bit_and_changes_that_cancel(dtype):
    weight = torch.ones(digests.CHUNK + 5, dtype=dtype)
    first = digests.fingerprint(weight)
    assert digests.fingerprint(weight.clone()) == first
    weight[7], weight[-1] = 2, 0.5  # their bit patterns add up to those of two ones
    assert digests.fingerprint(weight) != first
    assert digests.fingerprint(torch.zeros_like(weight)) == 0


def test_movement_is_exact_or_unknown():
    result = run("""
        table = nn.Embedding(4000, 8).bfloat16(); still = nn.Parameter(torch.ones(2))
        unreadable = nn.Parameter(torch.ones(2, device="meta")); frozen = torch.ones(2)
        opt = torch.optim.SGD([table.weight, still, unreadable, frozen], 0.1)
        for _ in range(3):
            opt.zero_grad(); table(torch.tensor([1234])).sum().backward(); opt.step()
    """)
    states = [(facts.moved, facts.unmoved) for facts in result.record.parameters]
    assert states == [(True, False), (False, True), (False, False), (False, False)]


def test_the_rate_of_each_group_is_recorded_in_bounded_room():
    result = run("""
        body, head = mlp(4), mlp()
        opt = torch.optim.SGD([{"params": body.parameters(), "lr": 0.5}, {"params": head.parameters()}], lr=0.1)
        for step in range(1, 301):
            opt.param_groups[0]["lr"] = 1 / step
            opt.step()
    """)
    falling, constant = result.record.rates
    assert (falling.highest.rate, falling.last.rate, falling.last.step) == (1, 1 / 300, 300)
    assert 16 < len(falling.points) <= 64
    assert all(point.rate == 1 / point.step for point in falling.points)
    assert [point.rate for point in constant.points] == [0.1]
    assert {result.record.parameters[index].model for index in constant.parameters} == {"head"}
