"""How a loss is split into named terms, and what each term trains."""

import textwrap

import pytest
from programs import run

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.reach import loss_terms
from gradscope.render.folder import render_files

SETUP = """\
a, b = mlp(), mlp()
optimizer = sgd(a, b)
def two():
    first = a(x).square().mean()
    second = b(x).abs().mean()
    return first, second
def table():
    return {"fit": a(x).square().mean(), "size": b(x).abs().mean()}
for step in range(2):
    optimizer.zero_grad()
"""


def terms_of(body):
    result = run(SETUP + textwrap.indent(body + "\nloss.backward()\noptimizer.step()\n", "    "))
    assert result.error is None
    evidence = Evidence(result.record)
    return {reach.name: evidence.owners(reach.trains) for reach in loss_terms(evidence)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("loss = F.mse_loss(a(x), y)", {"loss": ["a"]}),
        ("recon, kl = two()\nloss = (recon + 0.1 * kl) / 4", {"recon": ["a"], "kl": ["b"]}),
        ("loss = sum(table().values())", {"fit": ["a"], "size": ["b"]}),
        ("loss = torch.stack(two()).sum()", {"first": ["a"], "second": ["b"]}),
        ("loss = 0\nfor value in table().values():\n    loss += value", {"fit": ["a"], "size": ["b"]}),
        (
            "loss = F.mse_loss(a(x), y)\nloss = loss + b(x).norm()",
            {"F.mse_loss(a(x), y)": ["a"], "b(x).norm()": ["b"]},
        ),
        (
            "fit = a(x).norm()\ndecay = sum(p.norm() for p in b.parameters())\nloss = fit + decay",
            {"fit": ["a"], "decay": ["b"]},
        ),
        (
            "fit = a(x).norm()\nmu = b(x)\nkl = -0.5 * (1 + mu - mu.exp()).sum()\nloss = fit + kl",
            {"fit": ["a"], "kl": ["b"]},
        ),
        ("fit = a(x).square()\nsize = b(x).abs()\nloss = (fit + size).mean()", {"fit": ["a"], "size": ["b"]}),
        ("loss = 0\nfor row in range(3):\n    miss = a(x[row]).norm()\n    loss = loss + miss", {"miss": ["a"]}),
        ("fit, size = two()\nloss = fit + size.detach()", {"fit": ["a"], "size.detach()": []}),
    ],
)
def test_a_loss_is_split_under_the_users_names(body, expected):
    assert terms_of(body) == expected


def test_a_gradient_that_is_cleared_before_any_step_trains_nothing():
    result = run("""
        maker, critic = mlp(4), mlp()
        maker_optimizer, critic_optimizer = sgd(maker), sgd(critic)
        for step in range(3):
            critic_optimizer.zero_grad()
            judged = critic(maker(x).detach()).mean()
            judged.backward()
            critic_optimizer.step()
            maker_optimizer.zero_grad()
            fooled = -critic(maker(x)).mean()
            fooled.backward()
            maker_optimizer.step()
    """)
    evidence = Evidence(result.record)
    terms = {reach.name: reach for reach in loss_terms(evidence)}
    assert evidence.owners(terms["judged"].trains) == ["critic"]
    assert [result.record.cuts[cut].kind for cut in terms["judged"].cuts] == ["detach"]
    assert evidence.owners(terms["fooled"].trains) == ["maker"]
    assert evidence.owners(terms["fooled"].fates) == ["maker", "critic"]


def test_the_page_shows_terms_by_modules():
    result = run("""
        body, head, probe = mlp(4), mlp(), mlp()
        optimizer = sgd(body, head, probe)
        for step in range(2):
            features = body(x)
            terms = {"<fit>": F.mse_loss(head(features), y), "probed": F.mse_loss(probe(features.detach()), y)}
            optimizer.zero_grad()
            sum(terms.values()).backward()
            optimizer.step()
    """)
    table = result.report.terms
    assert {row.name: dict(zip(table.modules, row.effects, strict=True)) for row in table.rows} == {
        "<fit>": {"body": "trains", "head": "trains", "probe": ""},
        "probed": {"body": "cut", "head": "", "probe": "trains"},
    }
    page = render_files(result.report).files["report.html"].decode()
    assert "<code>&lt;fit&gt;</code>" in page
    assert '<td class="cut">cut' in page
    assert "features = " in page
