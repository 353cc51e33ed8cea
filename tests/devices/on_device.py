"""The measurements that need the stand-in device. `python -m devices.on_device` prints them all as JSON."""

import importlib
import json
import re
import sys
import warnings
from itertools import pairwise
from pathlib import Path

import torch
from programs import programs, run

from devices import stand_in
from gradscope.capture.options import TraceOptions

# The device has no kernels for these, and some would crash it.
NOT_ON_DEVICE = ("torch.compile", "sparse", "complex", "cfloat", "fft", "LSTM", "GRU", "Generator", "Thread", "jit.")
DEVICES = ("cpu", stand_in.NAME)

STEPS = """
blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()) for _ in range(32))
blocks[:{frozen}].requires_grad_(False)
opt = torch.optim.SGD(blocks.parameters(), lr=0.001, momentum=0.9)
for step in range(20):
    print(torch.count_host_reads())
    h = (x / x.std()).requires_grad_({reentrant})
    for block in blocks:
        h = h + (checkpoint(block, h, use_reentrant=True) if {reentrant} else block(h))
        h = h * h.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    opt.zero_grad(); F.mse_loss(h[:, :1] * {factor}, y).backward()
    for p in blocks.parameters() if {by_hand} else ():
        p.grad.mul_(0.5)
    opt.step()
print(torch.count_host_reads())
"""
PLAIN = {"frozen": 0, "reentrant": False, "by_hand": False, "factor": 1}
LOOPS = {
    "plain": {},
    "frozen weights": {"frozen": 30},
    "reentrant checkpoints": {"reentrant": True},
    "gradients scaled by hand": {"by_hand": True},
    "a NaN loss": {"factor": "(float('nan') if step == 11 else 1)"},
    "a NaN gradient": {"factor": "(h[:, 1:2].square() * (step != 11)).sqrt()"},
}


def table_programs():
    for path in sorted(Path(__file__).parents[1].glob("rules/test_*.py")):
        sys.path.insert(0, str(path.parent))
        for name, table in vars(importlib.import_module(path.stem)).items():
            if name.isupper() and isinstance(table, str) and table.lstrip().startswith("=== "):
                for program in programs(table):
                    yield f"{path.stem}: {program.id}", program.values[0]


def run_on(device, body, traced=True):
    with torch.device(device):
        return run(body, traced)


def without_file(text):
    return re.sub(r"<program_\d+>", "", text)


def outcome(result):
    findings = [
        [
            finding.severity,
            finding.code,
            finding.cause and finding.cause.line,
            without_file(finding.title),
            without_file(finding.help),
        ]
        for finding in result.report.findings
    ]
    labels = [finding.cause.label for finding in result.report.findings if finding.code == "nonfinite"]
    return {"error": type(result.error).__name__, "findings": findings, "labels": labels}


def compare_tables():
    """For each program of the rule tables, its outcomes on the CPU and on the device."""
    outcomes = {}
    for title, body in table_programs():
        if any(word in body for word in NOT_ON_DEVICE):
            continue
        on_cpu, on_device = outcome(run_on("cpu", body)), outcome(run_on(stand_in.NAME, body))
        if on_cpu["error"] != on_device["error"]:
            untraced = run_on(stand_in.NAME, body, traced=False)
            if type(untraced.error).__name__ == on_device["error"]:
                continue  # torch itself treats the program in another way here
        outcomes[title] = [on_cpu, on_device]
    return outcomes


def reads_by_step(options):
    result = run_on(stand_in.NAME, STEPS.format(**PLAIN | options))
    assert result.error is None, result.error
    return [after - before for before, after in pairwise(map(int, result.output.split()))]


def with_refused_reads(library):
    library.set_answer(stand_in.REFUSE)
    try:
        result = run_on(stand_in.NAME, STEPS.format(**PLAIN | {"by_hand": True}))
    finally:
        library.set_answer(stand_in.READ)
    return {**outcome(result), "limits": [gap.message for gap in result.record.gaps if gap.message]}


def compare_checks():
    """For each program that `check` is tested on, its closing table on the CPU and on the device."""
    tables = {}
    for name in ("test_causality", "test_batch_mixing", "test_custom_functions"):
        module = importlib.import_module(f"experiments.{name}")
        for table in vars(module).values():
            if isinstance(table, str) and table.lstrip().startswith("=== "):
                for program in programs(table):
                    if not any(word in program.values[0] for word in (*NOT_ON_DEVICE, "numpy")):
                        source = module.SETUP + program.values[0]
                        if runs_untraced(source):
                            tables[program.id] = [statuses_on(device, source) for device in DEVICES]
    return tables


def runs_untraced(source):
    """Some of torch's own functions fail on a device that gives its results other strides."""
    with torch.device(stand_in.NAME):
        return run(source, traced=False, prelude="").error is None


def statuses_on(device, source):
    with torch.device(device):
        result = run(source, prelude="", options=TraceOptions(study="check"))
    return [repr(result.error), *(f"{check.name}: {check.status}" for check in result.report.checks)]


def main():
    warnings.simplefilter("ignore")
    library = stand_in.load()
    torch.count_host_reads = library.count_host_reads
    measured = {
        "reads": {name: reads_by_step(options) for name, options in LOOPS.items()},
        "refused": with_refused_reads(library),
        "tables": compare_tables(),
        "checks": compare_checks(),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
