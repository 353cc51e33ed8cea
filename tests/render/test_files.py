import json
import os
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from gradscope.errors import GradscopeError
from gradscope.record.model import Record
from gradscope.render.folder import render_files
from gradscope.render.graphs import layout
from gradscope.render.views import GraphOptions, draw_record, finding_svg

from .builders import blocks_record, hostile_report, report_of, stale_report

needs_graphviz = pytest.mark.skipif(layout._command() is None, reason="neither dot nor pygraphviz is installed")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="the stand-in for dot is a script")


@pytest.fixture
def fake_dot(tmp_path, monkeypatch):
    def install(body):
        program = tmp_path / "dot"
        program.write_text(f"#!{sys.executable}\nimport os, sys, time\n{body}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


@needs_graphviz
def test_each_finding_with_a_story_gets_an_svg_that_marks_its_survivors():
    report = stale_report()
    finding = report.findings[0]
    rendered = render_files(replace(report, findings=(finding, replace(finding, excerpt=None), finding)))
    assert set(rendered.files) == {"report.json", "report.html", "stale-graph-1.svg", "stale-graph-2.svg"}
    assert rendered.graphs == {0: "stale-graph-1.svg", 2: "stale-graph-2.svg"}
    assert rendered.messages == []
    named = [entry["graph"] for entry in json.loads(rendered.files["report.json"])["findings"]]
    assert named == ["stale-graph-1.svg", None, "stale-graph-2.svg"]
    elements = ElementTree.fromstring(rendered.files["stale-graph-1.svg"]).iter()
    (survivor,) = (element for element in elements if "survivor" in element.get("class", "").split())
    assert "FAILS HERE" in "".join(survivor.itertext())
    assert b"loss.backward()" in rendered.files["report.html"]
    assert b"PASSWORD" not in rendered.files["report.html"]


@needs_graphviz
def test_a_healthy_run_gets_its_last_iteration():
    rendered = render_files(report_of(blocks_record(48)))
    assert rendered.graphs == {-1: "last-iteration.svg"}
    assert "layers.0 to layers.47, \u00d748" in rendered.files["last-iteration.svg"].decode()


def test_a_run_without_autograd_gets_a_report_and_no_graph():
    rendered = render_files(report_of(Record()))
    assert set(rendered.files) == {"report.json", "report.html"}
    assert b"No autograd was seen" in rendered.files["report.html"]


@needs_graphviz
def test_a_name_in_a_title_keeps_the_space_after_it():
    report = stale_report()
    report = replace(report, findings=(replace(report.findings[0], title="`hidden` is old"),))
    assert "\N{NO-BREAK SPACE}is old" in "".join(ElementTree.fromstring(finding_svg(report, 0)).itertext())


def test_users_text_stays_text_in_an_svg():
    svg = ElementTree.fromstring(finding_svg(hostile_report(), 0))
    assert '<b>[red]x[/red] &lt; "\\N\\"' in "".join(svg.itertext())
    assert {element.tag.rpartition("}")[2] for element in svg.iter()} <= {
        "svg",
        "g",
        "path",
        "polygon",
        "polyline",
        "text",
    }


@needs_graphviz
def test_png_is_drawn_without_importing_from_the_users_directory(tmp_path, monkeypatch):
    for name in ("re.py", "sitecustomize.py"):
        (tmp_path / name).write_text("import os; os._exit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert draw_record(blocks_record(2), GraphOptions(), "png").startswith(b"\x89PNG")


def test_without_graphviz_the_dot_file_is_kept(monkeypatch):
    monkeypatch.setattr(layout, "_command", lambda: None)
    report = stale_report()
    rendered = render_files(report)
    assert rendered.files["stale-graph-1.dot"].startswith(b"digraph")
    assert rendered.graphs == {}
    assert "install Graphviz" in rendered.messages[0]
    assert b"carries iteration 1" in rendered.files["report.html"]
    assert finding_svg(report, 0) is None
    with pytest.raises(GradscopeError, match=r"install Graphviz.*--format text"):
        draw_record(report.records[0], GraphOptions(), "svg")


@needs_posix
def test_all_pictures_share_one_child_that_is_not_traced(fake_dot, tmp_path, monkeypatch):
    log = tmp_path / "log"
    fake_dot(
        f"print([name for name in os.environ if 'GRADSCOPE' in name], file=open({str(log)!r}, 'a'), flush=True)\n"
        "print('<svg></svg>' * sys.stdin.buffer.read().count(b'digraph'))"
    )
    monkeypatch.setenv("GRADSCOPE_RUN", "1")
    assert render_files(stale_report()).messages == []
    assert log.read_text() == "[]\n"


@needs_posix
def test_a_layout_that_hangs_is_given_up(fake_dot, monkeypatch):
    fake_dot("time.sleep(60)")
    monkeypatch.setattr(layout, "TIME_LIMIT", 0.2)
    rendered = render_files(stale_report())
    assert "stale-graph-1.dot" in rendered.files
    assert "did not finish within 0.2 seconds" in rendered.messages[0]


@needs_posix
def test_a_crash_keeps_the_pictures_before_it(fake_dot):
    fake_dot("print('<svg></svg>'); sys.exit('libX11.so.6: not found')")
    rendered = render_files(stale_report())
    assert rendered.graphs == {0: "stale-graph-1.svg"}
    assert "libX11.so.6: not found" in rendered.messages[0]
