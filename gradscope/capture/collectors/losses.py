"""Logs the loss of every backward call of a trial as it happens. The record keeps only one for each iteration."""

from __future__ import annotations

import os

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.torchapi import internals


class LossLog(Collector):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def before_backward(self, call: BackwardCall) -> None:
        if call.nested or internals.is_transformed():
            return
        rank = internals.distributed_rank() or 0
        total = sum((loss.real for loss in call.losses()), 0.0)
        with open(os.path.join(self._folder, str(rank)), "a", encoding="ascii") as file:
            file.write(f"{call.facts.iteration} {total!r}\n")
