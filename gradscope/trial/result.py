"""What a trial leaves behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.findings import Finding, Report
from gradscope.record import store
from gradscope.record.model import Record
from gradscope.record.runs import companions

Overlay = Mapping[str, bytes]
"""The patched files, by the paths that the record gives them."""

Losses = Mapping[str, list[tuple[int, float]]]
"""For each rank, the iteration and the loss of every backward call."""


@dataclass(frozen=True)
class Trial:
    report: Report
    max_iterations: int
    overlay: Overlay = field(default_factory=dict)
    losses: Losses = field(default_factory=dict)
    stderr: str = ""  # its end
    stdout: tuple[str, ...] = ()  # its last lines
    stalled: bool = False  # it was ended for making no backward call for too long
    records: tuple[Record, ...] = ()  # of every process; the report leaves out a launcher's

    @property
    def alarms(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self.report.findings if finding.severity != "note"]

    @property
    def reached_limit(self) -> bool:
        """Whether the rest of the program was left out."""
        return self.report.iterations >= self.max_iterations

    def save_records(self, out: Path) -> None:
        """Put the records in an output folder, in place of the last run's, for `report`, `why` and `graph`."""
        try:
            for index, record in enumerate(self.records):
                store.save(record, store.record_path(out, record.process.run_id, index))
        except OSError as error:
            raise GradscopeError(f"cannot save the run in {out}: {error.strerror}", 1) from None
        companions(self.records[0], out)  # removes the records of earlier runs


def read_losses(folder: Path) -> Losses:
    losses = {}
    for path in folder.iterdir():
        rows = (line.split() for line in path.read_text("ascii").split("\n")[:-1])  # a kill may cut the last line
        losses[path.name] = [(int(iteration), float(loss)) for iteration, loss in rows]
    return losses
