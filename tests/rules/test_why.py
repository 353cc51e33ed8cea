import pytest
from programs import run

from gradscope.diagnose.why import explain_parameter
from gradscope.errors import GradscopeError
from gradscope.render.graphs.story import story_picture
from gradscope.render.page.tables import parameter_rows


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


@pytest.fixture(scope="module")
def transformer():
    return run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
                self.blocks = [nn.Linear(4, 4)]
                self.heads = nn.ModuleDict({"a": mlp()})
            def forward(self, x):
                return self.heads["a"](self.blocks[0](self.encoder(x)))
        model = Net()
        opt = sgd(model, *model.blocks)
        for _ in range(3):
            opt.zero_grad(); model(x[None]).square().sum().backward(); opt.step()
    """).report


def test_the_layer_that_an_encoder_copied_is_not_listed(transformer):
    assert all(row.name.startswith("model.") for row in parameter_rows(transformer))
    assert [(one.subject, one.verdict) for one in explain_parameter(transformer, "encoder")] == [
        ("model.encoder", "it learns")
    ]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("blocks.0", "model.blocks"),
        ("model.blocks[0].bias", "model.blocks[0].bias"),
        ("heads['a'][0]", "model.heads.a.0"),
        ("self.encoder.layers[1]", "model.encoder.layers.1"),
    ],
)
def test_indices_and_dots_are_the_same(transformer, name, subject):
    assert [one.subject for one in explain_parameter(transformer, name)] == [subject]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("encodr", r"nearest names? \w+ model\.encoder(,|$)"),
        ("model.encodr", r"nearest names? \w+ model\.encoder(,|$)"),
        ("zzz", r"outermost names are model, .*model\.encoder,"),
        ("", "outermost names"),
        ("heads.a[1]", "has no parameters"),
    ],
)
def test_suggestions_include_modules(transformer, name, message):
    with pytest.raises(GradscopeError, match=message):
        explain_parameter(transformer, name)


@pytest.mark.parametrize("second", ["mlp()", "nn.Linear(4, 1)"])
def test_two_models_of_one_name_stay_apart(second):
    result = run(f"""
        def train(steps):
            for _ in range(steps):
                opt.zero_grad(); model(x).square().sum().backward(); opt.step()
        model = mlp()
        opt = torch.optim.Adam(model.parameters())
        opt = torch.optim.Adam(model.parameters())
        train(3)
        model = {second}
        opt = torch.optim.Adam(model.parameters())
        train(4)
    """)
    lines = [number for number, line in enumerate(result.source.splitlines(), 1) if line.startswith("model =")]
    old, new = explain_parameter(result.report, "model")
    for answer, line in zip((old, new), lines, strict=True):
        assert answer.subject.startswith("model (created at ")
        assert answer.subject.endswith(f":{line})")
    assert dict(old.lines)["optimizer"].count("`opt` (created at") == 2
    assert dict(new.lines)["optimizer"] == "`opt`, 4 steps"
    rows = parameter_rows(result.report)
    assert {row.optimizers for row in rows} == {"opt"}
    assert len({(row.name, row.origin) for row in rows}) == len(rows)


def test_the_models_of_a_sweep_are_counted():
    report = run("""
        for _ in range(3):
            net = mlp()
            opt = torch.optim.Adam(net.parameters())
            for _ in range(2):
                opt.zero_grad(); net(x).square().sum().backward(); opt.step()
    """).report
    (answer,) = explain_parameter(report, "net")
    assert answer.subject.endswith(", 3 times)")
    assert dict(answer.lines)["optimizer"] == "`opt`, 6 steps"


def test_a_cut_that_ended_the_script():
    result = run("""
        model = mlp(3)
        opt = sgd(model)
        loss = model(x).argmax(1).float().mean()
        loss.backward()
    """)
    (answer,) = explain_parameter(result.report, "model[0]")
    assert "graph-cut" in answer.verdict
    assert "where `argmax` cuts the graph" in dict(answer.lines)["path"]

    (finding,) = result.report.findings
    picture = story_picture(result.record, finding, finding.excerpt)
    assert [kind for box in picture.boxes for kind in box.badges] == ["cut", "failing"]
    assert picture.boxes[-1].code == "loss.backward()"


def test_norms(report):
    assert dict(explain_parameter(report, "good.bias")[0].lines)["gradient norm"].endswith("at its peak")
    assert "over 2 tensors; `net.good." in dict(explain_parameter(report, "good")[0].lines)["gradient norm"]
    spoiled = run("""
        model, spare = nn.Linear(4, 1), nn.Linear(4, 1)
        (model(x) - 50).sqrt().sum().backward()
    """).report
    assert dict(explain_parameter(spoiled, "model.bias")[0].lines)["gradient norm"] == "NaN or inf at the end"
    norms = {row.name: row.norm for row in parameter_rows(spoiled)}
    assert (norms["model.bias"], norms["spare.bias"]) == ("NaN or inf", "")


def test_a_long_list_of_modules_is_abridged_and_spoken_of_in_the_plural():
    report = run("""
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4).requires_grad_(False)) for _ in range(9)]
        model = nn.Sequential(*blocks)
        model(x).sum().backward()
    """).report
    frozen = next(answer for answer in explain_parameter(report, "model") if "frozen" in answer.verdict)
    assert (frozen.subject, frozen.verdict) == ("model.*.1 (9 modules)", "they are frozen")


def test_only_what_an_optimizer_moves_is_said_to_learn():
    report = run("""
        model = mlp()
        for _ in range(3):
            model.zero_grad(); model(x).sum().backward()
            with torch.no_grad():
                for p in model.parameters():
                    p.mul_(0.9)
    """).report
    (answer,) = explain_parameter(report, "model")
    assert answer.verdict == "it is changed by the script, not by an optimizer"
