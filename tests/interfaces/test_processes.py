"""Each process that uses autograd writes a record, and one report merges them."""

import json
import os
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")

RANKS = """
    import os, sys
    import torch
    import torch.distributed as dist

    def train(rank, faulty_rank):
        dist.init_process_group("gloo", init_method="file://" + os.path.abspath("meeting"), rank=rank, world_size=2)
        weight = torch.ones(2, requires_grad=True)
        state, total = torch.ones(2), 0
        for step in range(10**9):
            weight.grad = None
            state = (state if rank == faulty_rank and step == 59 else state.detach()) * weight
            loss = state.sum()
            dist.barrier()
            loss.backward()
            total += loss

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train(int(os.environ["RANK"]), None)
        else:
            torch.multiprocessing.spawn(train, args=(1,), nprocs=2)
"""


@pytest.fixture(autouse=True)
def loopback(project):
    project.environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


def ranks_by_code(report):
    assert not report["incomplete"]
    return {finding["code"]: finding["ranks"] for finding in report["findings"]}


def test_spawn_names_the_rank_that_failed(project):
    project.write("train.py", RANKS)
    traced = project.trace("train.py")
    assert traced.returncode == 1
    assert ranks_by_code(project.report()) == {"stale-graph": [1], "graph-growth": [0, 1]}
    assert project.report()["findings"][0]["severity"] == "error"
    assert traced.stderr.count("report.html") == 1


def test_torchrun_with_max_iterations(project):
    project.write("train.py", RANKS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    traced = project.trace("--max-iterations", "50", *torchrun, "train.py")
    assert traced.returncode == 0, traced.stderr
    assert project.report()["iterations"] == 50
    assert ranks_by_code(project.report()) == {"graph-growth": [0, 1]}


def test_two_machines_with_one_shared_folder(project):
    project.write("train.py", RANKS)
    command = ["-m", "gradscope", "trace", "--max-iterations", "50", "train.py"]
    machines = [project.start(*command, env={**project.environment, "RANK": rank}) for rank in "01"]
    assert [project.wait(machine).returncode for machine in machines] == [0, 0]
    report = json.loads(project.gradscope("report", "--format", "json").stdout)
    assert ranks_by_code(report) == {"graph-growth": [0, 1]}
    assert report["exit_status"] == 0


def test_forks_record_and_data_loader_workers_do_not(project):
    project.write(
        "train.py",
        """
        import multiprocessing, os
        import torch

        def differentiate(count):
            for _ in range(count):
                (torch.ones(1, requires_grad=True) * 2).backward()
            return 0

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["torch"])
            for method, count in (("fork", 2), ("forkserver", 3)):
                context = multiprocessing.get_context(method)
                for target in (differentiate, abs):
                    child = context.Process(target=target, args=(count,))
                    child.start()
                    child.join()
                loader = torch.utils.data.DataLoader(
                    [7], batch_size=None, collate_fn=differentiate, num_workers=1, multiprocessing_context=context
                )
                assert list(loader) == [0]
            if os.fork() == 0:
                os._exit(differentiate(4))
            os.wait()
        """,
    )
    traced = project.trace("train.py")
    assert traced.returncode == 0, traced.stderr
    records = [json.loads(path.read_text()) for path in project.out.glob("record-*")]
    assert sorted(record["iterations"] for record in records) == [0, 2, 3, 4]
    assert not project.report()["incomplete"]
    assert traced.stderr.count("report.html") == 1


def test_stop_on_ends_the_ranks_that_wait_in_a_collective(project):
    project.write(
        "train.py", RANKS.replace("total += loss", "total += loss if rank else loss.item()").replace("(1,)", "(2,)")
    )
    traced = project.trace("--stop-on", "graph-growth", "train.py")
    assert (traced.returncode, "Traceback" in traced.stderr) == (0, False), traced.stderr
    assert ranks_by_code(project.report()) == {"graph-growth": [1]}
    assert "was killed" not in traced.stderr
