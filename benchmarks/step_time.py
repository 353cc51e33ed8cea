"""Step time under anomaly mode and under gradscope, as ratios to plain Python.

The processes of one workload stay alive and take turns, so that a noisy machine slows them alike.
A second plain process shows the noise that is left. With `--sample`, the run is long enough to go quiet and to wake
three times, and its total time counts, since a median would leave out the observed iterations.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = str(Path(__file__).resolve().with_name("workloads.py"))
STEPS_AND_ROUNDS = {"tiny_operations": (10, 20), "recurrent": (10, 20), "convolutional": (2, 20), "distilgpt2": (1, 12)}
WARM_UP_STEPS = 4
SAMPLED_STEPS = 40, 400  # before the measurement, and in it


def seconds_for(process, steps):
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def take_turns(commands, folder, warm_up, steps, rounds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    running = {
        label: subprocess.Popen([sys.executable, *args], cwd=folder, **pipes) for label, args in commands.items()
    }
    for process in running.values():
        seconds_for(process, warm_up)
    turns = [{label: seconds_for(process, steps) for label, process in running.items()} for _ in range(rounds)]
    for process in running.values():
        process.communicate()
    return turns


def measure_sampled(name, folder):
    commands = {"plain": [WORKLOADS, name], "sampled": ["-m", "gradscope", "trace", "--sample", WORKLOADS, name]}
    warm_up, measured = SAMPLED_STEPS
    steps = STEPS_AND_ROUNDS[name][0]
    turns = take_turns(commands, folder, warm_up, steps, measured // steps)
    print(f"{name}: --sample {sum(turn['sampled'] for turn in turns) / sum(turn['plain'] for turn in turns):.2f}x")


def measure(name, folder):
    commands = {
        "plain": [WORKLOADS, name],
        "plain again": [WORKLOADS, name],
        "anomaly mode": [WORKLOADS, name, "anomaly"],
        "gradscope": ["-m", "gradscope", "trace", WORKLOADS, name],
    }
    steps, rounds = STEPS_AND_ROUNDS[name]
    turns = take_turns(commands, folder, WARM_UP_STEPS, steps, rounds)
    ratios = {label: statistics.median(turn[label] / turn["plain"] for turn in turns) for label in list(commands)[1:]}
    step = statistics.median(turn["plain"] for turn in turns) / steps
    print(f"{name}: plain {step * 1000:.0f} ms;", ", ".join(f"{label} {ratio:.2f}x" for label, ratio in ratios.items()))


if __name__ == "__main__":
    method = measure_sampled if "--sample" in sys.argv else measure
    for workload in [name for name in sys.argv[1:] if name != "--sample"] or STEPS_AND_ROUNDS:
        with tempfile.TemporaryDirectory() as scratch:
            method(workload, scratch)
