"""Faults that raise nothing."""

import pytest
from programs import assert_explained, programs, run

FAULTS = """
=== meta-learning on a deep copy | not-optimized | model | functional_call
model = mlp()
outer = sgd(model)
for _ in range(4):
    learner = copy.deepcopy(model)  # cause
    inner = sgd(learner)
    inner.zero_grad(); learner(x).sum().backward(); inner.step()
    outer.zero_grad(); learner(x).square().sum().backward(); outer.step()
=== moving averages in a dict | graph-growth | shadow | update `shadow` from
model = mlp()
opt = sgd(model)
shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
for _ in range(12):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
    for name, p in model.named_parameters():
        shadow[name] = 0.9 * shadow[name] + 0.1 * p  # cause
=== a sum of losses | graph-growth | total | .item()
model, total = mlp(), 0
opt = sgd(model)
for _ in range(10):
    loss = model(x).sum()
    opt.zero_grad(); loss.backward(); opt.step()
    total += loss  # cause
=== a list of losses | graph-growth | losses
model, losses = mlp(), []
opt = sgd(model)
for _ in range(10):
    loss = model(x).sum()
    opt.zero_grad(); loss.backward(); opt.step()
    losses.append(loss)  # cause
=== a validation sum | graph-growth | total | no_grad
model, total = mlp(), 0
for _ in range(30):
    total = total + model(x).sum()  # cause
=== a value from before the loop, retained | stale-graph | scale | inside the loop
raw = torch.ones(4, requires_grad=True)
opt = torch.optim.SGD([raw], 0.01)
scale = raw.exp()  # cause
for _ in range(8):
    opt.zero_grad(); (x * scale).sum().backward(retain_graph=True); opt.step()
=== an encoder behind a detach | graph-cut | encoder
encoder, head = mlp(4), mlp()
opt = sgd(encoder, head)
for _ in range(4):
    code = encoder(x).detach()  # cause
    opt.zero_grad(); head(code).sum().backward(); opt.step()
=== requires_grad forced on the loss | graph-cut | model
model = mlp()
opt = sgd(model)
for _ in range(4):
    loss = model(x).argmax(0).float().sum()  # cause
    loss.requires_grad = True
    opt.zero_grad(); loss.backward(); opt.step()
=== a penalty added as a float | graph-cut | penalty | only for logging
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    penalty = out.abs().mean().item()  # cause
    loss = F.mse_loss(out, y) + 0.1 * penalty
    opt.zero_grad(); loss.backward(); opt.step()
=== weight decay from .data | graph-cut
model = mlp()
opt = sgd(model)
for _ in range(4):
    decay = sum(p.data.square().sum() for p in model.parameters())  # cause
    opt.zero_grad(); (F.mse_loss(model(x), y) + decay).backward(); opt.step()
=== a penalty from .grad | graph-cut | | create_graph
model = mlp()
opt = sgd(model)
for _ in range(4):
    t = x.clone().requires_grad_()
    model(t).sum().backward()  # cause
    loss = F.mse_loss(model(x), y) + t.grad.norm()
    opt.zero_grad(); loss.backward(); opt.step()
=== terms copied into a new leaf | graph-cut | | torch.stack
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    extra = torch.tensor([out.mean(), out.var()], requires_grad=True).mean()  # cause
    opt.zero_grad(); (F.mse_loss(out, y) + extra).backward(); opt.step()
=== an optimizer that rebinds | not-optimized | opt | in place
class Plain(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p = p - 0.1 * p.grad  # cause
model = mlp()
opt = Plain(model.parameters(), {})
for _ in range(6):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
=== two models add into one gradient | grad-aliasing | | clone
one, two = mlp(), mlp()
opt = sgd(one, two)
for _ in range(4):
    opt.zero_grad(); one(x).sum().backward()
    for p, q in zip(one.parameters(), two.parameters()):
        q.grad = p.grad  # cause
    two(x).sum().backward(); opt.step()
=== an update that divides by zero | nonfinite | weight | this update
model = mlp()
for step in range(3):
    model.zero_grad(); model(x).sum().backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= p.grad / step  # cause
=== an attack's gradients stay in the weights | grad-lifecycle | model | autograd.grad
model = mlp()
opt = sgd(model)
def attack():
    t = x.clone().requires_grad_()
    model(t).sum().backward()  # cause
    return x + t.grad.sign()
for _ in range(4):
    opt.zero_grad(); model(attack()).sum().backward(); opt.step()
=== a spare branch from a factory | unused-parameter | two
class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = mlp()
        self.two = mlp()  # cause
net = Twins()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad(); net.one(x).sum().backward(); opt.step()
=== a term through floor | graph-cut | | straight-through
model = mlp()
opt = sgd(model)
for _ in range(4):
    out = model(x)
    cost = out.floor().mean()  # cause
    opt.zero_grad(); (F.mse_loss(out, y) + cost).backward(); opt.step()
=== a layer that is only printed | unused-parameter | spare
model = mlp()
spare = nn.Linear(2, 2)  # cause
opt = sgd(model, spare)
for _ in range(4):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
print(spare.bias.norm())
=== a spare head that also runs under no_grad | unused-parameter | spare
body, spare = mlp(4), mlp()
opt = sgd(body, spare)
def encode(t):
    features = body(t)
    spare(features)  # cause
    return features
for _ in range(4):
    with torch.no_grad():
        goal = encode(x + 1)
    opt.zero_grad(); F.mse_loss(encode(x), goal).backward(); opt.step()
=== a plain tensor on a module | not-optimized | scale | nn.Parameter
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.scale = torch.ones(1, requires_grad=True)  # cause
    def forward(self, t):
        return self.body(t) * self.scale
net = Net()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad(); net(x).sum().backward(); opt.step()
=== a layer made in every forward pass | not-optimized
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(4)
    def forward(self, t):
        return nn.Linear(4, 1)(self.body(t))  # cause
net = Net()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad(); net(x).sum().backward(); opt.step()
=== a tensor replaced after the optimizer took it | not-optimized | z
z = torch.randn(6, 4, requires_grad=True)
opt = torch.optim.SGD([z], 0.1)
for _ in range(4):
    opt.zero_grad(); z.square().sum().backward(); opt.step()
    z = z.clamp(-1, 1).detach().requires_grad_()  # cause
=== updates by hand that never clear | grad-lifecycle | w | None
w = torch.randn(4, requires_grad=True)
for _ in range(4):
    (x @ w).sum().backward()  # cause
    with torch.no_grad():
        w -= 0.1 * w.grad
=== zero_grad between backward and step | grad-lifecycle | opt | only after
model = mlp()
opt = sgd(model)
for _ in range(4):
    model(x).sum().backward()
    opt.zero_grad(set_to_none=False)  # cause
    opt.step()
=== no step | grad-lifecycle | opt | step()
model = mlp()
opt = sgd(model)
for _ in range(4):
    opt.zero_grad()
    model(x).sum().backward()  # cause
=== the generator's loss leaks into the critic | grad-lifecycle | opt_d | just before
g, d = mlp(4), mlp()
opt_g, opt_d = sgd(g), sgd(d)
for _ in range(4):
    d(g(x).detach()).mean().backward()  # cause
    opt_d.step(); opt_d.zero_grad()
    (-d(g(x))).mean().backward()
    opt_g.step(); opt_g.zero_grad()
=== a history of one gradient tensor | grad-aliasing | history | clone
model, history = mlp(), []
opt = sgd(model)
for _ in range(5):
    opt.zero_grad(set_to_none=False); model(x).square().sum().backward(); opt.step()
    history.append(model[0].weight.grad)  # cause
print([g.norm() for g in history])
=== a detached gradient | grad-aliasing | first
w = torch.randn(4, requires_grad=True)
(x @ w).sum().backward()
first = w.grad.detach()  # cause
w.grad.zero_()
w.square().sum().backward()
print(first @ w.grad)
=== a logarithm of zero | nonfinite | p | log_softmax
model = mlp(3)
opt = sgd(model)
for step in range(8):
    p = (model(x) * (1000 if step == 5 else 1)).softmax(1)
    loss = -p.log().mean()  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== NaN in the data | nonfinite | batch | clean the data
model = mlp()
opt = sgd(model)
for step in range(8):
    batch = x.clone()
    batch[0, 0] = float("nan") if step == 5 else 0
    loss = model(batch).sum()  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== a constant column is standardised | nonfinite | | divisor
model = mlp()
opt = sgd(model)
x[:, 0] = 1
data = (x - x.mean(0)) / x.std(0)  # cause
opt.zero_grad(); model(data).sum().backward(); opt.step()
=== NaN targets that are masked too late | nonfinite
model = mlp()
opt = sgd(model)
for step in range(8):
    target = y.clone()
    target[0] = float("nan") if step == 5 else 0
    error = (model(x) - target) ** 2  # cause
    opt.zero_grad(); error[~target.isnan()].mean().backward(); opt.step()
=== a row that is wholly masked | nonfinite | scores | unmasked
scores = mlp(3)(x).masked_fill(torch.arange(6)[:, None] == 0, float("-inf"))
weights = scores.softmax(1)  # cause
(weights * x[:, :3]).sum().backward()
=== the mean of nothing | nonfinite | | empty
out = mlp()(x)
part = out[y > 100].mean()  # cause
(part + out.sum()).backward()
=== a script that stops at a NaN loss | nonfinite
out = (mlp()(x) - 10).sqrt()  # cause
if torch.isnan(out.sum()):
    raise ValueError("NaN")
=== a clamp through .data before backward | modified-inplace | weight
model = mlp()
loss = model(x).sum()
model[2].weight.data.clamp_(-0.1, 0.1)  # cause
loss.backward()
=== a late-bound layer without reentrance | checkpoint | layers | bind
layers, h = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), x.requires_grad_()
for layer in layers:
    h = checkpoint(lambda t: layer(t).tanh(), h, use_reentrant=False)  # cause
h.sum().backward()
=== an average that is the first to use the weights after a step | graph-growth | average
model = mlp()
opt, average = sgd(model), {name: weight.detach() for name, weight in model.named_parameters()}
for _ in range(10):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
    for name, weight in model.named_parameters():
        average[name] = torch.lerp(average[name], weight, 0.01)  # cause
=== a layer made in forward | not-optimized | Linear | __init__
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
    def forward(self, t):
        return nn.Linear(8, 1)(self.body(t))  # cause
model = Net()
opt = sgd(model)
for _ in range(6):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
=== a loss wrapped in a Variable | graph-cut | loss | wrapping
model = mlp()
opt = sgd(model)
for _ in range(4):
    loss = model(x).sum()
    loss = torch.autograd.Variable(loss, requires_grad=True)  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== a cut value wrapped in a Variable | graph-cut | model | .data
model = mlp()
opt = sgd(model)
for _ in range(4):
    value = model(x).data  # cause
    opt.zero_grad(); torch.autograd.Variable(value, requires_grad=True).sum().backward(); opt.step()
=== an update that rebinds the loop variable | not-optimized | model | in place
model = mlp()
for _ in range(4):
    model.zero_grad(); model(x).sum().backward()
    for p in model.parameters():
        p = p - 0.1 * p.grad  # cause
=== a model made again by a factory | not-optimized | model
model = mlp()
opt = sgd(model)
model = mlp()  # cause
for _ in range(4):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
=== cross entropy over one class | graph-cut | model | sigmoid
model = mlp()
opt = sgd(model)
for _ in range(4):
    loss = F.cross_entropy(model(x), y.sigmoid())  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== a frozen model under a loss that was told to require grad | graph-cut | model | requires_grad_(True)
model = mlp()
opt = sgd(model)
model.requires_grad_(False)  # cause
for _ in range(4):
    opt.zero_grad(); model(x).sum().requires_grad_().backward(); opt.step()
=== a list of losses in the legacy constructor | graph-cut | parts | torch.stack
model = mlp()
opt = sgd(model)
for _ in range(4):
    parts = [F.mse_loss(model(row), target) for row, target in zip(x, y)]
    loss = torch.Tensor(parts).requires_grad_().mean()  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== torch.normal around a learned mean | graph-cut | encoder | .rsample()
encoder, decoder = mlp(4), mlp()
opt = sgd(encoder, decoder)
for _ in range(4):
    z = torch.normal(encoder(x), 1.0)  # cause
    opt.zero_grad(); decoder(z).sum().backward(); opt.step()
=== a backward that returns nothing | graph-cut | Rounding | return a gradient
class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.round()
    @staticmethod
    def backward(ctx, gradient):  # cause
        gradient.clamp(-1, 1)
encoder, decoder = mlp(4), mlp()
opt = sgd(encoder, decoder)
for _ in range(4):
    opt.zero_grad(); decoder(Rounding.apply(encoder(x))).sum().backward(); opt.step()
=== generated weights that are loaded | graph-cut | hyper | functional_call
hyper, target = nn.Linear(4, 4), nn.Linear(4, 1, bias=False)
opt = sgd(hyper)
for _ in range(4):
    target.load_state_dict({"weight": hyper(x[:1])})  # cause
    opt.zero_grad(); target(x).sum().backward(); opt.step()
=== generated weights in vector_to_parameters | graph-cut | hyper | functional_call
hyper, target = nn.Linear(4, 5), nn.Linear(4, 1)
opt = sgd(hyper)
for _ in range(4):
    nn.utils.vector_to_parameters(hyper(x[0]), target.parameters())  # cause
    opt.zero_grad(); target(x).sum().backward(); opt.step()
=== a fake batch that stays detached for the generator | graph-cut | generator
generator, critic = mlp(4), mlp()
opt_g, opt_c = sgd(generator), sgd(critic)
for _ in range(5):
    fake = generator(x).detach()  # cause
    opt_c.zero_grad(); (critic(fake).mean() - critic(x).mean()).backward(); opt_c.step()
    opt_g.zero_grad(); (-critic(fake).mean()).backward(); opt_g.step()
=== a zero_grad that misses a part | grad-lifecycle | head | opt.zero_grad
body, head = mlp(4), mlp()
opt = sgd(body, head)
for _ in range(4):
    body.zero_grad()  # cause
    F.mse_loss(head(body(x)), y).backward()
    opt.step()
=== backward without parentheses | grad-lifecycle | opt | loss.backward()
model = mlp()
opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); loss = model(x).sum()
    loss.backward  # cause
    opt.step()
=== a cut value takes the address of a result that has just died | graph-cut
model = mlp()
opt = sgd(model)
for _ in range(4):
    loss = model(x).sum()
    norm = model[0].weight.norm()
    vacated = set(map(id, [loss * 2 for _ in range(500)]))
    cut = [norm.detach() for _ in range(500)]  # cause
    penalty = next(one for one in cut if id(one) in vacated)
    opt.zero_grad(); (loss + penalty).backward(); opt.step()
=== no backward call | grad-lifecycle | model | backward
model = mlp()
opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); loss = model(x).sum()
    opt.step()  # cause
=== a later training is not blamed for an earlier one | not-optimized | model
def train():
    for _ in range(4):
        opt.zero_grad(); model(x).sum().backward(); opt.step()
model = mlp()
opt = torch.optim.SGD(model[0].parameters())  # cause
train()
earlier = model, opt
model = mlp()
opt = sgd(model)
train()
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_silent_fault(body, expected):
    assert_explained(run(body), *expected)


def test_a_part_that_was_named_before_its_model_does_not_widen_the_blame():
    result = run("""
        class Net(nn.Module):
            def __init__(self, backbone):
                super().__init__()
                self.backbone = backbone
                self.aux = nn.Linear(4, 1)  # cause
            def forward(self, t):
                return self.backbone(t)
        backbone = mlp()
        backbone(x)
        net = Net(backbone)
        opt = sgd(net)
        for _ in range(4):
            opt.zero_grad(); net(x).sum().backward(); opt.step()
    """)
    assert "`net.aux`" in assert_explained(result, "unused-parameter").title


def test_growth_tells_activations_from_spent_nodes():
    loop = """
        model, kept = mlp(), []
        opt = sgd(model)
        for _ in range(10):
            loss = model(x).sum()
            opt.zero_grad(); loss.backward(); opt.step()
            kept.append({})
    """
    assert "no saved tensors" in run(loop.format("loss")).alarms[0].notes[0]
    assert run(loop.format("loss")).alarms[0].iteration == 1
    assert "of saved tensors" in run(loop.format("model(x)")).alarms[0].notes[0]


@pytest.mark.parametrize(("flag", "severity"), [("normalise", "note"), ("False", "warning")])
def test_a_layer_that_an_option_switches_off_is_a_note(flag, severity):
    result = run(f"""
        class Block(nn.Module):
            def __init__(self, normalise):
                super().__init__()
                self.normalise = {flag}
                self.norm, self.body = nn.LayerNorm(4), mlp()
            def forward(self, values):
                if self.normalise:
                    values = self.norm(values)
                return self.body(values)
        block = Block(normalise=False)
        opt = sgd(block)
        for _ in range(4):
            opt.zero_grad(); block(x).sum().backward(); opt.step()
    """)
    assert [(finding.code, finding.severity) for finding in result.report.findings] == [("unused-parameter", severity)]
