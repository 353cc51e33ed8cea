"""Runs the search on source text, tracing in this process instead of starting interpreters."""

import contextlib
import difflib
import io
import itertools
import linecache
import sys
import tempfile
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradscope.capture.options import TraceOptions
from gradscope.capture.tracer import Tracer
from gradscope.repair.search import Search
from gradscope.repair.workspace import Workspace
from gradscope.report.building import build_report
from gradscope.trial.result import Trial, read_losses

PREAMBLE = "import torch\nfrom torch import nn\n\n"


@dataclass
class Outcome:
    changes: list[str]  # the added and removed lines, with their signs
    messages: list[str]


class LimitReached(BaseException):
    """Ends a program as a trial's limit of iterations does."""


def stop_after(limit: int):
    steps = itertools.count(1)

    def hook(*_):
        if next(steps) >= limit:
            raise LimitReached

    return register_optimizer_step_post_hook(hook)


def run_user_code(source: bytes, path: Path) -> None:
    main = types.ModuleType("__main__")
    main.__file__ = str(path)
    original, sys.modules["__main__"] = sys.modules["__main__"], main
    try:
        exec(compile(source, str(path), "exec"), vars(main))
    finally:
        sys.modules["__main__"] = original


def trace(path: Path, overlay, limit: int = 1000, study=None) -> Trial:
    source = overlay.get(str(path)) or path.read_bytes()
    linecache.cache[str(path)] = (len(source), None, source.decode().splitlines(True), str(path))
    with contextlib.ExitStack() as stack:
        losses = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        torch.manual_seed(0)
        tracer, status, errors = Tracer(TraceOptions(loss_log=str(losses), study=study)), 0, ""
        tracer.attach()
        try:
            with stop_after(limit):
                run_user_code(source, path)
        except LimitReached as stop:
            stack.callback(stop.with_traceback, stop.__traceback__)  # keeps the program's variables until the snapshot
        except Exception as error:
            tracer.note_exception(error)
            status, errors = 1, repr(error)
        record = tracer.snapshot()
        tracer.detach()
        printed = tuple(output.getvalue().splitlines())
        return Trial(build_report([record], status), limit, overlay, read_losses(losses), errors, printed)


def repair(folder: Path, program: str) -> Outcome:
    """What `fix` makes of the program's first finding."""
    path = folder / "train.py"
    path.write_text(PREAMBLE + textwrap.dedent(program).lstrip("\n"))
    before, messages = trace(path, {}), []
    assert before.alarms, f"the program has no finding: {before.stderr}"
    search = Search(lambda overlay, limit: trace(path, overlay, limit), Workspace(), messages.append)
    found = search.repair(before.alarms[0], before)
    old = path.read_text().splitlines()
    new = found.trial.overlay[str(path)].decode().splitlines() if found else old
    lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
    changes = [line[0] + line[1:].strip() for line in lines if line[0] in "+-" and line[1:].strip()]
    return Outcome(changes, [f"{before.alarms[0].code}: {before.alarms[0].help}", *messages])
