"""Starts the reporter beside the program, and hands it the last record when the program has ended."""

from __future__ import annotations

import os
import select
import subprocess
import sys
from contextlib import suppress

from gradscope.record.model import Record
from gradscope.record.store import encode
from gradscope.run.plan import ENTRY, PASSED, REQUEST_HEADER, Plan
from gradscope.run.terminal import Terminal

GATE_FAILED = 3


class ReporterLink:
    """The reporter is a process of its own, so nothing that the program does to this one can disturb the report."""

    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self._plan = plan
        self._terminal = terminal
        self._command = [sys.executable, ENTRY, "report"]
        self._environment = plan.environment(os.environ)
        self._waiting: _Pipes | None = None

    def start_early(self) -> None:
        """It then loads while the program does, and logs findings while the program runs."""
        with suppress(OSError):  # `report` tries again, and says why it cannot
            self._waiting = self._start()

    def report(self, record: Record, status: int, told_unsaved: bool) -> int:
        data = encode(record)  # sent through a pipe, since the folder's disk may be full
        request = REQUEST_HEADER.pack(len(data), told_unsaved) + data
        try:
            answer = b""
            if self._waiting is not None and self._waiting.are_usable():
                answer = self._waiting.ask(request)
            if not answer:
                answer = self._start().ask(request)
            if not answer:
                raise ChildProcessError("the reporter ended early")
        except (OSError, KeyboardInterrupt) as error:
            self._terminal.say(f"the report was not finished ({error!r}); try `gradscope report {self._plan.out}`")
        if status == 0 and self._plan.fail_on and answer != PASSED:
            return GATE_FAILED
        return status

    def _start(self) -> _Pipes:
        their_input, requests = os.pipe()
        answers, their_output = os.pipe()
        try:
            process = subprocess.Popen(
                self._command,
                stdin=their_input,
                stdout=their_output,
                stderr=self._terminal.descriptor,
                cwd=self._plan.directory if os.path.isdir(self._plan.directory) else None,
                env=self._environment,
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        if os.name == "posix":
            process.wait()  # it forks and ends at once, so the program has no child that it did not start
        return _Pipes(requests, answers)


class _Pipes:
    def __init__(self, requests: int, answers: int) -> None:
        self._requests = requests
        self._answers = answers
        self._inodes = self._current_inodes()

    def are_usable(self) -> bool:
        """The program may have closed them and reused their numbers, or killed the reporter."""
        try:
            if self._current_inodes() != self._inodes:
                return False
            return os.name != "posix" or not select.select([self._answers], [], [], 0)[0]
        except (OSError, ValueError):
            return False

    def ask(self, request: bytes) -> bytes:
        """The answer is empty if the reporter has died."""
        unsent = memoryview(request)
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[os.write(self._requests, unsent) :]
        return os.read(self._answers, len(PASSED))

    def _current_inodes(self) -> list[int]:
        return [os.fstat(descriptor).st_ino for descriptor in (self._requests, self._answers)]
