"""Findings on the local shards of FSDP, with no collective of gradscope's."""

import sys
from pathlib import Path

import pytest
import torch

from devices.sharded import CASES, record_path
from gradscope.diagnose import diagnose
from gradscope.record import store

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface, and forks"),
    pytest.mark.skipif(torch.__version__ < "2.8", reason="this FSDP2 does not run on the CPU"),
]


@pytest.fixture(scope="module")
def folder(module_project):
    result = module_project.python("-m", "devices.sharded", module_project.folder, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr
    return module_project.folder


@pytest.mark.parametrize("case", CASES)
def test_sharded_program(folder, case):
    report = diagnose([store.load(record_path(folder, case, rank)) for rank in range(2)], 0)
    code = CASES[case][1]
    assert [finding.code for finding in report.alarms] == ([code] if code else []), report.findings
    assert not report.internal_errors
    if code == "nonfinite":
        assert "the backward of `sqrt` in iteration 10" in report.alarms[0].title
