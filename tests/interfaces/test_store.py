"""Records on disk, and which of them make one run."""

import json
import os
import platform

import pytest

from gradscope.errors import GradscopeError
from gradscope.record import facts, store
from gradscope.record.folder import OutputFolder, write_atomically
from gradscope.record.graph import Backward, Graph, Node
from gradscope.record.model import FORMAT, Process, Record
from gradscope.record.places import Stack
from gradscope.record.runs import companions, exit_status_of, latest_run
from gradscope.record.training import Event, History


def saved(folder, run=0, rank=None, lifetime=(0, 1), first=False, **fields):
    process = Process(run_id=f"{run:012x}", rank=rank, started=lifetime[0], updated=lifetime[1], first=first)
    record = Record(process=process, **fields)
    store.save(record, store.record_path(folder, process.run_id, 0 if rank is None else rank + 1))
    return record


def test_a_record_comes_back_as_it_was(tmp_path):
    record = saved(tmp_path, stacks=[Stack()], graphs=[Graph([Node("MulBackward0", 0)], (0,))], sources={"é.py": "é"})
    assert latest_run(tmp_path) == [record]
    assert len(list(tmp_path.iterdir())) == 1


def test_text_that_is_not_unicode_does_not_lose_the_record(tmp_path):
    saved(tmp_path, sources={"caf\udce9.py": "x"}, nodes=3)
    assert latest_run(tmp_path)[0].nodes == 3


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "nodes"', b"[]", b"{}", b'{"format": 1, "nodes": "x"}', b'{"format": 0}', b"\xff"]
)
def test_damaged_json(tmp_path, content):
    store.record_path(tmp_path, "0" * 12, 1).write_bytes(content)
    with pytest.raises(GradscopeError, match=r"record-0+-1-\w+\.json is damaged"):
        latest_run(tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"graphs": [Graph([Node("Mul", 1)], (0,))]},
        {"graphs": [Graph([Node("Mul", -1)], (0,))]},
        {"graphs": [Graph([Node("Mul", 0, inputs=(1,))], (0,))]},
        {"graphs": [Graph([Node("Mul", 0, parameter=0)], (0,))]},
        {"graphs": [Graph([], (0,))]},
        {"backwards": [Backward(0, 1, "backward", graph=0)]},
        {"timeline": [(1, Event("step", 0, optimizer=0))]},
        {"histories": [History((), {0: 1}, 1)]},
        {"calls": [facts.CallSummary(Backward(0, 1, "grad"), cuts={0})]},
        {"compiled": [facts.CompiledOp("mul", 0, inputs=(1,))]},
        {"graphs": [Graph([], ())], "nonfinite": [facts.Nonfinite(Backward(0, 1, "grad", 0), "forward", {0: []})]},
    ],
)
def test_an_index_out_of_range(tmp_path, fields):
    saved(tmp_path, stacks=[Stack()], **fields)
    with pytest.raises(GradscopeError, match="is damaged: it refers to entry"):
        latest_run(tmp_path)


def test_a_newer_record_asks_for_an_upgrade():
    with pytest.raises(GradscopeError, match="newer gradscope"):
        store.decode(json.dumps({"format": FORMAT + 1, "nodes": {}}).encode(), "it")


def test_an_older_record_is_migrated(monkeypatch):
    monkeypatch.setitem(store.MIGRATIONS, FORMAT - 1, lambda old: {"nodes": old["count"]})
    assert store.decode(json.dumps({"format": FORMAT - 1, "count": 5}).encode(), "it") == Record(nodes=5)


def test_machines_of_one_job_are_merged_and_other_runs_are_not(tmp_path):
    older = [saved(tmp_path, run=1, rank=2, lifetime=(0, 9)), saved(tmp_path, run=2, rank=0, lifetime=(5, 15))]
    saved(tmp_path, run=3, lifetime=(8, 30))
    launcher = saved(tmp_path, run=4, lifetime=(10, 20), first=True)
    job = [
        launcher,
        saved(tmp_path, run=4, rank=0, lifetime=(10, 19)),
        saved(tmp_path, run=5, rank=1, lifetime=(11, 18)),
    ]
    assert latest_run(tmp_path) == job
    assert companions(launcher, tmp_path) == job[1:]
    assert older[0].process.run_id not in store.record_files(tmp_path).values()
    assert len(store.record_files(tmp_path)) == 5  # runs that may still be going keep their records


@pytest.mark.parametrize(("statuses", "expected"), [((0, 0), 0), ((0, 2), 2), ((0, None), None), ((), None)])
def test_exit_status_of_several_machines(statuses, expected):
    records = [Record(process=Process(first=True, exit_status=status)) for status in statuses]
    assert exit_status_of([Record(process=Process(exit_status=1)), *records]) == expected


def test_only_our_files_are_replaced_or_removed(tmp_path):
    folder = OutputFolder(tmp_path)
    (tmp_path / "mine.svg").write_text("mine")
    (complaint,) = folder.write({"report.json": b"{}", "old.svg": b"", "mine.svg": b"theirs"})
    assert "mine.svg" in complaint
    folder.prepare()
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["mine.svg"]
    assert (tmp_path / "mine.svg").read_text() == "mine"


def test_the_ledger_cannot_point_outside_the_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".gradscope-files").write_text("../data\n")
    (tmp_path / "data").touch()
    OutputFolder(tmp_path / "out").prepare()
    assert (tmp_path / "data").exists()


def test_a_truncated_record_is_named_with_a_way_out(tmp_path):
    kept, _ = saved(tmp_path, rank=0), saved(tmp_path, rank=1)
    path = store.record_path(tmp_path, kept.process.run_id, 2)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(GradscopeError, match=f"{path.name} is damaged: it was cut short.* delete this file"):
        latest_run(tmp_path)
    path.unlink()
    assert latest_run(tmp_path) == [kept]


def test_a_deleted_ledger_is_named_as_the_cause(tmp_path):
    saved(tmp_path)
    OutputFolder(tmp_path).write({"report.json": b"{}"})
    (tmp_path / ".gradscope-files").unlink()
    with pytest.raises(GradscopeError, match=r"\.gradscope-files is missing.*Delete the last run's report\.json"):
        OutputFolder(tmp_path).prepare()
    (tmp_path / "report.json").unlink()
    OutputFolder(tmp_path).prepare()


def test_tasks_that_start_together_share_a_folder(tmp_path, monkeypatch):
    OutputFolder(tmp_path).write({"report.json": b"{}", "report.html": b""})
    lexists = os.path.lexists

    def while_another_task_prepares(path):
        found = lexists(path)
        monkeypatch.undo()
        OutputFolder(tmp_path).prepare()
        return found

    monkeypatch.setattr(os.path, "lexists", while_another_task_prepares)
    OutputFolder(tmp_path).prepare()
    assert not (tmp_path / "report.json").exists()


def test_a_file_that_a_reader_holds_is_replaced_when_it_is_free(tmp_path, monkeypatch):
    def refuse_once(*_paths):
        monkeypatch.undo()
        raise PermissionError

    monkeypatch.setattr(os, "replace", refuse_once)
    write_atomically(tmp_path / "record.json", b"new")
    assert (tmp_path / "record.json").read_bytes() == b"new"


def test_equal_process_ids_on_two_machines_get_two_records(tmp_path, monkeypatch):
    for machine in ("a", "b"):
        monkeypatch.setattr(platform, "node", lambda machine=machine: machine)
        store.save(Record(), store.record_path(tmp_path, "0" * 12, 7))
    assert len(store.record_files(tmp_path)) == 2
