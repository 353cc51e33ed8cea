"""Runs small programs under a tracer, in this process."""

import contextlib
import gc
import io
import itertools
import linecache
import re
import sys
import textwrap
import types
from dataclasses import dataclass

import torch

from gradscope.capture.options import TraceOptions
from gradscope.capture.tracer import Tracer
from gradscope.diagnose import diagnose
from gradscope.findings import Report

PRELUDE = """\
import copy
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))
def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.05)
x, y = torch.randn(6, 4), torch.randn(6, 1)
"""
_numbers = itertools.count()


@dataclass
class Run:
    source: str
    output: str
    error: BaseException | None
    report: Report | None

    @property
    def record(self):
        return self.report.records[0]

    @property
    def alarms(self):
        return self.report.alarms

    def line(self, place):
        return self.source.splitlines()[place.line - 1]


def run_user_code(code, namespace):
    exec(code, namespace)


def run(body, traced=True, prelude=PRELUDE, options=None, faults=0):
    source = prelude + textwrap.dedent(body).lstrip("\n")
    module = types.ModuleType(f"program_{next(_numbers)}")
    name = f"<{module.__name__}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    sys.modules[module.__name__] = module
    tracer, output, error = Tracer(options or TraceOptions()), io.StringIO(), None
    if traced:
        tracer.attach()
    try:
        with contextlib.redirect_stdout(output):
            run_user_code(compile(source, name, "exec"), vars(module))
    except Exception as raised:
        error = raised
        if traced:
            tracer.note_exception(raised)
    finally:
        record = tracer.snapshot() if traced else None
        tracer.detach()
        torch.set_grad_enabled(True)
        torch.set_anomaly_enabled(False)
        gc.enable()
        del sys.modules[module.__name__]
    if record is None:
        return Run(source, output.getvalue(), error, None)
    record.process.exit_status = int(error is not None)
    report = diagnose([record], record.process.exit_status)
    assert len(report.internal_errors) == faults, report.internal_errors
    return Run(source, output.getvalue(), error, report)


def has_name(finding, name):
    """Whether it is one of the finding's names, or whole parts of one: `rows` of `self.rows`, but not `row`."""
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", given) for given in finding.names)


def assert_explained(result, code, name="", advice=""):
    """The only alarm has this code, and blames the line whose comment ends in `cause`."""
    assert [finding.code for finding in result.alarms] == [code], (result.error, result.report.findings)
    finding = result.alarms[0]
    assert result.line(finding.cause).endswith("cause"), (result.line(finding.cause), finding.title)
    assert not name or has_name(finding, name), finding.names
    assert finding.help
    assert advice in finding.help
    return finding


def assert_quiet(result):
    assert result.error is None
    assert result.report.nodes
    assert not result.alarms, [(finding.code, finding.title) for finding in result.alarms]


def programs(table):
    """Split a text of programs, each under a line `=== title | code | a name | a part of the advice`."""
    import pytest

    cases = []
    for part in textwrap.dedent(table).split("=== ")[1:]:
        header, _, body = part.partition("\n")
        title, *expected = (field.strip() for field in header.split("|"))
        cases.append(pytest.param(body, expected, id=title))
    return cases
