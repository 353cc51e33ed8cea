"""Pooling, excuses, root causes, gaps and keys."""

import io

import pytest
from msgspec import structs
from programs import assert_explained, assert_quiet, run

from gradscope.codes import CODES
from gradscope.diagnose import diagnose, registry
from gradscope.record.gaps import Gap
from gradscope.record.keys import parameter_keys
from gradscope.render.json_report import dismissed_data
from gradscope.render.terminal import print_dismissed, report_text
from gradscope.render.wording import occurrence

EXPERTS = """
experts = nn.ModuleDict({{"a": mlp(), "b": nn.Linear(4, 1)}})
opt = sgd(experts)
for _ in range(4):
    opt.zero_grad(); experts["{}"](x).sum().backward(); opt.step()
"""
SPARE_LAYER = """
model = mlp()
spare = nn.Linear(4, 1)  # cause
opt = sgd(model, spare)
for _ in range({}):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
"""


def as_ranks(*programs):
    records = [run(program).record for program in programs]
    for rank, record in enumerate(records):
        record.process.rank = rank
    return diagnose(records, 0)


def flowing(report):
    return " ".join(report_text(report).split())


def test_rules_have_known_codes_and_roots_and_unique_kinds():
    kinds = [rule.kind for rule in registry.SILENT_RULES]
    assert len(set(kinds)) == len(kinds)
    for rule in registry.SILENT_RULES:
        assert rule.code in CODES
        assert set(rule.follows_from) <= {*CODES, *kinds}


def test_one_rank_refutes_what_another_suspects():
    assert [finding.code for finding in as_ranks(EXPERTS.format("a")).findings] == ["unused-parameter"]
    report = as_ranks(EXPERTS.format("a"), EXPERTS.format("b"))
    assert report.findings == ()
    assert [dismissal.names for dismissal in report.dismissed] == [("experts.b",), ("experts.a",)]
    assert all("another process" in dismissal.reason for dismissal in report.dismissed)
    assert "never moved" not in flowing(report)


def test_a_crash_explains_nothing_in_another_process():
    program = """
        model, state, total = nn.Linear(4, 4), x, 0
        for step in range(30):
            state = model(state if {} and step == 29 else state.detach())
            model.zero_grad(); loss = state.sum(); loss.backward()
            total += loss
    """
    records = [run(program.format(crashes)).record for crashes in (False, True)]
    assert [finding.code for finding in diagnose(records[1:], 1).findings] == ["stale-graph"]
    assert [finding.code for finding in diagnose(records, 1).findings] == ["stale-graph", "graph-growth"]


def test_what_all_ranks_show_is_reported_once():
    (finding,) = as_ranks(EXPERTS.format("a"), EXPERTS.format("a")).findings
    assert finding.ranks == (0, 1)


def test_unrelated_faults_are_all_reported():
    result = run("""
        model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("encoder", "adapter", "auxiliary")})
        opt = sgd(model.encoder, model.auxiliary)
        history = []
        for step in range(12):
            model.zero_grad()
            model.adapter(model.encoder(x)).square().mean().backward()
            opt.step()
            history.append(model.encoder(x).softmax(-1).max())
    """)
    assert [(finding.code, finding.names[0]) for finding in result.alarms] == [
        ("graph-growth", "history"),
        ("not-optimized", "model.adapter"),
        ("unused-parameter", "model.auxiliary"),
    ]


def test_a_symptom_is_dismissed_with_its_root():
    result = run("""
        model = mlp()
        opt = sgd(model)
        model[2] = nn.Linear(8, 1)  # cause
        for _ in range(4):
            model.zero_grad(); model(x).sum().backward(); opt.step()
    """)
    assert_explained(result, "not-optimized", "model.2")
    (symptom,) = result.report.dismissed
    assert symptom.code == "unused-parameter"
    assert symptom.reason.startswith("it follows from the not-optimized finding")


