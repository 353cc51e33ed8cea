"""Comments, settings and the verdict of --fail-on."""

import pytest

from gradscope.api.watching import Watching
from gradscope.errors import GradscopeError
from gradscope.findings import Finding, Report, Site
from gradscope.record.facts import Failure
from gradscope.record.graph import Backward
from gradscope.record.model import Process, Record
from gradscope.record.places import Span, Stack
from gradscope.render.terminal import report_text
from gradscope.report import building as reporting
from gradscope.report.settings import Settings, load_settings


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
        (Record(nodes=1, internal_errors=["a fault"]), "note", (True, True)),
    ],
)
def test_fail_on(record, severity, verdicts):
    report = Report((record,), (Finding("graph-cut", severity, "cut", None),))
    assert (reporting.fails(report, "error"), reporting.fails(report, "warning")) == verdicts


def test_a_rank_that_was_killed_is_a_limit_of_the_report():
    ranks = [Record(process=Process(rank=rank, exit_status=status), nodes=1) for rank, status in enumerate((0, None))]
    (limit,) = reporting.build_report(ranks, 1).limits
    assert limit.startswith("rank 1 was killed")


def test_a_launcher_is_not_counted_among_the_processes():
    failure = Failure("ChildFailedError", "", 0, 1, "torch.distributed.launcher.api.launch_agent", fatal=True)
    launcher = Record(process=Process(first=True), stacks=[Stack()], failures=[failure], internal_errors=["unreadable"])
    ranks = [Record(process=Process(rank=rank, exit_status=1), nodes=1) for rank in range(2)]
    report = reporting.build_report([launcher, *ranks], 1)
    assert "of 2 processes" in " ".join(report_text(report).split())
    assert report.internal_errors == ["unreadable"]

    failure.backward = Backward(0, 1, "backward")
    assert len(reporting.build_report([launcher, *ranks], 1).records) == 3


def test_torchrun_gives_the_rank_before_there_is_a_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert Watching().snapshot().process.rank is None
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert Watching().snapshot().process.rank == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "f()  # gradscope: ignore[graph_cut]",
            "train.py:2: 'graph_cut' is not a finding code. Did you mean graph-cut?",
        ),
        ("f()  # gradscope: ignore", "names no code. Write `# gradscope: ignore[graph-cut]`"),
        ("f()\n# gradscope: ignore[]", "train.py:3: this comment names no code. Write `# gradscope: ignore[CODE]`"),
        ("f()  # gradscope: ignore(graph-cut)\nunclosed(", "names no code"),
        ("f('# gradscope: ignore')  # gradscope: ignore[nonfinite]", None),
    ],
)
def test_a_comment_that_can_silence_nothing_is_told(monkeypatch, line, message):
    finding = Finding("graph-cut", "warning", "cut", Site(Span("train.py", 2, 2), "here", "cut"))
    monkeypatch.setattr(reporting, "diagnose", lambda records, status: Report(tuple(records), (finding,)))
    report = reporting.build_report([Record(nodes=1, sources={"train.py": f"a\n{line}"})] * 2, 0)
    assert [message in text for text in report.ineffective] == ([True] if message else [])
    assert ("no effect: " in report_text(report)) == bool(message)
    assert not reporting.fails(report, "error")


def test_a_package_that_cannot_be_included_is_told():
    record = Watching(include=["nope", "json", "json.nope", "wsgiref.util", ""]).snapshot()
    assert record.process.missing_packages == ("nope", "json.nope", "")
    record.nodes = 1
    report = reporting.build_report([record], 0)
    assert "no effect: there is no package 'nope' to include" in report_text(report)
    assert not reporting.fails(report, "warning")


def test_settings_come_from_the_nearest_table(project):
    project.write("pyproject.toml", '[tool.gradscope]\nignore = ["nonfinite"]\ninclude = ["timm"]\nfail-on = "error"')
    project.write("a/pyproject.toml", '[project]\ndependencies = ["gradscope"]')
    project.write("a/b/pyproject.toml", "broken, but not our business")
    assert load_settings(project.folder / "a" / "b") == Settings(("nonfinite",), ("timm",), "error")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("ignore = [", "not valid TOML"),
        ("ignore = 3", "ignore must be a list of finding codes"),
        ('fail-on = "note"', """must be "error" or "warning", not 'note'. A note never"""),
        ('fail_on = "error"', "Did you mean fail-on"),
        ('ignore = ["nan"]', "not a finding code"),
    ],
)
def test_bad_settings(project, table, cause):
    project.write("pyproject.toml", f"[tool.gradscope]\n{table}")
    with pytest.raises(GradscopeError, match=cause):
        load_settings(project.folder)
