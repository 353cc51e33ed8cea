"""NaN that first appears when the loop is steady, and only some nodes are watched."""

import pytest
from programs import assert_explained, programs, run

LATE = """
=== the logarithm of a negative number, masked | nonfinite
model = mlp()
opt = sgd(model)
for step in range(8):
    h = model(x).square() + (-9 if step == 5 else 1)
    logs = h.log()  # cause
    loss = torch.where(h > 0, logs * h, 0).sum()
    opt.zero_grad(); loss.backward(); opt.step()
=== a half-precision gradient whose sum overflows, and then a root of zero | nonfinite
w = nn.Parameter(torch.ones(64))
opt = torch.optim.SGD([w], lr=1e-9)
for step in range(8):
    root = (w * (step != 5)).sqrt()  # cause
    loss = (root.half() - 1).exp().float().sum() * 2000
    opt.zero_grad(); loss.backward(); opt.step()
=== missing targets that are masked too late | nonfinite
model = mlp()
opt = sgd(model)
for step in range(8):
    target = y.clone()
    target[0] = float("nan") if step == 5 else 0
    error = model(x) - target  # cause
    loss = torch.where(target.isnan(), 0, error**2).sum()
    opt.zero_grad(); loss.backward(); opt.step()
=== a constant batch that is standardised | nonfinite
model = mlp()
opt = sgd(model)
for step in range(8):
    batch = x * (step != 5)
    scaled = batch / batch.std()  # cause
    opt.zero_grad(); model(scaled).sum().backward(); opt.step()
=== a root of zero | nonfinite
model = mlp()
opt = sgd(model)
for step in range(8):
    root = (model(x).square() * (step != 5)).sqrt()  # cause
    opt.zero_grad(); root.sum().backward(); opt.step()
=== a loss of a Tensor subclass | nonfinite
class Tagged(torch.Tensor):
    pass
model = mlp()
opt = sgd(model)
for step in range(8):
    h = model(x.as_subclass(Tagged)).square() + (-9 if step == 5 else 1)
    loss = h.log().sum()  # cause
    opt.zero_grad(); loss.backward(); opt.step()
"""


@pytest.mark.parametrize(("body", "expected"), programs(LATE))
def test_late_nan(body, expected):
    finding = assert_explained(run(body), *expected)
    assert "iteration 6" in finding.title
    assert "reaches" not in finding.title
