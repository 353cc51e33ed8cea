"""Source files as people save them give the right spans."""

import runpy

import pytest

from gradscope.capture.options import TraceOptions
from gradscope.capture.torchapi.internals import SAVED_DATA_IS_VISIBLE
from gradscope.capture.tracer import Tracer
from gradscope.diagnose import diagnose
from gradscope.render.terminal import report_text

PROGRAM = """\
import torch
def train():
    größe = torch.ones(2, requires_grad=True).exp()
    note = "é"; größe += 1
    größe.sum().backward()
train()
"""
FILES = {
    "bom": PROGRAM.encode("utf-8-sig"),
    "crlf": PROGRAM.replace("\n", "\r\n").encode(),
    "tabs": PROGRAM.replace("    ", "\t").encode(),
    "coding line": f"# coding: latin-1\n{PROGRAM}".encode("latin-1"),
    "form feed": f"\f\n{PROGRAM}".encode(),
}


def report_of(action):
    tracer = Tracer(TraceOptions())
    tracer.attach()
    try:
        with pytest.raises(RuntimeError) as raised:
            action()
        tracer.note_exception(raised.value)
        return diagnose([tracer.snapshot()], 1)
    finally:
        tracer.detach()


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_the_write_is_underlined(content, tmp_path):
    script = tmp_path / "my folder" / "träin me.py"
    script.parent.mkdir()
    script.write_bytes(content)
    report = report_of(lambda: runpy.run_path(str(script)))
    assert report.findings[0].names[0] == "größe"
    lines = report_text(report).splitlines()
    at = next(index for index, line in enumerate(lines) if "^" in line)
    assert lines[at - 1][lines[at].index("^") : lines[at].rindex("^") + 1] == "größe += 1"


def test_code_with_no_file_still_has_its_line():
    (finding,) = report_of(lambda: exec(PROGRAM, {})).findings
    assert (finding.cause.file, finding.cause.line) == ("<string>", 4)
    assert "größe" in finding.names or not SAVED_DATA_IS_VISIBLE
