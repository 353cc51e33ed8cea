"""`gradscope memory` as a user runs it, under a real limit and on the stand-in device."""

import json
import shutil
import sys
from pathlib import Path

import pytest

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS and /proc")

# Each block saves 32 MiB, and all of them together more than the limit leaves.
LIMITED = """
    import resource
    import torch
    from torch import nn

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = (nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, 2)) for _ in range(12))
            self.blocks = nn.ModuleList(blocks)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    model = Deep()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in (4, 16384):
        print("a batch of", rows)
        optimizer.zero_grad()
        model(torch.randn(rows, 2)).square().mean().backward()
        optimizer.step()
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + 300 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    """
SAVING_LINE = 13


@on_linux
def test_trace_explains_a_crash_under_a_limit(project):
    project.write("train.py", LIMITED)
    result = project.trace("train.py")
    (finding,) = project.report()["findings"]
    assert (result.returncode, finding["code"], finding["cause"]["line"]) == (1, "out-of-memory", SAVING_LINE)
    assert "an allocation of 32 MiB failed" in finding["title"]
    assert "gradscope memory" in finding["help"]


@on_linux
def test_a_trial_that_runs_out_of_memory_gets_a_patch_that_fits(project):
    script = project.write("train.py", LIMITED)
    source = script.read_bytes()
    result = project.gradscope("memory", "--format", "json", "train.py")
    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout)
    assert (answer["out_of_memory"], answer["requested_bytes"], answer["phase"]) == (True, 32 * MIB, "forward")
    assert 150 * MIB < answer["peak_bytes"] < 320 * MIB
    assert (answer["lines"][0]["file"], answer["lines"][0]["line"]) == (str(script), SAVING_LINE)
    (patch,) = answer["patches"]
    assert "checkpoint(block, x, use_reentrant=False)" in patch["diff"]
    assert patch["checks"][0] == "the program no longer runs out of memory in 2 iterations"
    assert script.read_bytes() == source
    assert 'id="memory"' in (project.out / "report.html").read_text("utf-8")


def test_another_failure_is_shown_and_fails_the_command(project):
    project.write("train.py", "import torch\ntable = torch.zeros(512, 512)\nraise KeyError('no such split')")
    result = project.gradscope("memory", "train.py")
    assert result.returncode == 1
    assert result.stdout.startswith("memory: the peak is 1 MiB on the CPU")
    assert "the program failed or was killed" in result.stdout
    assert "KeyError: 'no such split'" in result.stderr
    assert "profiler" not in result.stderr


def test_a_program_without_tensors_gets_an_error(project):
    project.write("train.py", "print('nothing')")
    result = project.gradscope("memory", "--format", "json", "train.py")
    assert (result.returncode, result.stdout) == (1, "")
    assert "made no tensor" in result.stderr


@on_linux
@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in device is compiled with g++")
def test_an_accelerator_is_reported_in_place_of_the_host(project):
    from devices import stand_in

    stand_in.build()  # a trial would throw the library away
    project.write(
        "train.py",
        f"""
        import sys
        import torch
        sys.path.append({str(Path(__file__).parents[1])!r})
        from devices import stand_in

        stand_in.load()
        torch.standin.max_memory_reserved = lambda device: 20 * 2**20
        on_the_host = torch.zeros(32, 512, 512)
        weight = torch.nn.Parameter(torch.ones(512, 512, device=stand_in.NAME))
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            weight.tanh().exp().sum().backward()
            optimizer.step()
        """,
    )
    result = project.gradscope("memory", "--format", "json", "train.py")
    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout)
    assert (answer["device"], answer["phase"], answer["reserved_bytes"]) == ("standin:0", "backward", 20 * MIB)
    assert (answer["kinds"]["parameters"], answer["kinds"]["optimizer"]) == (MIB, MIB)
    assert 2 * MIB <= answer["kinds"]["activations"] < 5 * MIB
    assert answer["peak_bytes"] < 7 * MIB
    assert answer["notes"][0].startswith("the allocator reserved up to 20 MiB")
    assert "only tensors are counted" in answer["notes"][1]
