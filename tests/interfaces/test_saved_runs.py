"""Runs that earlier versions saved keep opening. Never regenerate these files: add a folder for a new format."""

from pathlib import Path

import pytest

from gradscope.record.model import FORMAT
from gradscope.render.terminal import report_text
from gradscope.report.building import saved_report

RECORDS = Path(__file__).parents[1] / "records"


@pytest.mark.parametrize(
    "folder", sorted(RECORDS.glob("format-*/*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_a_saved_run_gives_its_finding(folder):
    report = saved_report(folder)
    assert [finding.code for finding in report.findings] == [folder.name]
    assert not report.internal_errors
    assert "# the cause" in report_text(report)


def test_every_format_has_saved_runs():
    assert {path.name for path in RECORDS.iterdir()} == {f"format-{number}" for number in range(1, FORMAT + 1)}
