"""Starts each trial in a fresh interpreter, and clears up after it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gradscope.errors import GradscopeError
from gradscope.record.runs import latest_run
from gradscope.render.wording import printable
from gradscope.report.building import build_report
from gradscope.report.settings import Settings
from gradscope.run.plan import Plan
from gradscope.run.start import interpreter_command
from gradscope.trial import layout
from gradscope.trial.folders import withdraw_folders
from gradscope.trial.result import Overlay, Trial, read_losses

NOTICE = (
    "What it writes through Python's file functions and torch goes to a scratch folder."
    " That does not cover the network, other programs, or most libraries that write from native code."
)
"""For a command to show, after a sentence about the program, before the first trial."""

_LEAST_PATIENCE_SECONDS = 300.0
_PATIENCE_IN_FIRST_TRIALS = 5
_STDERR_BYTES = 4000
_STDOUT_LINES = 5000


@contextmanager
def trial_runner(command: tuple[str, ...], settings: Settings) -> Iterator[TrialRunner]:
    """A runner for `python *command`, whose scratch folder is removed however the block ends."""
    with (
        _signals_as_exceptions(),
        tempfile.TemporaryDirectory(prefix="gradscope-", ignore_cleanup_errors=True) as scratch,
    ):
        yield TrialRunner(command, settings, Path(scratch))


class TrialRunner:
    def __init__(self, command: tuple[str, ...], settings: Settings, scratch: Path) -> None:
        self._command = command
        self._settings = settings
        self._scratch = scratch.resolve()
        self._count = 0
        self._patience: float | None = None  # the user's own program may take as long as it likes

    def run(self, overlay: Overlay, max_iterations: int, **plan_fields: Any) -> Trial:
        """Trace the program with `overlay` laid over its files. `plan_fields` are further fields of its `Plan`."""
        folder = self._new_folder(overlay)
        plan = Plan(
            run_id=os.urandom(6).hex(),
            started=time.time(),
            command=self._command,
            directory=os.getcwd(),
            out=str(folder / "out"),
            max_iterations=max_iterations,
            ignore=self._settings.ignore,
            include=self._settings.include,
            loss_log=layout.losses_folder(str(folder)),
            **plan_fields,
        )
        try:
            status = self._execute(plan, folder)
            if self._patience is None:
                seconds = time.time() - plan.started
                self._patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_FIRST_TRIALS * seconds)
            return _collect(folder, status, overlay, max_iterations)
        finally:
            for message in withdraw_folders(str(folder)):
                print(printable(f"gradscope: {message}"), file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)  # it may hold checkpoints

    def _new_folder(self, overlay: Overlay) -> Path:
        self._count += 1
        folder = self._scratch / str(self._count)
        os.makedirs(layout.losses_folder(str(folder)))
        for file, content in overlay.items():
            copy = Path(layout.shadow_path(str(folder), os.path.realpath(file)))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return folder

    def _execute(self, plan: Plan, folder: Path) -> int | None:
        """The exit status, or None if the program made no backward call for too long."""
        with (folder / "stderr").open("wb") as stderr, (folder / "stdout").open("wb") as stdout:
            process = subprocess.Popen(
                interpreter_command("gradscope.trial.program"),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=plan.environment(self._environment(folder)),
                start_new_session=True,
            )
        losses = Path(layout.losses_folder(str(folder)))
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

    def _environment(self, folder: Path) -> dict[str, str]:
        # Compilers and native loaders must find these files where Python put them. Later trials reuse the caches.
        temporary = self._scratch / "tmp"
        temporary.mkdir(exist_ok=True)
        caches = {name: str(temporary / name.lower()) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        # The profiler that measures memory would write each of its starts and stops among the program's errors.
        defaults = {"PYTHONHASHSEED": "0", "KINETO_LOG_LEVEL": "6"}
        return {**defaults, **os.environ, layout.VARIABLE: str(folder), "TMPDIR": str(temporary), **caches}


def _collect(folder: Path, status: int | None, overlay: Overlay, max_iterations: int) -> Trial:
    stderr = _tail(folder / "stderr")
    try:
        records = latest_run(folder / "out")
    except GradscopeError:
        raise GradscopeError(f"the program could not be traced:\n{stderr}", 1) from None
    with (folder / "stdout").open(encoding="utf-8", errors="replace") as file:
        stdout = tuple(deque(file, _STDOUT_LINES))
    return Trial(
        report=build_report(records, status),
        max_iterations=max_iterations,
        overlay=overlay,
        losses=read_losses(Path(layout.losses_folder(str(folder)))),
        stderr=stderr,
        stdout=stdout,
        stalled=status is None,
        records=tuple(records),
    )


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """A signal that ends gradscope must still end the running trial, and remove what it made."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _end_with_children(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _STDERR_BYTES))
        return file.read().decode(errors="replace").rstrip()
