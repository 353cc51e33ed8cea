"""Models in the wrong one of train mode and eval mode, and the correct programs that resemble them."""

import pytest
from programs import assert_explained, assert_quiet, programs, run

SETUP = """\
held, truth = torch.randn(6, 4), torch.randn(6, 1)
def net(*layers):
    return nn.Sequential(nn.Linear(4, 4, bias=False), *layers, nn.Tanh(), nn.Linear(4, 1))
def update(model, optimizer):
    optimizer.zero_grad(); F.mse_loss(model(x), y).backward(); optimizer.step()
class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, values):
        return self.function(self, values)
def fit(model):
    optimizer = sgd(model)
    for epoch in range(2):
        model.train()
        update(model, optimizer)
        model.eval()
        with torch.no_grad():
            F.mse_loss(model(held), truth)
model = net(nn.BatchNorm1d(4), nn.Dropout(0.2)); optimizer = sgd(model)
"""


def with_setup(table):
    return "".join(f"=== {part.replace(chr(10), chr(10) + SETUP, 1)}" for part in table.split("=== ")[1:])


FAULTS = with_setup("""
=== validation in the loop | module-mode | model | `model.train()`
for epoch in range(3):
    update(model, optimizer)
    model.eval()  # cause
    with torch.no_grad():
        model(held)
=== validation with gradients enabled | module-mode | model
for epoch in range(3):
    update(model, optimizer)
    model.train(False)  # cause
    model(held).sum().item()
=== validation before the first update | module-mode | network | `network.train()`
def validate(network):
    network.eval()  # cause
    with torch.no_grad():
        return network(held)
for epoch in range(3):
    validate(model)
    update(model, optimizer)
=== one loop for both phases | module-mode | model
for epoch in range(3):
    for training in (True, False):
        if not training:
            model.eval()  # cause
        with torch.set_grad_enabled(training):
            loss = F.mse_loss(model(x), y)
        if training:
            optimizer.zero_grad(); loss.backward(); optimizer.step()
=== validation between train() and the batches | module-mode | model
for epoch in range(2):
    model.train()
    model.eval()  # cause
    with torch.no_grad():
        model(held)
    for batch in range(2):
        update(model, optimizer)
=== model of plain matrix products | module-mode | model
class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 1))
    def forward(self, values):
        return F.dropout(values, 0.5, self.training) @ self.weight
model = Graph(); optimizer = sgd(model)
for epoch in range(3):
    update(model, optimizer)
    model.eval()  # cause
    model(held)
=== one of two models is switched back | module-mode | model
first = net(nn.Dropout(0.1)); optimizer = sgd(first, model)
for epoch in range(3):
    first.train()
    update(lambda values: first(values) + model(values), optimizer)
    first.eval()
    model.eval()  # cause
    with torch.no_grad():
        first(held) + model(held)
=== dropout between recurrent layers | module-mode | model
model = nn.LSTM(4, 1, 2, dropout=0.3); optimizer = sgd(model)
for epoch in range(3):
    update(lambda values: model(values)[0], optimizer)
    model.eval()  # cause
    with torch.no_grad():
        model(held)
=== noise of the script's own | module-mode | model
model = net(Layer(lambda self, values: values + torch.randn_like(values) if self.training else values))
optimizer = sgd(model)
for epoch in range(3):
    update(model, optimizer)
    model.eval()  # cause
    with torch.no_grad():
        model(held)
=== updates by hand | module-mode | model
for epoch in range(3):
    model.zero_grad(); model(x).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
        model.eval()  # cause
        model(held)
=== layers that were fixed before | module-mode | model.2 | .eval() again
model[1].eval()
for epoch in range(3):
    update(model, optimizer)
    model.eval()  # cause
    with torch.no_grad():
        model(held)
=== validation in train mode | module-mode | model.1 | `model.eval()`
for epoch in range(3):
    update(model, optimizer)
    with torch.no_grad():
        F.mse_loss(model(held), truth)  # cause
=== accuracy in train mode | module-mode | model.1
for epoch in range(3):
    model.train()
    update(model, optimizer)
with torch.inference_mode():
    guesses = model(held).argmax(1)  # cause
    print((guesses == torch.zeros(6)).sum())
=== validation in train mode with a graph | module-mode | model.1
for epoch in range(3):
    update(model, optimizer)
    (model(held) - truth).abs().mean().item()  # cause
=== one loop for both phases, in train mode | module-mode | model.1
for epoch in range(3):
    for training in (True, True, True, False):
        with torch.set_grad_enabled(training):
            loss = F.mse_loss(model(x), y)  # cause
        if training:
            optimizer.zero_grad(); loss.backward(); optimizer.step()
=== validation with dropout on | module-mode | model.1
model = net(nn.Dropout(0.5)); optimizer = sgd(model)
for epoch in range(3):
    update(model, optimizer)
    with torch.no_grad():
        F.mse_loss(model(held), truth)  # cause
=== functional dropout | module-mode | values | `training=self.training`
class Drop(nn.Module):
    def forward(self, values):
        return F.dropout(values, p=0.3)  # cause
fit(net(Drop()))
=== dropout made in forward | module-mode | values | __init__
fit(net(Layer(lambda self, values: nn.Dropout(0.3)(values))))  # cause
=== dropout in attention | module-mode | values | dropout_p
class Attend(nn.Module):
    def forward(self, values):
        return F.scaled_dot_product_attention(values, values, values, dropout_p=0.1)  # cause
fit(net(Attend()))
""")

