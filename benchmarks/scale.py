"""What gradscope adds to plain Python in time, memory and output, as runs get longer and graphs larger."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEAD = """
import resource, sys, time, torch
torch.set_num_threads(1)
size = int(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
started = time.perf_counter()
"""
TAIL = "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"
LOOP = """
total = 0
for step in range(size):
    loss = model(torch.randn(1 + step % 97, 8)).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    total += loss{}
"""
CHAIN = """
value = model[2].bias
for _ in range(size):
    value = value.sin()
value.backward()
"""
PROGRAMS = {
    "start-up": (LOOP.format(".item()"), (10,)),
    "iterations": (LOOP.format(".item()"), (2_000, 20_000)),
    "leak": (LOOP.format(""), (2_000, 20_000)),
    "nodes": (CHAIN, (10_000, 100_000, 1_000_000)),
}
START_UP_RUNS = 7


def run(folder, *arguments):
    """Seconds in all, seconds in the script's own work, and peak megabytes at the end of that work."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, *map(float, done.stdout.split())


def measure(name, folder):
    body, sizes = PROGRAMS[name]
    Path(folder, "program.py").write_text(HEAD + body + TAIL)
    for size in sizes:
        script = "program.py", str(size)
        pairs = [
            (run(folder, *script), run(folder, "-m", "gradscope", "trace", *script))
            for _ in range(START_UP_RUNS if name == "start-up" else 1)
        ]
        plain, traced = sorted(pairs, key=lambda pair: pair[1][0] - pair[0][0])[len(pairs) // 2]
        output = sum(file.stat().st_size for file in Path(folder, "gradscope-out").iterdir())
        print(
            f"{name} {size:,}: work {plain[1]:.2f} s -> {traced[1]:.2f} s, whole command +{traced[0] - plain[0]:.2f} s,"
            f" memory +{traced[2] - plain[2]:.0f} MB, output {output / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    for program in sys.argv[1:] or PROGRAMS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(program, scratch)
