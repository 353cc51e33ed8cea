"""Runs `gradscope memory` on source text, in this process, and measures the same text with torch's profiler."""

import gc
import textwrap
from dataclasses import dataclass
from itertools import accumulate

import torch
from repair.bench import run_user_code, trace
from torch.profiler import ProfilerActivity, profile

from gradscope.memory.advice import measure_savings
from gradscope.render.memory.answer import answer_data
from gradscope.render.memory.breakdown import Breakdown, measured_record

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn

def block(width=32):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width))
"""


@dataclass
class Measured:
    source: str
    breakdown: Breakdown
    messages: list[str]

    @property
    def answer(self):
        return answer_data(self.breakdown)

    def line(self, comment):
        """The entry for the line that ends in this comment."""
        texts = self.source.splitlines()
        (entry,) = (entry for entry in self.answer["lines"] if texts[entry["line"] - 1].endswith(f"# {comment}"))
        return entry

    def added(self, index=0):
        """The lines that a patch adds."""
        lines = self.answer["patches"][index]["diff"].splitlines()[2:]
        return [line[1:].strip() for line in lines if line.startswith("+")]


def write(folder, body):
    path = folder / "train.py"
    path.write_text(PRELUDE + textwrap.dedent(body).lstrip("\n"))
    return path


def measure(folder, body, patches=False):
    path, messages = write(folder, body), []

    def run(overlay):
        trial = trace(path, overlay, study="memory")
        assert trial.report.internal_errors == []
        return trial

    trial = run({})
    record = measured_record(trial.report)
    assert record.memory.failed or not trial.stderr, trial.stderr
    if patches:
        record.memory.savings = measure_savings(run, trial, record, messages.append)
    return Measured(path.read_text(), Breakdown(trial.report, record), messages)


def allocator_peak(folder, body):
    """The peak of the program without gradscope."""
    path = write(folder, body)
    gc.collect()  # an earlier test's tensors would be freed inside the measurement
    torch.manual_seed(0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run_user_code(path.read_bytes(), path)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