CORRECT = with_setup("""
=== a loss for the log, on the batch that a function trains on
def penalty(network, batch):
    return network(batch).square().mean()
for step in range(3):
    logged = F.mse_loss(model(held.detach()), truth)
    optimizer.zero_grad(); penalty(model, held.data).backward(); optimizer.step()
=== a detached pass on a batch that a second update trains on
for step in range(3):
    reference = model(held).detach()
    gap = F.mse_loss(reference, truth)
    optimizer.zero_grad(); F.mse_loss(model(x), y).backward(); optimizer.step()
    optimizer.zero_grad(); F.mse_loss(model(held), truth).backward(); optimizer.step()
=== both switches
fit(model)
=== functional dropout with its flag
fit(net(Layer(lambda self, values: F.dropout(values, 0.3, self.training))))
=== functional dropout under a test of the mode
fit(net(Layer(lambda self, values: F.dropout(values, 0.3) if self.training else values)))
=== nothing depends on the mode
model = net(nn.LayerNorm(4), nn.Dropout(0.0)); optimizer = sgd(model)
for epoch in range(3):
    update(model, optimizer)
    model.eval()
    with torch.no_grad():
        F.mse_loss(model(held), truth)
=== eval mode throughout
model.eval()
for epoch in range(3):
    with torch.no_grad():
        F.mse_loss(model(held), truth)
    update(model, optimizer)
=== statistics are frozen for the last epochs
for epoch in range(4):
    model.train(epoch < 2)
    update(model, optimizer)
    model.eval()
    with torch.no_grad():
        F.mse_loss(model(held), truth)
=== one layer is frozen for the last epochs
for epoch in range(4):
    model.train()
    if epoch > 1:
        model[1].eval()
    with torch.no_grad():
        model(held)
    update(model, optimizer)
=== adversarial examples in eval mode
for epoch in range(3):
    model.eval()
    with torch.no_grad():
        model(held)
    probe = x.clone().requires_grad_()
    model(probe).sum().backward()
    x = x + 0.01 * probe.grad.sign()
    model.train()
    update(model, optimizer)
=== critic in eval mode for the other model's step
maker = nn.Linear(4, 4); maker_optimizer = sgd(maker)
for epoch in range(3):
    model.train()
    update(model, optimizer)
    model.eval()
    with torch.no_grad():
        model(held)
    update(lambda values: model(maker(values)), maker_optimizer)
=== monte carlo dropout with layers
fit(model)
model[2].train()
with torch.no_grad():
    F.mse_loss(torch.stack([model(held) for _ in range(4)]).mean(0), truth)
=== monte carlo dropout in train mode
model = net(nn.Dropout(0.5)); optimizer = sgd(model)
update(model, optimizer)
with torch.no_grad():
    F.mse_loss(torch.stack([model(held) for _ in range(4)]).mean(0), truth)
=== monte carlo dropout with the function
model = net(Layer(lambda self, values: F.dropout(values, 0.3)))
update(model, sgd(model))
model.eval()
draws = []
for _ in range(4):
    draws.append(model(held).detach())
=== dropout that is always on
fit(net(Layer(lambda self, values: F.dropout(values, 0.3, training=True))))
=== target from the same model in train mode
for epoch in range(3):
    with torch.no_grad():
        target = model(held) - truth
    optimizer.zero_grad(); F.mse_loss(model(x), target).backward(); optimizer.step()
=== teacher in train mode
teacher = copy.deepcopy(model)
for epoch in range(3):
    update(model, optimizer)
    with torch.no_grad():
        F.mse_loss(teacher(held), truth)
=== statistics are recalibrated
update(model, optimizer)
torch.optim.swa_utils.update_bn([held, x], model)
=== loss on the training batch after the step
for epoch in range(3):
    optimizer.zero_grad(); F.mse_loss(model(x), y).backward(); optimizer.step()
    with torch.no_grad():
        F.mse_loss(model(x), y)
=== samples are picked by their loss after a warm-up
for epoch in range(8):
    rows = torch.arange(6)
    if epoch > 4:
        with torch.no_grad():
            rows = F.mse_loss(model(held), truth, reduction="none")[:, 0].argsort()[:4]
    optimizer.zero_grad(); F.mse_loss(model(held[rows]), truth[rows]).backward(); optimizer.step()
=== batch statistics in every mode, as in meta-learning
means, variances = torch.zeros(4), torch.ones(4)
def normalise(self, values):
    return F.batch_norm(values, means, variances, training=True)
model = net(Layer(normalise))
update(model, sgd(model))
with torch.no_grad():
    F.mse_loss(model(held), truth)
=== a term in each mode
for epoch in range(3):
    model.train()
    loss = F.mse_loss(model(x), y)
    model.eval()
    with torch.no_grad():
        target = model(held)
    loss = loss + F.mse_loss(model(held + 0.1), target)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
=== samples for a picture
for epoch in range(3):
    update(model, optimizer)
    with torch.no_grad():
        (model(held) - torch.ones(1)).numpy()
=== reentrant checkpoint
for epoch in range(3):
    update(lambda values: checkpoint(model, values.clone().requires_grad_(), use_reentrant=True), optimizer)
""")


@pytest.mark.parametrize(("body", "expected"), programs(FAULTS))
def test_fault(body, expected):
    assert_explained(run(body), *expected)


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_correct_program(body, expected):
    assert_quiet(run(body))
