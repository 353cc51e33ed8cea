"""Comments, settings and the verdict of --fail-on."""

import pytest

from gradscope import reporting
from gradscope.errors import GradscopeError
from gradscope.findings import Finding, Report, Site
from gradscope.record.model import Process, Record
from gradscope.record.places import Span
from gradscope.settings import Settings, load_settings


@pytest.mark.parametrize(
    ("source", "ignore", "silenced"),
    [
        ("a\nf(  # gradscope: ignore[graph-cut]\n)", (), 1),
        ("a\r\nf(\r\n)  # noqa  #gradscope:ignore[nonfinite, graph-cut] on purpose", (), 1),
        ("a\nf(\n)", ("graph-cut",), 1),
        ("a\nf(  # gradscope: ignore[graph-growth]\n)", ("nonfinite",), 0),
        ("a  # gradscope: ignore[graph-cut]\nf(\n)\n# gradscope: ignore[graph-cut]", (), 0),
    ],
)
def test_silencing(monkeypatch, source, ignore, silenced):
    finding = Finding("graph-cut", "warning", "cut", Site(Span("train.py", 2, 3), "here", "cut"))
    monkeypatch.setattr(reporting, "diagnose", lambda records, status: Report(tuple(records), (finding,)))
    report = reporting.build_report([Record(process=Process(ignore=ignore), sources={"train.py": source})], 0)
    assert (report.silenced, len(report.findings)) == (silenced, 1 - silenced)


@pytest.mark.parametrize(
    ("record", "severity", "verdicts"),
    [
        (Record(nodes=1), "error", (True, True)),
        (Record(nodes=1), "warning", (False, True)),
        (Record(nodes=1), "note", (False, False)),
        (Record(nodes=0), "note", (True, True)),
        (Record(nodes=1, faults=["a fault"]), "note", (True, True)),
    ],
)
def test_fail_on(record, severity, verdicts):
    report = Report((record,), (Finding("graph-cut", severity, "cut", None),))
    assert (reporting.fails(report, "error"), reporting.fails(report, "warning")) == verdicts


def test_a_rank_that_was_killed_is_a_limit_of_the_report():
    ranks = [Record(process=Process(rank=rank, exit_status=status), nodes=1) for rank, status in enumerate((0, None))]
    (limit,) = reporting.build_report(ranks, 1).limits
    assert limit.startswith("rank 1 was killed")


def test_settings_come_from_the_nearest_table(project):
    project.write("pyproject.toml", '[tool.gradscope]\nignore = ["nonfinite"]\ninclude = ["timm"]\nfail-on = "error"')
    project.write("a/pyproject.toml", '[project]\ndependencies = ["gradscope"]')
    project.write("a/b/pyproject.toml", "broken, but not our business")
    assert load_settings(project.folder / "a" / "b") == Settings(("nonfinite",), ("timm",), "error")


@pytest.mark.parametrize(
    ("table", "cause"),
    [("ignore = [", "not valid TOML"), ("ignore = 3", "Expected `array`"), ('ignore = ["nan"]', "not a finding code")],
)
def test_bad_settings(project, table, cause):
    project.write("pyproject.toml", f"[tool.gradscope]\n{table}")
    with pytest.raises(GradscopeError, match=cause):
        load_settings(project.folder)
