"""Runs the program under the tracer, with patched files laid over the real ones."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.findings import Finding, Report
from gradscope.record.runs import latest_run
from gradscope.report.building import build_report
from gradscope.report.settings import Settings
from gradscope.run.plan import Plan
from gradscope.trial import layout

Overlay = Mapping[str, bytes]
"""The patched files, by the paths that the record gives them."""

_ENTRY = Path(__file__).with_name("startup") / "enter.py"
_LEAST_PATIENCE_SECONDS = 300.0
_PATIENCE_IN_FIRST_RUNS = 5
_TAIL_BYTES = 4000
_MOST_LINES = 5000


@dataclass(frozen=True)
class Run:
    report: Report
    limit: int  # of iterations
    overlay: Overlay = field(default_factory=dict)
    losses: Mapping[str, list[tuple[int, float]]] = field(default_factory=dict)  # by rank: iteration and loss
    errors: str = ""  # the end of its stderr
    stalled: bool = False
    printed: tuple[str, ...] = ()  # the last lines of its stdout

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.report.findings if finding.severity != "note"]

    @property
    def is_whole(self) -> bool:
        """Whether the program came to an end by itself."""
        return self.report.iterations < self.limit


class Trials:
    def __init__(self, command: tuple[str, ...], settings: Settings, scratch: Path) -> None:
        self._command = command
        self._settings = settings
        self._scratch = scratch.resolve()
        self._count = 0
        self._patience: float | None = None  # the user's own program may take as long as it likes

    def run(self, overlay: Overlay, limit: int) -> Run:
        self._count += 1
        folder = self._scratch / str(self._count)
        losses = Path(layout.losses_folder(str(folder)))
        losses.mkdir(parents=True)
        for file, content in overlay.items():
            copy = Path(layout.shadow_path(str(folder), os.path.realpath(file)))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        started = time.monotonic()
        status = self._execute(folder, limit, losses)
        if self._patience is None:
            self._patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_FIRST_RUNS * (time.monotonic() - started))
        errors = _tail(folder / "stderr")
        try:
            records = latest_run(folder / "out")
        except GradscopeError:
            raise GradscopeError(f"the program could not be traced:\n{errors}", 1) from None
        noted = read_losses(losses)
        with (folder / "stdout").open(encoding="utf-8", errors="replace") as output:
            printed = tuple(deque(output, _MOST_LINES))
        shutil.rmtree(folder, ignore_errors=True)  # it may hold checkpoints
        return Run(build_report(records, status), limit, overlay, noted, errors, status is None, printed)

    def _execute(self, folder: Path, limit: int, losses: Path) -> int | None:
        """The exit status, or None if it made no backward call for too long."""
        with (folder / "stderr").open("wb") as errors, (folder / "stdout").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, str(_ENTRY)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=self._environment(folder, limit),
                start_new_session=True,
            )
        try:
            progress = 0
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(self._patience)
                before, progress = progress, sum(path.stat().st_size for path in losses.iterdir())
                if progress == before:
                    return None
        finally:
            _end_with_children(process)

    def _environment(self, folder: Path, limit: int) -> dict[str, str]:
        plan = Plan(
            run_id=os.urandom(6).hex(),
            started=time.time(),
            command=self._command,
            directory=os.getcwd(),
            out=str(folder / "out"),
            max_iterations=limit,
            ignore=self._settings.ignore,
            include=self._settings.include,
        )
        # Compilers and native loaders must find these files where Python put them. Later trials reuse the caches.
        temporary = self._scratch / "tmp"
        temporary.mkdir(exist_ok=True)
        caches = {name: str(temporary / name.lower()) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        ours = {layout.VARIABLE: str(folder), "TMPDIR": str(temporary), **caches}
        return plan.environment({"PYTHONHASHSEED": "0", **os.environ, **ours})


def read_losses(folder: Path) -> dict[str, list[tuple[int, float]]]:
    losses = {}
    for path in folder.iterdir():
        rows = (line.split() for line in path.read_text("ascii").split("\n")[:-1])  # a kill may cut the last line
        losses[path.name] = [(int(iteration), float(loss)) for iteration, loss in rows]
    return losses


def _end_with_children(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").rstrip()
