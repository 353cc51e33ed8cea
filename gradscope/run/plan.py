"""What one run was asked to do. It reaches each of the run's processes through the environment."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping
from dataclasses import asdict, dataclass

_VARIABLE = "GRADSCOPE_RUN"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
ENTRY = os.path.join(STARTUP_FOLDER, "enter.py")
# The reporter is sent the last record's length, whether the user knows that the disk is full, and the record.
REQUEST_HEADER = struct.Struct("!Q?")
PASSED, FAILED = b"0", b"1"  # its answers, for `--fail-on`


@dataclass(frozen=True)
class Plan:
    run_id: str
    started: float
    command: tuple[str, ...]  # what would follow `python`; of a launcher, all its words
    directory: str
    out: str  # absolute
    max_iterations: int | None = None
    stop_on: tuple[str, ...] = ()
    fail_on: str | None = None
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    keep_iterations: tuple[int, ...] = ()
    loss_log: str | None = None
    study: str | None = None  # as in `TraceOptions`
    sample: bool = False
    pdb: bool = False
    is_launcher: bool = False

    @property
    def turns_file(self) -> str:
        """Through it the processes of a run share one debugger."""
        return os.path.join(self.out, f".gradscope-pdb-{self.run_id}")

    @staticmethod
    def inherited() -> Plan | None:
        if _VARIABLE not in os.environ:
            return None
        fields = json.loads(os.environ[_VARIABLE])
        fields.update({name: tuple(value) for name, value in fields.items() if isinstance(value, list)})
        return Plan(**fields)

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """For an interpreter of gradscope's own, which knows the plan but does not attach as a child."""
        environment = {**base, _VARIABLE: json.dumps(asdict(self))}
        folders = environment.get("PYTHONPATH", "").split(os.pathsep)
        if STARTUP_FOLDER in folders:  # this run was started from within another
            environment["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if folder != STARTUP_FOLDER)
        return environment


def attach_children() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (STARTUP_FOLDER, os.environ.get("PYTHONPATH"))))
