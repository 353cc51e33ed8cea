import pytest
from programs import run

from gradscope.diagnose.why import explain_parameter
from gradscope.errors import GradscopeError


@pytest.fixture(scope="module")
def report():
    return run("""
        net = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("good", "dead", "cut", "frozen", "spare")})
        nn.init.constant_(net.dead.bias, -100)
        net.frozen.requires_grad_(False)
        opt = sgd(net)
        for _ in range(4):
            out = net.good(x) * net.cut(x).detach() + net.dead(x).relu() + net.frozen(x)
            opt.zero_grad(); out.square().sum().backward(); opt.step()
    """).report


@pytest.mark.parametrize(
    ("name", "verdict", "topic", "text"),
    [
        ("good", "it learns", "moved", "yes"),
        ("net.good.weight", "it learns", "path", "backward"),
        ("dead", "always zero", "zero from", "`relu`"),
        ("cut", "graph-cut", "path", ".detach()"),
        ("frozen", "frozen", "path", "is frozen at"),
        ("spare", "unused-parameter", "path", "no operation used it"),
    ],
)
def test_answer(report, name, verdict, topic, text):
    (answer,) = explain_parameter(report, name)
    assert verdict in answer.verdict
    assert text in dict(answer.lines)[topic]


def test_an_unknown_name_gets_the_nearest(report):
    with pytest.raises(GradscopeError, match=r"net\.good"):
        explain_parameter(report, "net.god")
