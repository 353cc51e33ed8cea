"""Ends all the ranks of a job when one of them meets `--stop-on`, with no collective.

The rank that stops writes a file to the output folder, which the others poll. One that waits in a collective never
reaches the end of its iteration, so its polling thread writes its record and exits for it. All leave at the same
time, so that none fails on a closed connection.
"""

from __future__ import annotations

import _thread
import inspect
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gradscope.run.plan import Plan

_POLL_SECONDS = 0.2
_SECONDS_TO_END_ITERATION = 1.0
_SECONDS_TO_LEAVE = 3.0  # after the request


class JobStop:
    def __init__(self, plan: Plan, conclude: Callable[[], int]) -> None:
        """`conclude` writes this process's last record from any thread, and gives its exit status."""
        # The machines of one job have different run ids, and the same rendezvous.
        job = os.getenv("MASTER_ADDR", "") + os.getenv("MASTER_PORT", plan.run_id)
        self._path = Path(plan.out, f".gradscope-stop-{zlib.crc32(job.encode(errors='replace')):08x}")
        self._started = plan.started
        self._conclude = conclude
        self._ending = _thread.allocate_lock()  # taken by whichever thread ends the process
        self._is_polling = False
        self.requested_at: float | None = None

    def listen(self) -> None:
        """Call this once the process is known to be a rank."""
        if not self._is_polling:
            self._is_polling = True
            _thread.start_new_thread(self._poll, ())  # unknown to `threading.enumerate`

    def stop(self) -> None:
        """Ask the other ranks to stop, unless one has asked already, and wait until it is time to leave."""
        if not self._is_polling:
            return
        self.leave_to_main_thread()
        if self.requested_at is None:
            self.requested_at = time.time()
            with suppress(OSError):
                self._path.touch()
        self._wait_to_leave()
        with suppress(OSError):
            self._path.unlink()

    def leave_to_main_thread(self) -> None:
        """Keep the polling thread from ending the process. If it is doing so already, this never returns."""
        if self._is_polling and self._ending.acquire():
            self._is_polling = False

    def _poll(self) -> None:
        while self.requested_at is None and self._is_polling:
            time.sleep(_POLL_SECONDS)
            with suppress(OSError):
                if (written := self._path.stat().st_mtime) >= self._started:
                    self.requested_at = written
        time.sleep(_SECONDS_TO_END_ITERATION)
        if self._ending.acquire(blocking=False):
            self._exit()

    def _exit(self) -> None:
        status = 1
        try:
            status = self._conclude()
            sys.stdout.flush()
            self._wait_to_leave()
        finally:
            inspect.unwrap(os._exit)(status)  # gradscope's own wrapper would conclude again

    def _wait_to_leave(self) -> None:
        assert self.requested_at is not None
        remaining = self.requested_at + _SECONDS_TO_LEAVE - time.time()
        time.sleep(min(max(remaining, 0), _SECONDS_TO_LEAVE))  # another machine's clock may be off