@pytest.mark.parametrize(
    ("clears", "title", "seen"),
    [
        ("step != 17", "are not cleared before 1 of 40 steps", "in 1 of 40 steps"),
        ("step % 10 == 0", "are not cleared between updates", "in 36 of 40 steps"),
        ("False", "are not cleared between updates", "in 39 of 40 steps"),
    ],
)
def test_a_finding_says_how_often_it_was_seen(clears, title, seen):
    result = run(f"""
        model = mlp()
        opt = torch.optim.SGD(model.parameters(), lr=1e-4)
        for step in range(40):
            if {clears}:
                opt.zero_grad()
            model(x).square().mean().backward()  # cause
            opt.step()
    """)
    finding = assert_explained(result, "grad-lifecycle", "opt")
    assert title in finding.title
    assert occurrence(finding).startswith(seen)


def test_a_gap_blinds_only_the_rules_that_need_what_was_lost():
    record = run(SPARE_LAYER.format(4)).record
    assert diagnose([structs.replace(record, gaps=[Gap("nan-hooks")])], 0).alarms
    report = diagnose([structs.replace(record, gaps=[Gap("operations")])], 0)
    assert report.findings == ()
    assert "the record is incomplete" in report.dismissed[0].reason
    assert "unused parameters" in report.unchecked
    assert "unused parameters" not in report.checked


def test_absence_needs_observed_iterations_in_a_failed_run():
    record = run(SPARE_LAYER.format(10)).record
    assert diagnose([record], 1).alarms
    report = diagnose([structs.replace(record, observed=[(1, 2)])], 1)
    assert [dismissal.reason for dismissal in report.dismissed] == ["the run stopped after 2 iterations"]


def test_dismissed_suspicions_are_listed_with_their_reasons():
    result = run("""
        model = mlp()
        opt = sgd(model)
        x.requires_grad_()
        for _ in range(3):
            opt.zero_grad(); model(x).sum().backward(); opt.step()
    """)
    assert_quiet(result)
    file = io.StringIO()
    print_dismissed(result.report, file)
    text = " ".join(file.getvalue().split())
    assert text.startswith("dismissed[not-optimized]: parameters whose gradients no step applies: `x`")
    assert text.endswith("inputs often require grad 1 suspicion dismissed.")
    assert [entry["names"] for entry in dismissed_data(result.report)] == [["x"]]


def test_keys_survive_an_edit_elsewhere():
    before, after = run(SPARE_LAYER.format(4)), run("unrelated = nn.Linear(2, 2)\n" + SPARE_LAYER.format(5))
    assert before.alarms[0].cause.line != after.alarms[0].cause.line
    assert before.report.key_of(before.alarms[0]) == after.report.key_of(after.alarms[0])
    assert set(parameter_keys(before.record)) <= set(parameter_keys(after.record))


def test_equal_lines_have_different_keys():
    result = run("""
        first, second = mlp(), mlp()
        opt = sgd(first, second)
        model = first
        for _ in range(3):
            model(x).sum().backward()
            opt.step()
        model = second
        for _ in range(3):
            model(x).sum().backward()
            opt.step()
    """)
    assert [result.report.key_of(finding).place.ordinal for finding in result.alarms] == [0, 1]


def test_a_clean_run_says_what_was_checked():
    result = run("""
        model = mlp()
        opt = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2].parameters()}], lr=0.1)
        for _ in range(3):
            opt.zero_grad(); model(x).sum().backward(); opt.step()
    """)
    text = flowing(result.report)
    assert text.startswith("gradscope: No problems found in 3 iterations")
    assert "graph leaks" in text.partition("checked: ")[2].partition("not checked: ")[0]
    assert "never moved" not in text


def test_what_a_run_gave_no_chance_to_check_is_not_called_checked():
    report = run("mlp()(x).sum().backward()").report
    assert "graph cuts" in report.checked
    assert "unused parameters" not in report.checked


def test_a_failed_run_is_not_called_free_of_problems():
    text = flowing(run("mlp()(x).sum().backward()\nraise KeyError('batch')").report)
    assert text.startswith("gradscope: The run failed with exit status 1 after 1 iteration")
    assert "No problems" not in text


def test_parameters_that_never_moved_are_counted():
    result = run("""
        model, teacher = mlp(), nn.Linear(4, 1).eval()
        opt = sgd(model, teacher)
        for _ in range(3):
            opt.zero_grad(); (model(x) - teacher(x).detach()).square().sum().backward(); opt.step()
    """)
    assert_quiet(result)
    assert "2 of 6 parameters in an optimizer never moved; try `gradscope why teacher.bias`" in flowing(result.report)
