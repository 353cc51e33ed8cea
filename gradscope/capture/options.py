"""What a tracer is asked to do. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TraceOptions:
    include: tuple[str, ...] = ()  # installed packages that count as the user's code
    keep_iterations: tuple[int, ...] = ()  # whose graphs are kept, beside the first and the last
    loss_log: str | None = None  # a folder: each rank's file gets a line `iteration loss` for each backward call
    study: str | None = None  # "check" or "memory": adds the collectors of that command, which only a trial can afford
    sample: bool = False  # observe only windows of iterations, and one around each that is to be kept
