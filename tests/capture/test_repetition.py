"""What is skipped while a loop repeats itself must not show in the record, whatever the loop does later."""

import json
import re

import pytest
from programs import assert_explained, programs, run

from gradscope.capture.collectors import growth, train_mode
from gradscope.capture.collectors.protocol import Collectors
from gradscope.capture.core.clock import Clock
from gradscope.capture.stacks.admissions import Admissions
from gradscope.record.store import encode

LOOP = """
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
spare, kept, extra = nn.Linear(1, 1), [], torch.zeros(6, 1)
optimizer = sgd(model, spare)
def predict(head):
    return torch.cat([head(model(x) + extra)]).tanh()
head = nn.Identity()
for step in range(24):
    optimizer.zero_grad()
    output = predict(head)
    loss = F.mse_loss(output, y)
    loss.backward(retain_graph=True)
    optimizer.step()
    if step in (10, 12, 17, 20):
        {change}
"""

CHANGES = programs("""
    === nothing
    pass
    === a layer is frozen or unfrozen
    model[0].requires_grad_(step in (12, 20))
    === a layer joins the graph
    head = spare
    === a weight is replaced in the model only
    model[2].weight = nn.Parameter(torch.ones(1, 8))
    === a weight is replaced in the optimizer too
    model[0].weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(8, 4))
    === a group is added
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    === the rate falls
    optimizer.param_groups[0]["lr"] /= 100
    === weights are written to after the step
    model[0].weight.data.mul_(0.5)
    === a detached output comes back
    extra = output.detach()
    === an output comes back with its graph
    extra = output
    === graphs are kept
    kept.append(loss)
    === the mode is left at eval
    model.eval(); torch.no_grad()(predict)(head)
    === the same lines run without gradients
    torch.no_grad()(predict)(head)
    === the inputs turn NaN
    x[0, 0] = float("nan")
""")


def recorded(change, monkeypatch):
    monkeypatch.setattr(Clock, "_resume_at", 0)
    record = run(LOOP.format(change=change.strip())).record
    return json.loads(re.sub(r"program_\d+", "program", encode(record).decode()))


@pytest.mark.parametrize(("change", "_"), CHANGES)
def test_the_record_is_the_same_when_nothing_is_skipped(monkeypatch, change, _):
    with_shortcuts = recorded(change, monkeypatch)
    make_teller = Collectors._routine_teller

    def teller_of_everything(collectors, event):
        tell = make_teller(collectors, event)
        return lambda subject, _is_routine: tell(subject, False)

    monkeypatch.setattr(Collectors, "_routine_teller", teller_of_everything)
    monkeypatch.setattr(Admissions, "admit", lambda *_: None)
    monkeypatch.setattr(growth, "count_tokens", lambda _: [object()])
    assert recorded(change, monkeypatch) == with_shortcuts


def test_training_does_not_use_up_the_watch_for_an_evaluation(monkeypatch):
    monkeypatch.setattr(train_mode, "SENTINEL_CALLS", 4)
    result = run("""
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)); optimizer = sgd(model)
        for training in [True] * 12 + [False]:
            with torch.set_grad_enabled(training):
                loss = F.mse_loss(model(x), y)  # cause
            if training:
                optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    assert_explained(result, "module-mode", "model.1")


def test_a_subclass_that_reaches_a_known_line_sees_only_the_script():
    program = """
        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                print(function.__name__)
                return super().__torch_function__(function, types, args, kwargs)
        weight = nn.Parameter(torch.ones(4))
        for values in [x] * 4 + [x.as_subclass(Loud)]:
            (values * weight).tanh().exp()
    """
    assert run(program).output == run(program, traced=False).output == "mul\ntanh\nexp\n"


def test_a_weight_that_is_unfrozen_late_is_seen_to_move_without_gradients():
    result = run("""
        encoder, head = mlp(4).requires_grad_(False), mlp(); optimizer = sgd(encoder, head)
        for step in range(14):
            encoder.requires_grad_(step >= 9)
            with torch.no_grad():
                features = encoder(x)
            optimizer.zero_grad(); F.mse_loss(head(features), y).backward(); optimizer.step()
            for weight in encoder.parameters():
                weight.data.add_(0.01 * (step >= 9))
    """)
    assert all(parameter.moved for parameter in result.record.parameters)


def test_a_line_that_stops_naming_its_inputs_fills_all_gradients():
    record = run("""
        model = mlp()
        for step in range(12):
            model.zero_grad(); F.mse_loss(model(x), y).backward(inputs=[model[0].bias] if step < 10 else None)
    """).record
    assert len(record.calls[0].parameters) == 4


def test_a_line_that_woke_the_collectors_is_heard_when_they_wake_again():
    result = run("""
        model, head, dropout = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5)), nn.Linear(4, 3), nn.Dropout(0.1)
        optimizer, labels = sgd(model, head), torch.randint(3, (6,))
        for step in range(16):
            with torch.set_grad_enabled(step != 5):
                scores = head(x)
                if step >= 10:
                    scores = scores.softmax(-1)
                loss = F.cross_entropy(dropout(scores), labels) + model(x).mean()
            if step != 5:
                optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    assert "double-activation" in [finding.code for finding in result.alarms]


def test_a_step_under_autocast_to_the_other_half_type_is_measured():
    record = run("""
        model = mlp().bfloat16(); optimizer = sgd(model)
        with torch.autocast("cpu", dtype=torch.float16):
            model(x).float().mean().backward(); optimizer.step()
    """).record
    assert len(record.step_effects[0].changes) == 4
