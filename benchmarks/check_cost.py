"""check_cost.py [DEPTH ...]: what the experiments of `gradscope check` add, in plain steps and in peak memory.

It exits 1 if they take more than 30 steps or twice the memory. Times are processor times.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from gradscope.report.settings import settings_for
from gradscope.trial.runner import trial_runner

PROGRAM = str(Path(__file__).resolve().with_name("language_model.py"))
DEPTHS = (2, 12)
MASKS = {"causal": 0, "off by one": 1}
MOST_STEPS, MOST_MEMORY = 30, 2
ITERATIONS = 30


def measure(depth, mask):
    """Print one row, and tell whether it is within the bounds."""
    command = (PROGRAM, str(depth), str(MASKS[mask]))
    plain = json.loads(subprocess.check_output([sys.executable, *command]))
    with trial_runner(command, settings_for(command)) as runner:
        trial = runner.run({}, ITERATIONS, study="check")
    checked = json.loads(trial.stdout[-1])
    step = statistics.median(plain["seconds"])
    added_steps = (sum(checked["seconds"]) - sum(plain["seconds"])) / step
    memory = checked["bytes"] / plain["bytes"]
    statuses = ", ".join(f"{check.name} {check.status}" for check in trial.report.checks)
    print(
        f"{depth} layers, {plain['parameters']:,} parameters, {mask}: a step takes {step * 1000:.0f} ms;"
        f" check adds {added_steps:.1f} steps, and its peak is {memory:.2f}x of {plain['bytes'] / 2**20:.0f} MiB"
        f"\n  {statuses}",
        flush=True,
    )
    return added_steps <= MOST_STEPS and memory <= MOST_MEMORY


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = (
        "65536"  # glibc then returns freed tensors, so the resident size follows them
    )
    results = [measure(int(depth), mask) for depth in sys.argv[1:] or DEPTHS for mask in MASKS]
    sys.exit(not all(results))
