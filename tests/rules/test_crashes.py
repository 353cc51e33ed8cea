"""Programs that torch ends with an error."""

import pytest
from programs import assert_explained, programs, run

CRASHES = """
=== a tuple of states | stale-graph | state | tuple(part.detach()
lstm, state = nn.LSTM(4, 3), None
opt = sgd(lstm)
for _ in range(3):
    out, state = lstm(x, state)  # cause
    opt.zero_grad(); out.sum().backward(); opt.step()
=== two states | stale-graph | c | c = c.detach()
cell, h, c = nn.LSTMCell(4, 3), torch.zeros(6, 3), torch.zeros(6, 3)
for _ in range(3):
    h, c = cell(x, (h, c))  # cause
    h.sum().backward()
=== a running sum of losses | stale-graph | total | from zero
model, total = mlp(), 0
opt = sgd(model)
for _ in range(3):
    total = total + model(x).sum()  # cause
    opt.zero_grad(); total.backward(); opt.step()
=== a loss made before the loop | stale-graph | loss | inside the loop
model = mlp()
opt = sgd(model)
loss = F.mse_loss(model(x), y)  # cause
for _ in range(3):
    opt.zero_grad(); loss.backward(); opt.step()
=== features of an encoder that is not trained | stale-graph | features | detach
encoder, head = mlp(4), mlp()
opt = sgd(head)
features = encoder(x)  # cause
for _ in range(3):
    opt.zero_grad(); head(features).sum().backward(); opt.step()
=== log-probabilities that are never emptied | stale-graph | saved | empty
model, saved = mlp(), []
opt = sgd(model)
for _ in range(3):
    saved.append(model(x).mean())  # cause
    opt.zero_grad(); torch.stack(saved).sum().backward(); opt.step()
=== a memoised function | stale-graph | | instead of caching
import functools
w = torch.randn(4, requires_grad=True)
opt = torch.optim.SGD([w], 0.1)
@functools.cache
def table():
    return w.exp()  # cause
for _ in range(3):
    opt.zero_grad(); (x * table()).sum().backward(); opt.step()
=== a replay buffer with graphs | stale-graph | buffer
model, buffer = mlp(), []
opt = sgd(model)
for step in range(4):
    buffer.append(model(x))  # cause
    loss = model(x).sum() + (buffer[step - 1].sum() if step else 0)
    opt.zero_grad(); loss.backward(); opt.step()
=== a fault in iteration 250 | stale-graph | h
cell, h = nn.RNNCell(4, 3), torch.zeros(6, 3)
for step in range(1, 300):
    h = cell(x, h)  # cause
    h.sum().backward()
    if step != 249:
        h = h.detach()
=== activations that a hook collects | stale-graph | seen | empty
model, seen = mlp(), []
model[1].register_forward_hook(lambda module, inputs, out: seen.append(out))  # cause
for _ in range(3):
    loss = model(x).sum()
    (loss + sum(one.mean() for one in seen)).backward()
=== a value from outside a closure | stale-graph | points
model, t = mlp(), x.requires_grad_()
opt = torch.optim.LBFGS(model.parameters())
points = t.sin()  # cause
def closure():
    opt.zero_grad()
    loss = model(points).square().sum()
    loss.backward()
    return loss
opt.step(closure)
=== Hessian-vector products | double-backward | | retain_graph
w = torch.randn(4, requires_grad=True)
(slope,), v = torch.autograd.grad((x @ w).sin().sum(), w, create_graph=True), torch.ones(4)
for _ in range(3):
    (v,) = torch.autograd.grad(slope @ v, w)  # cause
=== a generator that yields under no_grad | graph-cut
def batches():
    with torch.no_grad():  # cause
        yield x
for batch in batches():
    mlp()(batch).sum().backward()
=== a loop over heads | double-backward | shared | add the losses
trunk, heads = mlp(4), [mlp(), mlp()]
opt = sgd(trunk, *heads)
for _ in range(3):
    opt.zero_grad()
    shared = trunk(x)
    for head in heads:
        head(shared).sum().backward()  # cause
    opt.step()
=== the same loss twice | double-backward | loss | retain_graph
loss = mlp()(x).sum()
loss.backward()  # cause
loss.backward()
=== the generator steps first | double-backward | fake | fake.detach()
g, d = mlp(4), mlp()
opt_g, opt_d = sgd(g), sgd(d)
for _ in range(2):
    fake = g(x)
    opt_g.zero_grad(); d(fake).mean().backward(); opt_g.step()
    opt_d.zero_grad()
    loss = d(fake).mean() - d(x).mean()  # cause
    loss.backward(); opt_d.step()
=== a second derivative after the graph is freed | double-backward | | retain_graph
t = torch.randn(3, requires_grad=True)
u = (t * t).sum()
torch.autograd.grad(u, t)  # cause
torch.autograd.grad(u, t, create_graph=True)
=== a lookup with max_norm | modified-inplace | table.weight | max_norm
table = nn.Embedding(5, 4, max_norm=1.0)
first = table.weight @ x.t().requires_grad_()
second = table(torch.tensor([1, 2]))  # cause
(first.sum() + second.sum()).backward()
=== out= on a saved input | modified-inplace | x
loss = mlp()(x).sum()
torch.add(x, 1, out=x)  # cause
loss.backward()
=== a write through a view of a view | modified-inplace | h
h = mlp(4)(x).sigmoid()
h.view(-1)[:3].mul_(2)  # cause
h.sum().backward()
=== an in-place operation on a slice saves it | modified-inplace | h
h = mlp(4)(x)
h[:, :2].sigmoid_()
h[:, 2:] += 1  # cause
h.sum().backward()
=== in-place dropout after relu | modified-inplace | | inplace=True
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(inplace=True))
loss = model(x).sum()  # cause
loss.backward()
=== a tensor that a custom Function saved | modified-inplace | h
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t * t
    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]
h = mlp()(x)
out = Square.apply(h)
h += 1  # cause
out.sum().backward()
=== a write before a backward with create_graph | modified-inplace | h
t = torch.randn(3, requires_grad=True)
h = t.exp()
h += 1  # cause
torch.autograd.grad(h.sum(), t, create_graph=True)
=== an update without no_grad | illegal-inplace | w | no_grad
w = torch.randn(4, requires_grad=True)
(x @ w).sum().backward()
w -= 0.1 * w.grad  # cause
=== a write to one of unbind's views | illegal-inplace | a | a = a * 2
a, b = mlp(2)(x).unbind(1)
a *= 2  # cause
(a * b).sum().backward()
=== out= with a tensor that requires grad | illegal-inplace | | out=
torch.mul(mlp()(x), 2, out=torch.empty(6, 1))  # cause
=== a comparison | graph-cut | scores | no derivative
scores = mlp()(x)
guess = (scores > 0).float()  # cause
print(scores.mean().item())
F.mse_loss(guess, y).backward()
=== a cast to integers | graph-cut | | floating point
rounded = mlp()(x).long()  # cause
(rounded.float() - y).sum().backward()
=== tolist | graph-cut | values
values = mlp()(x).flatten().tolist()  # cause
loss = torch.tensor(values).sum()
loss.backward()
=== the legacy constructor | graph-cut
terms = [mlp()(x).sum(), mlp()(x).sum()]
loss = torch.Tensor(terms).sum()  # cause
loss.backward()
=== a decorator | graph-cut | | grad mode on
model = mlp()
@torch.no_grad()  # cause
def predict(t):
    return model(t)
F.mse_loss(predict(x), y).backward()
=== a frozen model | graph-cut | model | unfreeze
model = mlp()
for p in model.parameters():
    p.requires_grad = False  # cause
model(x).sum().backward()
=== a detached prediction beside a target network | graph-cut | online
online, target = mlp(), mlp()
opt = sgd(online)
guess = online(x).detach()  # cause
with torch.no_grad():
    goal = target(x)
F.mse_loss(guess, goal).backward()
=== a second derivative without create_graph | graph-cut | | create_graph
t = torch.randn(3, requires_grad=True)
(slope,) = torch.autograd.grad(t.sin().sum(), t)  # cause
torch.autograd.grad(slope.sum(), t)
=== an input that does not require grad | graph-cut | points | requires_grad_
points = torch.rand(6, 4)  # cause
torch.autograd.grad(mlp()(points).sum(), points)
=== a weight that was rebound | graph-cut | w | in place
w = torch.randn(4, requires_grad=True)
for _ in range(2):
    (x @ w).sum().backward()
    step = 0.1 * w.grad
    w = w - step  # cause
=== an update that rebinds under no_grad | graph-cut | w | in place
w = torch.randn(4, 1, requires_grad=True)
for _ in range(3):
    F.mse_loss(x @ w, y).backward()
    with torch.no_grad():
        w = w - 0.1 * w.grad  # cause
=== an update that rebinds to a detached tensor | graph-cut | w | requires_grad_()
w = torch.randn(4, 1, requires_grad=True)
for _ in range(3):
    (slope,) = torch.autograd.grad(F.mse_loss(x @ w, y), w)
    w = (w - 0.1 * slope).detach()  # cause
=== an optimised image that is rebound | stale-graph | image | in place
model, image = mlp().requires_grad_(False), x.clone().requires_grad_()
opt = torch.optim.Adam([image])
for _ in range(4):
    opt.zero_grad(); model(image).square().mean().backward(); opt.step()
    image = image.clamp(-1, 1)  # cause
=== the second derivative of a line | graph-cut | slope | nonlinear
(slope,) = torch.autograd.grad((3 * x.requires_grad_()).sum(), x, create_graph=True)  # cause
torch.autograd.grad(slope.sum(), x)
=== backward on a number | graph-cut | loss | logging
loss = mlp()(x).sum()
loss = loss.item()  # cause
loss.backward()
=== no second derivative of fused attention | autograd-error | out | sdpa_kernel
q = torch.randn(1, 2, 5, 8, requires_grad=True)
out = F.scaled_dot_product_attention(q, q, q)  # cause
(slope,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
slope.square().sum().backward()
=== a slice made after the forward pass | unused-input | column | slice
x.requires_grad_()
out = mlp()(x).sum()
column = x[:, 0]  # cause
torch.autograd.grad(out, column)
=== an input behind a detach | unused-input | x | detach
x.requires_grad_()
out = mlp()(x.detach()).sum()  # cause
torch.autograd.grad(out, x)
=== a loss with no reduction | backward-seed | loss | .mean()
each = F.mse_loss(mlp()(x), y, reduction="none")  # cause
loss = each * 2
loss.backward()
=== a scalar loss times a vector | backward-seed | | single number
loss = mlp()(x).mean()
loss = loss * torch.ones(6)  # cause
loss.backward()
=== a module for a tensor | backward-seed | model | model(inputs).backward
model = mlp()
torch.autograd.backward(model, y)  # cause
=== a Function with no backward | custom-function | Half | backward
class Half(torch.autograd.Function):  # cause
    @staticmethod
    def forward(ctx, t):
        return t / 2
Half.apply(mlp()(x)).sum().backward()
=== saved_tensors used as a tensor | custom-function | Clip | tuple
class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.clamp(min=0)
    @staticmethod
    def backward(ctx, g):
        t = ctx.saved_tensors
        return g * (t > 0)  # cause
Clip.apply(mlp()(x)).sum().backward()
=== numpy on a prediction | needs-detach | out | detach()
out = mlp()(x)
out.numpy()  # cause
=== a value that another object's method stores | needs-detach | rows | detach
class Log:
    def __init__(self):
        self.rows = []
    def keep(self, value):
        self.rows.append(value)  # cause
def train(log):
    log.keep(mlp()(x))
log = Log()
train(log)
copy.deepcopy(log)
=== a tensor sent to another process | needs-detach | out
from multiprocessing.reduction import ForkingPickler
import torch.multiprocessing
out = mlp()(x)
ForkingPickler.dumps(out)  # cause
=== a size that changes before the recomputation | checkpoint | | pure function
model, sizes = mlp(), [6, 3]
def part(t):
    return model(t[: sizes[0]])  # cause
out = checkpoint(part, x, use_reentrant=False)
sizes.pop(0)
out.sum().backward()
=== autograd.grad through a reentrant checkpoint | checkpoint | | use_reentrant=False
x.requires_grad_()
out = checkpoint(mlp(), x, use_reentrant=True)  # cause
torch.autograd.grad(out.sum(), x)
=== a computed tensor in an optimizer | not-optimized | w
w = torch.randn(3, requires_grad=True) * 0.1  # cause
torch.optim.SGD([w], 0.1)
=== the script's own anomaly mode | nonfinite | zero | above zero
zero = torch.zeros(3, requires_grad=True)
with torch.autograd.set_detect_anomaly(True):
    root = zero.sqrt()  # cause
    (root * 0).sum().backward()
=== an operation with no derivative | autograd-error | | no derivative
out = torch.special.zeta(mlp()(x).abs() + 2, 2.0)  # cause
out.sum().backward()
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "expected"), programs(CRASHES))
def test_crash(body, expected):
    result = run(body)
    assert result.error is not None
    assert assert_explained(result, *expected).fatal


@pytest.mark.parametrize("body", ["mlp()(x) @ x", "mlp()(x).sum().backward(); {}[1]", "mlp(4)(x).view(5)", "mlp()(y)"])
def test_other_errors_get_no_diagnosis(body):
    result = run(body)
    assert result.error is not None
    assert result.report.findings == ()


def test_a_caught_error_is_a_note():
    result = run("""
        loss = mlp()(x).sum()
        loss.backward()
        try:
            loss.backward()
        except RuntimeError:
            pass
    """)
    assert [(finding.code, finding.severity) for finding in result.report.findings] == [("double-backward", "note")]


def test_an_error_that_the_script_wraps_is_still_explained():
    result = run("""
        out = mlp()(x)
        try:
            out.numpy()  # cause
        except RuntimeError as error:
            raise ValueError("no plot") from error
    """)
    assert assert_explained(result, "needs-detach").fatal
