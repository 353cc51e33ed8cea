"""A measurement with its source, and the look-ups that the kinds of patch share."""

from __future__ import annotations

from gradscope.diagnose.evidence import Evidence
from gradscope.record.model import Record

LEAST_SAVING = 0.05  # of the peak


class MemoryContext:
    def __init__(self, record: Record, reached_limit: bool) -> None:
        assert record.memory is not None
        self.record = record
        self.profile = record.memory
        self.reached_limit = reached_limit
        self.evidence = Evidence(record)
        self.source = self.evidence.source
        # With a failure in the first forward pass, backward has had no chance to run.
        has_trained = bool(record.calls) or not self.profile.failed
        self.abandoned = [allocation for allocation in self.profile.allocations if allocation.abandoned and has_trained]

    def is_worth_a_trial(self, size: float) -> bool:
        """Whether freeing this much could lower the peak enough for a patch to be offered."""
        return size >= LEAST_SAVING * self.profile.peak
