"""Keeps anomaly mode on and has it stamp each node, while the script sees and gets the setting that it asked for."""

from __future__ import annotations

import functools
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback

from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.loop import Loop
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended, suspension
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.tracebacks import is_own

_set_anomaly = torch.set_anomaly_enabled
_ANOMALY_WARNING = ("ignore", re.compile("(Error detected in |\\s*Previous calculation was induced)"), Warning, None, 0)
_ANOMALY_HINT = re.compile(r"Hint: the backtrace further above.*?Good luck!", re.DOTALL)


class Stamper:
    def __init__(self, context: Context, clock: Clock, sites: CallSites, loop: Loop, mode_stack: ModeStack) -> None:
        self._context = context
        self._clock = clock
        self._sites = sites
        self._loop = loop
        self._mode_stack = mode_stack
        self._script_wants_nan_check = torch.is_anomaly_check_nan_enabled()
        self._pauses = 0
        self._is_installed = False

    def install(self, patches: Patches) -> None:
        context = self._context
        if not patches.wrap(torch.fx.traceback, "format_stack", self._stamp_maker, "nodes have no source lines"):
            return
        loss = "a script can switch the stamps off"
        patches.wrap(torch, "set_anomaly_enabled", self._setter, loss)
        patches.wrap(torch, "is_anomaly_enabled", self._getter, loss)
        patches.wrap(torch, "is_anomaly_check_nan_enabled", lambda _: lambda: self._script_wants_nan_check, loss)
        patches.on_undo(lambda: _set_anomaly(context.script_wants_anomaly_mode, self._script_wants_nan_check))
        self._is_installed = True
        self.apply()

    def run_engine(self, without_stamps: bool, engine: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a backward call with the warnings and the messages that it would have without gradscope."""
        is_ours = not self._context.script_wants_anomaly_mode
        # Not through `warnings.filterwarnings`, which would make warnings that were shown once appear again.
        filters: Any = warnings.filters if is_ours else []
        filters.insert(0, _ANOMALY_WARNING)
        try:
            if not without_stamps:
                return engine(*args, **kwargs)
            # Nodes made under anomaly mode point back at the node that made them, which can close a cycle.
            with self._paused():
                return engine(*args, **kwargs)
        except RuntimeError as error:
            if is_ours:
                self._context.guarded(self._restore_hint, error)
            raise
        finally:
            if _ANOMALY_WARNING in filters:
                filters.remove(_ANOMALY_WARNING)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._pauses += 1
        self.apply()
        made = internals.nodes_made_in_thread()
        try:
            yield
        finally:
            self._pauses -= 1
            self.apply()
            if not self._context.script_wants_anomaly_mode:
                self._clock.nodes += internals.nodes_made_in_thread() - made

    def apply(self) -> None:
        """Switch anomaly mode on, unless the stamps are paused and the script does not want it either."""
        wanted = self._context.script_wants_anomaly_mode
        if self._is_installed:
            _set_anomaly(wanted or not (self._pauses or self._context.quiet), wanted and self._script_wants_nan_check)

    def _restore_hint(self, error: RuntimeError) -> None:
        """Replace the hint that anomaly mode puts into the in-place error, which points at a warning that we hid."""
        message = error.args[0] if len(error.args) == 1 else None
        if isinstance(message, str) and _ANOMALY_HINT.search(message):
            with self._paused():
                hint = _plain_hint()
            if hint:
                error.args = (_ANOMALY_HINT.sub(lambda _: hint, message),)

    def _setter(self, _original: object) -> Callable[..., None]:
        def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
            _set_anomaly(enabled, check_nan)  # it checks the arguments
            self._context.script_wants_anomaly_mode, self._script_wants_nan_check = enabled, check_nan
            self.apply()

        return set_anomaly_enabled

    def _getter(self, _original: object) -> Callable[[], bool]:
        def is_anomaly_enabled() -> bool:
            return self._context.script_wants_anomaly_mode

        return is_anomaly_enabled

    def _stamp_maker(self, original: Callable[[], list[str]]) -> Callable[[], object]:
        context, thread, clock = self._context, self._context.thread, self._clock

        def format_stack() -> object:
            try:
                if suspension.depth:
                    return []
                site = thread.running.site
                if site is None:
                    if context.quiet or torch.fx.traceback.has_preserved_node_meta():
                        return original()
                    if internals.is_compiling():
                        return []
                    site = self._unobserved_site(sys._getframe().f_back)
                clock.nodes += 1
                site.made += 1
                stamp = Stamp(site, site.with_saved, clock.order, clock.phase)
                if context.script_wants_anomaly_mode:
                    stamp.lines = _formatted_stack()
                return stamp
            except Exception as error:
                context.note_internal_error(error)
                return []

        return format_stack

    def _unobserved_site(self, frame: FrameType | None) -> CallSite:
        """Find where a node is being made outside any operation that the observer saw."""
        site = self._sites.locate(frame)
        self._clock.tick()
        self._loop.before_unobserved_node(site)
        # A step that raised never reaches the hook that would bring the observer back.
        if "optimizer" not in site.stack.within:
            self._context.thread.stepping = None
            self._mode_stack.come_back_within(frame, "step")
        self._mode_stack.come_back_within(frame, "new thread")
        self._sites.active[site] = None
        return site


def _formatted_stack() -> list[str]:
    entries = [entry for entry in traceback.walk_stack(sys._getframe()) if not is_own(entry[0].f_code)]
    return traceback.StackSummary.extract(reversed(entries)).format()


@functools.cache
def _plain_hint() -> str:
    """Ask this torch how the in-place error ends without anomaly mode, which must be off."""
    hints = []

    def provoke() -> None:
        with suspended():
            result = torch.ones(1, requires_grad=True).exp()
            node = result.grad_fn
            result.add_(1)
            try:
                internals.unpack(node, "result")
            except RuntimeError as error:
                hints.extend(re.findall(r"Hint: .*", str(error)))

    thread = threading.Thread(target=provoke, name="gradscope")  # free of the script's grad mode and saved-tensor hooks
    thread.start()
    thread.join()
    return "".join(hints[:1])
