import io
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from gradscope.findings import Answer, Report, Site
from gradscope.record.gaps import Gap
from gradscope.record.model import Record
from gradscope.record.places import Span
from gradscope.render.terminal import print_explanation, print_report, report_text
from gradscope.render.why import print_answers

from .builders import FILE, Builder, blocks_record, finding_with, hostile_report, report_of, span, stale_report


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(report, file=None, **options):
    file = file or io.StringIO()
    print_report(report, file, **options)
    return file.getvalue()


def excerpt(source, where, label="here"):
    record = Builder().record
    record.sources[FILE] = source
    cause = Site(span(where, source) if isinstance(where, str) else where, label, "made")
    return report_text(report_of(record, finding_with(cause=cause))).splitlines()[2:-2]


def test_a_finding_tells_the_cause_and_then_the_story():
    assert printed(stale_report(), out=Path("out"), graphs={0: "stale-graph-1.svg"}) == (
        """\
error[stale-graph]: iteration 2 backpropagates into the graph of iteration 1,
  which is already freed
  --> train.py:6
 6 |     output, hidden = model(batch, hidden)
   |                                   ^^^^^^ `hidden` carries iteration 1's
   |                                          graph in here
  ::: train.py:3, iteration 1
 3 |     out, hidden = self.lstm(x, hidden)
   |                   -------------------- made here by `model.lstm`; 1 node
   |                                        survives
  ::: train.py:8
 8 |     loss.backward()
   |     --------------- freed here (iteration 1)
   |     --------------- needed again here (iteration 2)
   = help: cut the history between batches:
           `hidden = tuple(h.detach() for h in hidden)`
   = note: retain_graph=True would keep every batch's graph alive
   = graph: out/stale-graph-1.svg

1 error in 2 iterations. Open out/report.html
"""
    )


def test_carets_line_up_after_tabs_and_wide_characters():
    assert excerpt("\t损失 = f(é, x)\n", "x") == [" 1 |     损失 = f(é, x)", "   |" + " " * 17 + "^ here"]


def test_a_long_span_leaves_out_its_middle():
    source = "y = f(\n    a,\n    b,\n    c,\n    d,\n) + 1\n"
    assert excerpt(source, source[4:-5]) == [
        " 1 | y = f(",
        "   |     ^^",
        " 2 |     a,",
        "   |     ^^",
        "...",
        " 6 | ) + 1",
        "   | ^ here",
    ]


def test_a_span_without_columns_marks_its_line():
    assert excerpt("\x0c\n  y = 1\n", Span(FILE, 2, 2)) == [" 2 |   y = 1", "   |   ^^^^^ here"]


def test_a_label_is_shown_without_source():
    assert excerpt("", Span("<string>", 7, 7, 0, 3)) == ["   | here"]


@settings(max_examples=60, deadline=None)
@given(st.text("ab 損\t", max_size=150), st.text("ab 損", max_size=150), st.integers(1, 30))
def test_an_excerpt_fits_80_columns_and_points_at_its_expression(before, after, words):
    code, carets, *rest = excerpt(f"{before}TARGET{after}\n", "TARGET", " ".join(["word"] * words))
    assert max(map(cell_len, (code, carets, *rest))) <= 80
    assert cell_len(code[: code.index("TARGET")]) == carets.index("^" * 6)
    assert " ".join([carets, *rest]).count("word") == words


def test_markup_and_control_characters_are_shown_as_text():
    text = printed(hostile_report())
    assert "[red]x[/red]" in text
    assert not {"\x1b", "\x00", "\ud800"} & set(text)


def test_an_ascii_stream_is_no_error():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_report(report_of(Builder().record, finding_with(title="损失")), stream)
    assert b"error[nonfinite]: ??" in stream.buffer.getvalue()


def test_colour_needs_a_terminal_and_no_objection(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in printed(stale_report(), Terminal())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in printed(stale_report(), Terminal())


def test_a_healthy_run_is_short():
    text = printed(report_of(blocks_record(2)), out=Path("gradscope-out"), graphs={-1: "last-iteration.svg"})
    assert text.splitlines() == [
        "gradscope: No problems found in 1 iteration (15 autograd nodes).",
        "Open gradscope-out/report.html",
        "The last iteration's graph: gradscope-out/last-iteration.svg",
    ]


def test_a_run_without_autograd_is_not_called_healthy():
    assert report_text(report_of(Record())).startswith("gradscope: No autograd was seen")


def test_a_note_is_brief():
    report = stale_report()
    note = replace(report.findings[0], severity="note", title="may be meant")
    assert report_text(replace(report, findings=(note,), exit_status=0)).splitlines() == [
        "note[stale-graph]: may be meant",
        "  --> train.py:6",
        "1 note in 2 iterations.",
    ]


def test_a_failure_that_no_finding_explains_is_stated():
    records = (blocks_record(1),)
    assert "The run failed with exit status 1 after 1 iteration" in report_text(Report(records, (), exit_status=1))
    assert "failed" not in report_text(Report(records, (finding_with(fatal=True),), exit_status=1))


def test_what_limits_the_verdict_is_stated():
    record = blocks_record(1)
    record.internal_errors.append("KeyError in walk")
    record.gaps.append(Gap("compiled-region", message="compiled code is one node"))
    finding = finding_with(count=3, iteration=1, ranks=(0, 1))
    text = " ".join(report_text(Report((record, record), (finding,), silenced=2)).split())
    assert "seen: 3 times, first in iteration 1, on ranks 0, 1" in text
    assert "incomplete: gradscope itself failed, so findings may be missing: KeyError in walk" in text
    assert "unfinished: the run has not ended" in text
    assert "limit: compiled code is one node" in text
    assert text.endswith("1 error in 1 iteration of 2 processes; 2 silenced.")


def test_an_explanation_is_rendered():
    file = io.StringIO()
    print_explanation("# Title\n\nSome **bold** text.\n\n```python\nx[0] = 1\n```", file)
    assert "Some bold text." in file.getvalue()
    assert "x[0] = 1" in file.getvalue()


def test_answers_line_up():
    file = io.StringIO()
    print_answers([Answer("w[red]", "does not learn", (("gradient", "none"), ("step", "never")))] * 2, file)
    answer = "w[red]: does not learn\n  gradient  none\n  step      never\n"
    assert file.getvalue() == f"{answer}\n{answer}"
