"""A tracer as every interface needs it: usable before torch is imported, and unable to raise into the program."""

from __future__ import annotations

import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, ClassVar

from gradscope import __version__
from gradscope.capture.options import TraceOptions
from gradscope.process.shadowing import own_imports
from gradscope.process.tracebacks import print_if_debugging
from gradscope.record.model import Record

if TYPE_CHECKING:
    from gradscope.capture.tracer import Tracer


class TracerHandle:
    current: ClassVar[TracerHandle | None] = None

    def __init__(self, options: TraceOptions, on_backward: Callable[[], None] | None = None) -> None:
        self.process_id = os.getpid()
        self._options = options
        self.iteration_listeners: list[Callable[[int], None]] = []  # what they raise reaches the program
        self._on_backward = on_backward
        self._tracer: Tracer | None = None
        self._internal_errors: list[str] = []
        self._shown_names: dict[str, str] = {}

    @property
    def fact_count(self) -> int:
        return self._tracer.fact_count if self._tracer else 0

    @property
    def nodes(self) -> int:
        return self._tracer.nodes if self._tracer else 0

    @property
    def live_nodes(self) -> int:
        return self._tracer.live_nodes if self._tracer else 0

    @property
    def limits(self) -> list[str]:
        return self._tracer.limits if self._tracer else []

    def attach(self) -> None:
        """Call this once the program has imported torch."""
        with self.containing_errors():
            with own_imports():
                from gradscope.capture.tracer import Tracer

            self._tracer = Tracer(self._options, self._on_iteration, self._on_backward)
            self._tracer.attach()
            for filename, shown in self._shown_names.items():
                self._tracer.rename_source(filename, shown)

    def detach(self) -> None:
        TracerHandle.current = None
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.detach()

    def abandon(self) -> None:
        TracerHandle.current = None
        tracer, self._tracer = self._tracer, None
        if tracer:
            with self.containing_errors():
                tracer.detach()

    def step(self) -> None:
        if self._tracer:
            with self.containing_errors():
                self._tracer.step()

    def is_user_frame(self, frame: FrameType) -> bool:
        return self._tracer is not None and self._tracer.is_user_frame(frame)

    def user_frames(self, innermost: FrameType) -> list[FrameType]:
        """Outermost first."""
        return [frame for frame, _ in traceback.walk_stack(innermost) if self.is_user_frame(frame)][::-1]

    def looking_away(self) -> AbstractContextManager[None]:
        """What is done with torch in this block is not the program's work, and is not recorded."""
        return self._tracer.looking_away() if self._tracer else nullcontext()

    def rename_source(self, filename: str, shown: str) -> None:
        self._shown_names[filename] = shown
        if self._tracer:
            self._tracer.rename_source(filename, shown)

    def note_ending(self, error: BaseException) -> None:
        # `except Exception: sys.exit(1)`, as in torch.multiprocessing.spawn, ends a program with the caught error.
        if isinstance(error, SystemExit) and error.code and error.__context__ is not None:
            error = error.__context__
        if self._tracer:
            with self.containing_errors():
                self._tracer.note_exception(error)

    def snapshot(self, may_wait: bool = True) -> Record:
        record = Record()
        if self._tracer:
            with self.containing_errors():
                record = self._tracer.snapshot() if may_wait else self._tracer.snapshot_without_waiting()
        with self.containing_errors():
            record.process.missing_packages = tuple(name for name in self._options.include if not _can_import(name))
        # A rank that fails before it has a process group is known only by what torchrun told it.
        if record.process.rank is None and "TORCHELASTIC_RUN_ID" in os.environ and os.getenv("RANK", "").isdecimal():
            record.process.rank = int(os.environ["RANK"])
        record.internal_errors = [*record.internal_errors, *self._internal_errors]
        record.process.versions.update(gradscope=__version__, python=platform.python_version(), platform=sys.platform)
        return record

    def _on_iteration(self, iteration: int) -> None:
        for listener in self.iteration_listeners:
            listener(iteration)

    @contextmanager
    def containing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print_if_debugging(error)
            place = traceback.extract_tb(error.__traceback__)[-1]
            description = f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"
            if description not in self._internal_errors:
                self._internal_errors.append(description)


def step() -> None:
    """Cut the end of an iteration by hand. It does nothing when nothing is tracing."""
    if TracerHandle.current is not None:
        TracerHandle.current.step()


def _can_import(package: str) -> bool:
    """Asked late, since a script may extend `sys.path`. It imports nothing, so it stops at the first unloaded part."""
    parts = package.replace("-", "_").split(".")
    names = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    unloaded = next((name for name in names if name not in sys.modules), None)
    try:
        return unloaded is None or find_spec(unloaded) is not None
    except (ImportError, ValueError):
        return False
