"""The numbers that `gradscope why` gives, against values that the programs compute or fix themselves."""

import io
import json
import math
import re
from pathlib import Path

import pytest
from programs import run
from typer.testing import CliRunner

from gradscope.cli import app
from gradscope.diagnose.why import explain_parameter, explain_spikes
from gradscope.record import store
from gradscope.render.module_table import module_rows
from gradscope.render.why import print_modules

TRAIN = """
for step in range({steps}):
    opt.zero_grad(); (model(x) - y).square().mean().backward(); opt.step()
"""


def answer_for(report, name):
    (answer,) = explain_parameter(report, name)
    return answer


def texts(answer, wanted):
    return [text for topic, text in answer.lines if topic == wanted]


@pytest.fixture(scope="module")
def deep():
    layers = "[layer for _ in range(14) for layer in (nn.Linear(4, 4), nn.Sigmoid())]"
    return run(f"model = nn.Sequential(*{layers}, nn.Linear(4, 1)); opt = sgd(model)" + TRAIN.format(steps=4)).report


@pytest.fixture(scope="module")
def spiky():
    return run("""
        model = mlp(); opt = sgd(model)
        for step in range(1, 31):
            loss = (model(x) - y * (50 if step == 13 else 1)).square().mean()
            opt.zero_grad(); loss.backward()
            if step != 13: opt.step()
    """).report


def test_the_operations_that_lose_the_gradient_are_named(deep):
    answer = answer_for(deep, "model.0")
    assert re.match(r"14 `sigmoid` operations multiply it by 1e-9 \(<program_\d+>:\d+;", texts(answer, "lost")[0])
    path = answer.measurements["gradient_path"]
    whole = math.log10(path["steps"][-1]["passed"] / path["steps"][0]["received"])
    assert sum(factor["log10"] for factor in path["factors"]) == pytest.approx(whole, abs=0.05)


def test_the_line_that_amplifies_it_is_named():
    result = run("""
        model = mlp()
        hidden = model(x) * 1000  # cause
        hidden.sum().backward()
    """)
    answer = answer_for(result.report, "model.2")
    assert texts(answer, "gained")[0].startswith("`mul` multiplies it by 1e3")
    assert result.source.splitlines()[answer.measurements["gradient_path"]["factors"][0]["line"] - 1].endswith("cause")


def test_the_path_takes_the_strongest_branch():
    report = run("""
        model = mlp(); hidden = model(x)
        (hidden * 1e-6 + hidden.tanh()).sum().backward()
    """).report
    assert not texts(answer_for(report, "model.2"), "lost")


def test_a_dead_relu_is_named_with_its_share():
    report = run(
        "model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)); opt = sgd(model)\n"
        "model[0].bias.data[:6], model[0].bias.data[6:] = -100, 3" + TRAIN.format(steps=1)
    ).report
    (text,) = texts(answer_for(report, "model.0"), "dead units")
    assert text.startswith("`relu` in `model.1`")
    assert "6 of 8 units (75%)" in text
    assert {row.name: row.blocked_share for row in module_rows(report)} == {"model.0": 0.75, "model.2": 0}


@pytest.mark.parametrize(
    ("width", "update"),
    [(4, "opt.step()"), (3000, "opt.step()"), (4, "model.weight.data -= 0.05 * model.weight.grad")],
)
def test_the_update_size_is_that_of_the_whole_tensor(width, update):
    result = run(f"""
        model = nn.Linear(4, {width}, bias=False); opt = sgd(model)
        before = model.weight.detach().clone()
        for _ in range(3):
            model(x).square().sum().backward()
        {update}
        print(((model.weight - before).norm() / before.norm()).item())
    """)
    (measured,) = answer_for(result.report, "model").measurements["relative_updates"]
    assert measured["size"] == pytest.approx(float(result.output), rel=0.05)


def test_the_rate_is_the_one_that_each_group_was_stepped_with():
    report = run("""
        model = mlp()
        opt = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}], 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, [lambda step: 0.5**step, lambda step: 1])
        for _ in range(3):
            opt.zero_grad(); model(x).square().mean().backward(); opt.step(); schedule.step()
    """).report
    assert texts(answer_for(report, "model"), "learning rate") == [
        "0.1 at first, 0.025 at the last step (group 0 of `opt`)",
        "0.02 throughout (group 1 of `opt`)",
    ]


def test_a_spike_has_its_iteration_and_its_graph(spiky):
    (text,) = texts(answer_for(spiky, "model"), "spike")
    assert text.startswith("in iteration 13 the loss rose")
    assert 13 in {call.iteration for call in spiky.records[0].backwards if call.graph is not None}
    assert not spiky.findings


def test_steady_training_has_no_spike():
    assert not run("model = mlp(); opt = sgd(model)" + TRAIN.format(steps=30)).record.jumps


def test_terms_whose_gradient_is_dropped_do_not_train():
    report = run("""
        maker, critic = nn.Linear(4, 4), mlp(); first, second = sgd(maker), sgd(critic)
        for _ in range(3):
            judged = critic(maker(x).detach()).mean()
            second.zero_grad(); judged.backward(); second.step()
            fooled = -critic(maker(x)).mean()
            first.zero_grad(); fooled.backward(); first.step()
    """).report
    answer = answer_for(report, "critic.0")
    assert texts(answer, "trained by") == ["`judged`"]
    assert texts(answer, "reached by")[0].startswith("`fooled`")


def test_the_table_has_every_module_worst_first(deep):
    rows = module_rows(deep)
    assert len(rows) == 15
    assert (rows[0].name, rows[0].state, rows[-1].state) == ("model.0", "not moved", "moved")
    output = io.StringIO()
    print_modules(deep, explain_spikes(deep), output)
    assert output.getvalue().splitlines()[1].startswith("model.0 ")


def test_a_redundant_bias_and_a_model_kept_for_evaluation_do_not_lead_the_table():
    report = run("""
        model, best = mlp(), nn.Linear(4, 1); opt = sgd(model)
        for _ in range(3):
            opt.zero_grad(); (model(x).mean() - model(2 * x).mean()).backward(); opt.step()
        best(x)
    """).report
    assert [(row.state, row.moved) for row in module_rows(report) if row.name == "model.2"] == [("moved", 1)]
    assert [(row.name, row.state) for row in module_rows(report)][-1] == ("best", "not trained")


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *keys_in(list(value.values()))}
    return {key for item in value for key in keys_in(item)} if isinstance(value, list) else set()


@pytest.mark.parametrize(("names", "key"), [([], "modules"), (["model.0"], "answers")])
def test_every_key_of_the_json_is_documented(spiky, tmp_path, names, key):
    (tmp_path / "record-0123456789ab-1.json").write_bytes(store.encode(spiky.records[0]))
    result = CliRunner().invoke(app, ["why", *names, str(tmp_path), "--format", "json"])
    data = json.loads(result.stdout, parse_constant=pytest.fail)
    assert data[key]
    manual = (Path(__file__).parents[2] / "docs" / "why.md").read_text()
    assert {key for key in keys_in(data) if not re.search(f'[`"]{key}[`"]', manual)} == set()
