"""gradscope off the CPU, on the stand-in device."""

import json
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the stand-in device is compiled with g++, on Linux"
)
TESTS = Path(__file__).parents[1]
STEADY_STEPS = (11, 13, 14, 19)  # others are close to a power of two, when more is measured


@pytest.fixture(scope="module")
def measured(module_project):
    result = module_project.python("-m", "devices.on_device", cwd=TESTS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_rule_tables_give_the_same_findings_as_on_the_cpu(measured):
    assert len(measured["tables"]) > 150
    assert {title: both for title, both in measured["tables"].items() if both[0] != both[1]} == {}


def test_the_experiments_end_as_on_the_cpu(measured):
    assert len(measured["checks"]) > 40
    assert {title: both for title, both in measured["checks"].items() if both[0] != both[1]} == {}


@pytest.mark.parametrize("loop", ["plain", "frozen weights", "reentrant checkpoints", "gradients scaled by hand"])
def test_a_steady_step_waits_twice(measured, loop):
    assert max(measured["reads"][loop][step - 1] for step in STEADY_STEPS) <= 2


def test_no_step_waits_more_than_eight_times(measured):
    assert {loop: reads for loop, reads in measured["reads"].items() if max(reads) > 8} == {}


def test_refused_reads_cost_only_their_values(measured):
    refused = measured["refused"]
    assert (refused["error"], refused["findings"]) == ("NoneType", [])
    assert refused["limits"] == ["some values on the device were not read: called a synchronizing operation"]


def test_sigterm_ends_a_process_whose_device_is_stuck(project):
    project.write(
        "train.py",
        f"""
        import sys
        import torch
        sys.path.append({str(TESTS)!r})
        from devices import stand_in

        library = stand_in.load()
        weight = torch.ones(2, device=stand_in.NAME, requires_grad=True)
        optimizer = torch.optim.SGD([weight, torch.ones(2, device=stand_in.NAME)], lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
        library.set_answer(stand_in.HANG)
        print("stuck", flush=True)
        weight.cpu()
        """,
    )
    process = project.start("-m", "gradscope", "trace", "train.py")
    assert process.stdout.readline() == "stuck\n"
    time.sleep(0.2)
    process.terminate()
    assert project.wait(process).returncode == -signal.SIGTERM
    assert (project.report()["exit_status"], project.report()["iterations"]) == (-signal.SIGTERM, 5)
