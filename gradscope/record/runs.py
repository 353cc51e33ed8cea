"""Which records in a folder belong together.

The processes under one `gradscope trace` share a run id. The runs of several machines are one job when they have
different ranks and were alive at the same time, which an older run in the same folder never was.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.record import store
from gradscope.record.model import Record
from gradscope.record.references import check_references


def latest_run(folder: Path) -> list[Record]:
    paths = store.record_files(folder)
    records = [_checked(path, alone=len(paths) == 1) for path in paths]
    if not records:
        cause = "holds no record" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        raise GradscopeError(
            f"{folder} {cause}. `gradscope trace script.py` makes a run, in the folder that --out names."
        )
    newest = max(records, key=lambda record: record.process.started)
    return _job(newest.process.run_id, records)


def companions(first: Record, folder: Path) -> list[Record]:
    """The other records of the job that `first` has just ended. Those of earlier runs are removed."""
    files = store.record_files(folder)
    records = [first]
    for path, run_id in files.items():
        try:
            record = store.load(path)
        except GradscopeError as error:
            if run_id == first.process.run_id:
                first.internal_errors.append(str(error))
        else:
            if not (record.process.first and run_id == first.process.run_id):
                records.append(record)
    job = _job(first.process.run_id, records)
    alive = {record.process.run_id for record in records if record.process.updated >= first.process.started}
    kept = alive | {record.process.run_id for record in job}
    for path, run_id in files.items():
        if run_id not in kept:
            with suppress(OSError):
                path.unlink()
    return [record for record in job if record is not first]


def exit_status_of(records: Iterable[Record]) -> int | None:
    """The first failure among the machines; None if one of them has not ended."""
    statuses = [record.process.exit_status for record in records if record.process.first]
    return next(filter(None, statuses), 0 if set(statuses) == {0} else None)


def _checked(path: Path, alone: bool) -> Record:
    advice = "Trace the script again" + ("." if alone else ", or delete this file to read the other records.")
    try:
        record = store.load(path)
        check_references(record)
    except store.DamagedRecordError as error:
        raise GradscopeError(f"{error}. {advice}") from None
    except ValueError as error:
        raise GradscopeError(f"{path} is damaged: {error}. {advice}") from None
    return record


def _job(run_id: str, records: Sequence[Record]) -> list[Record]:
    runs: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: -record.process.started):
        runs.setdefault(record.process.run_id, []).append(record)
    own = runs.pop(run_id)
    job = list(own)
    for other in runs.values():
        if _ranks(own) and _ranks(other) and _ranks(job).isdisjoint(_ranks(other)) and _overlap(own, other):
            job += other
    return sorted(job, key=lambda record: (record.process.rank or 0, not record.process.first))


def _ranks(records: Iterable[Record]) -> set[int]:
    return {record.process.rank for record in records if record.process.rank is not None}


def _overlap(*runs: Sequence[Record]) -> bool:
    last_start = max(run[0].process.started for run in runs)
    return all(max(record.process.updated for record in run) >= last_start for run in runs)
