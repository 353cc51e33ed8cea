"""The output folder, in which gradscope replaces and removes only what it wrote itself."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gradscope.errors import GradscopeError

_RETRIES = 10
_LEDGER = ".gradscope-files"
_ALWAYS_WRITTEN = ("report.json", "report.html")


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        temporary.write_bytes(data)
        _replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _replace(source: Path, target: Path) -> None:
    """Windows refuses to replace a file while another process reads it, so try a few times."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.02)
    os.replace(source, target)


class OutputFolder:
    """Keeps a ledger of the reports and pictures that it wrote. Records are known by their names instead."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ledger = path / _LEDGER

    def prepare(self) -> None:
        """Check that a run can write here, and remove the last run's report, which would pass for this one's."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            for name in filter(self._is_foreign, _ALWAYS_WRITTEN):
                raise GradscopeError(self._refusal(name))
            for name in self._own_names():
                (self._path / name).unlink(missing_ok=True)
            write_atomically(self._ledger, b"")
        except OSError as error:
            cause = "it is a file" if self._path.is_file() else error.strerror
            raise GradscopeError(f"cannot write to the output folder {self._path}: {cause}") from None

    def write(self, files: Mapping[str, bytes]) -> list[str]:
        """Write the files, and return a message for each whose name is taken."""
        self._path.mkdir(parents=True, exist_ok=True)
        taken = list(filter(self._is_foreign, files))
        free = [name for name in files if name not in taken]
        with self._ledger.open("a", encoding="utf-8") as ledger:  # appended, as several machines may report at once
            ledger.writelines(f"{name}\n" for name in free)
        for name in free:
            write_atomically(self._path / name, files[name])
        return [f"{self._path / name} is not gradscope's, and was left as it is" for name in taken]

    def _refusal(self, name: str) -> str:
        if not self._ledger.exists() and any(self._path.glob("record-*.json")):
            return (
                f"{self._ledger} is missing, so gradscope cannot tell whether it wrote {name} and may replace it. "
                f"Delete the last run's {', '.join(_ALWAYS_WRITTEN)} and .svg files from that folder, "
                "or choose another folder with --out."
            )
        return (
            f"{self._path / name} was not written by gradscope, and would be replaced. "
            "Move it, or choose another folder with --out."
        )

    def _own_names(self) -> set[str]:
        try:
            names = self._ledger.read_text("utf-8", "replace").splitlines()
        except FileNotFoundError:
            return set()
        return set(names) & set(os.listdir(self._path))

    def _is_foreign(self, name: str) -> bool:
        # Another task may empty the ledger and remove its files, or add to both, between any two of these looks.
        was_own = name in self._own_names()
        return not was_own and os.path.lexists(self._path / name) and name not in self._own_names()
