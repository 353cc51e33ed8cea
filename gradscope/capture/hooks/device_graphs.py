"""Admits that a replayed CUDA graph runs no Python, and so is not seen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradscope.capture.gaps import GapLog
from gradscope.capture.torchapi.patches import Patches

_UNSEEN = "CUDA graph replays are not seen: they are neither checked nor counted as iterations"


class DeviceGraphs:
    def __init__(self, gaps: GapLog) -> None:
        self._gaps = gaps

    def install(self, patches: Patches) -> None:
        for graph_class in (torch.cuda.CUDAGraph, getattr(torch.xpu, "XPUGraph", None)):
            if graph_class is not None:
                patches.wrap(graph_class, "replay", self._replayer, "graph replays are not noticed")

    def _replayer(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        def replay(graph: Any) -> Any:
            self._gaps.note("graph-replays", _UNSEEN)
            return original(graph)

        return replay
