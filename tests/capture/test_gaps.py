"""The record says what it dropped, and never drops an event that changes a gradient."""

from pathlib import Path
from typing import get_args

import pytest
from programs import run

from gradscope.capture.collectors import crossings, failure_log, holders, node_checks
from gradscope.capture.graphs import archive
from gradscope.capture.leaves import histories, naming
from gradscope.capture.stacks import sites, variables
from gradscope.capture.tensors import cuts, writes
from gradscope.record.gaps import GapKind

LOOP = """
model = mlp(); optimizer = sgd(model); kept = []; total = 0
for step in range(8):
    loss = nn.Linear(1, 1)(model(x)).square().mean()
    for size in (4, 5):
        try: torch.ones(size, requires_grad=True).view(7)
        except RuntimeError: pass
    torch.zeros(2).add_(1); [torch.zeros(2).add_(1) for _ in range(40)]
    optimizer.zero_grad(); loss.backward(retain_graph=True); loss.backward(); optimizer.step()
    kept.append(loss.detach()); total = total + loss
"""


def gap_kinds(result):
    return {gap.kind for gap in result.record.gaps}


def test_a_plain_loop_has_no_gap_and_is_observed_whole():
    result = run("""
        model = mlp(); optimizer = sgd(model)
        for step in range(8):
            optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
    """)
    assert result.record.gaps == []
    assert result.record.observed == [(1, 8)]


@pytest.mark.parametrize(
    ("module", "cap", "value", "kind"),
    [
        (archive, "CALLS_PER_ITERATION", 0, "graphs"),
        (crossings, "MOST_CROSSINGS", 0, "crossings"),
        (cuts, "MOST_CUTS", 1, "cuts"),
        (cuts, "SOURCE_SEARCH_NODES", 2, "cut-sources"),
        (failure_log, "MOST_FAILURES", 1, "failures"),
        (node_checks, "THOROUGH_NODES", 2, "nan-hooks"),
        (histories, "LONGEST_TIMELINE", 2, "timeline"),
        (histories, "MOST_NODES", 1, "gradient-events"),
        (holders, "MOST_SEARCHES", 0, "holder-searches"),
        (naming, "SEARCHES_PER_LINE", 1, "name-searches"),
        (variables, "MOST_OBJECTS", 1, "name-searches"),
        (sites, "MOST_SITES", 2, "call-stacks"),
        (writes, "MOST_STORAGES", 1, "write-log"),
    ],
)
def test_a_cap_that_is_reached_leaves_a_gap(monkeypatch, module, cap, value, kind):
    monkeypatch.setattr(module, cap, value)
    assert kind in gap_kinds(run(LOOP))


def test_every_kind_of_gap_is_documented():
    limits = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    assert [kind for kind in get_args(GapKind) if f"`{kind}`" not in limits] == []


def test_a_gap_says_when_it_began_and_how_much_it_dropped(monkeypatch):
    monkeypatch.setattr(histories, "LONGEST_TIMELINE", 4)
    result = run("model = mlp()\nfor step in range(7): model(x).sum().backward()")
    assert [(gap.kind, gap.first_iteration, gap.dropped) for gap in result.record.gaps] == [("timeline", 5, 3)]


def test_logging_gradients_does_not_hide_a_missing_zero_grad():
    logging = "    [p.grad.norm() for p in model.parameters()]\n" * 30
    result = run(f"""
model = mlp(); optimizer = sgd(model)
for step in range(8):
    model(x).square().mean().backward()
{logging}
    optimizer.step()
""")
    assert [finding.code for finding in result.alarms] == ["grad-lifecycle"]
    assert gap_kinds(result) == {"gradient-reads"}


def test_every_line_that_changes_a_gradient_is_kept():
    scaling = "    model[0].bias.grad.mul_(0.99)\n" * 50
    result = run(f"model = mlp()\nfor step in range(2):\n    model.zero_grad(); model(x).sum().backward()\n{scaling}")
    changes = [[event for event in history.events if event.kind == "modify"] for history in result.record.histories]
    assert max(map(len, changes)) == 50


def test_the_history_of_a_gradient_that_is_never_cleared_stays_short():
    def longest(steps):
        result = run(f"""
            model = mlp(); first, second = sgd(model), sgd(model)
            for step in range({steps}):
                model(x).sum().backward(); first.step(); second.step()
        """)
        return max(len(history.events) for history in result.record.histories)

    assert longest(10) == longest(40)
