"""One record as a file of versioned JSON."""

from __future__ import annotations

import json
import platform
import re
import zlib
from pathlib import Path

import msgspec

from gradscope.errors import GradscopeError
from gradscope.record.folder import write_atomically
from gradscope.record.migrations import MIGRATIONS
from gradscope.record.model import FORMAT, Record

_FILE_NAME = re.compile(r"record-([0-9a-f]{12})-\d+(-[0-9a-f]{8})?\.json")


class DamagedRecordError(GradscopeError):
    pass


class _Header(msgspec.Struct):
    format: int


def record_path(folder: Path, run_id: str, process_id: int) -> Path:
    host = zlib.crc32(platform.node().encode(errors="replace"))  # two machines of one run may have equal process ids
    return folder / f"record-{run_id}-{process_id}-{host:08x}.json"


def record_files(folder: Path) -> dict[Path, str]:
    """The records in a folder, each with the id of its run."""
    return {path: match[1] for path in sorted(folder.glob("*.json")) if (match := _FILE_NAME.fullmatch(path.name))}


def encode(record: Record) -> bytes:
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:  # a path or an argument holds bytes that are not UTF-8
        return json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")


def decode(data: bytes, origin: str) -> Record:
    try:
        version = msgspec.json.decode(data, type=_Header).format
        if version > FORMAT:
            raise GradscopeError(
                f"{origin} was written by a newer gradscope: its format is {version}, and this one reads up to "
                f"{FORMAT}. Upgrade gradscope."
            )
        for older in range(version, FORMAT):
            if older not in MIGRATIONS:
                raise ValueError(f"there is no format {older}")
            data = msgspec.json.encode({**MIGRATIONS[older](msgspec.json.decode(data)), "format": older + 1})
        record = msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = "it was cut short" if "truncated" in str(error) else error
        raise DamagedRecordError(f"{origin} is damaged: {cause}") from None
    return record


def save(record: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)  # the program may have cleaned up
    write_atomically(path, encode(record))


def load(path: Path) -> Record:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GradscopeError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path))
