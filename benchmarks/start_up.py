"""What start-up and the report add to a small script, against plain Python. Linux only.

The reporter loads beside the script, so it hardly shows on the wall clock if a core is free. If none is, all the CPU
time counts. Runs alternate, and each figure is a median.
"""

import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)
for step in range(20):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
"""
REFERENCE_SECONDS = 3.0  # results are also scaled to a machine on which the plain script takes this long
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(folder, *arguments):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    cpu, started = cpu_seconds(), time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, check=True)
    seconds = {"wall clock": time.perf_counter() - started, "CPU without the reporter": cpu_seconds() - cpu}
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return seconds | {"CPU in all": cpu_seconds() - cpu}


def main(pair_count):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # adopts the reporter, so that its time can be counted
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.py").write_text(SCRIPT)
        commands = ["small.py"], ["-m", "gradscope", "trace", "small.py"]
        run(folder, *commands[1])  # fills the caches
        pairs = [[run(folder, *command) for command in commands] for _ in range(pair_count)]
    for measure in pairs[0][0]:
        plain = statistics.median(before[measure] for before, _ in pairs)
        ratios = sorted(after[measure] / before[measure] for before, after in pairs)
        ratio = statistics.median(ratios)
        print(
            f"{measure}: plain {plain:.2f} s, traced {ratio:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}),"
            f" which adds {(ratio - 1) * REFERENCE_SECONDS:.2f} s to {REFERENCE_SECONDS:g} s"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
