"""Notices the beginnings and ends of processes that `atexit` misses: forks, multiprocessing and `os._exit`."""

from __future__ import annotations

import os
import sys
from functools import partial, wraps
from typing import Any, NoReturn, Protocol

from gradscope.process.imports import when_imported
from gradscope.process.tracebacks import hide_own_frames

_DATA_LOADER_WORKER = "torch.utils.data._utils.worker"


class Listener(Protocol):
    def begin(self) -> None:
        """The user's code is about to run in this process."""

    def forked(self) -> None:
        """This process is a new copy, and what it observed so far belongs to its parent."""

    def stand_down(self) -> None:
        """This process only loads data."""

    def note_ending(self, error: BaseException) -> None: ...

    def finish(self, status: int) -> int: ...


def follow_processes(listener: Listener) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(_after_fork, listener))
    when_imported("multiprocessing.process", partial(_follow_multiprocessing, listener))
    _follow_hard_exit(listener)


def _after_fork(listener: Listener) -> None:
    listener.forked()
    caller = sys._getframe().f_back
    # multiprocessing has yet to say what the process is for, and subprocess is about to replace it.
    if caller and caller.f_globals.get("__name__", "").partition(".")[0] not in ("multiprocessing", "subprocess"):
        listener.begin()


def _follow_multiprocessing(listener: Listener) -> None:
    process_type = sys.modules["multiprocessing.process"].BaseProcess
    bootstrap = process_type._bootstrap

    @wraps(bootstrap)
    def observed_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(process, "_target", None), "__module__", None) == _DATA_LOADER_WORKER:
            listener.stand_down()
            return bootstrap(process, *args, **kwargs)
        run = process.run

        def run_user_code() -> None:
            del process.run
            listener.begin()
            try:
                run()
            except BaseException as error:
                listener.note_ending(error)
                hide_own_frames(error)
                raise

        process.run = run_user_code
        status = bootstrap(process, *args, **kwargs)
        listener.finish(status)
        return status

    process_type._bootstrap = observed_bootstrap


def _follow_hard_exit(listener: Listener) -> None:
    hard_exit = os._exit

    @wraps(hard_exit)
    def observed_exit(status: int) -> NoReturn:
        try:
            status = listener.finish(status)
        finally:
            hard_exit(status)

    observed_exit.__module__ = "os"  # where pickle will find it
    os._exit = observed_exit
