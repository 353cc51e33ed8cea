"""A gloo process group ends, at the usual moment, although one of its threads still needs the GIL."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface, and reads /proc")

# Gloo's threads need the GIL to drop the observer, for too short a time to test. A slow callback needs it for certain.
SCRIPT = """
    import faulthandler, os, threading, time
    import torch
    import torch._dynamo
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    import gradscope

    def occupy_a_gloo_thread():
        is_busy = threading.Event()
        def linger(_future):
            if threading.get_ident() != threading.main_thread().ident:
                is_busy.set()
                time.sleep(0.3)
        while not is_busy.wait(0.01):
            dist.all_reduce(torch.ones(10**6), async_op=True).get_future().then(linger)

    def threads():
        return set(os.listdir("/proc/self/task"))

    def set_up(with_ddp):
        before = threads()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        gloo_threads.update(threads() - before)
        model = torch.nn.Linear(2, 1)
        return DistributedDataParallel(model) if with_ddp else model

    def does_gloo_end():
        deadline = time.monotonic() + 10  # a thread stays listed for a moment after it was joined
        while gloo_threads & threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        return not gloo_threads & threads()

    gloo_threads = set()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for with_ddp in (False, True):
        for is_set_up_first in (False, True):
            faulthandler.dump_traceback_later(60, exit=True)
            model = set_up(with_ddp) if is_set_up_first else None
            with gradscope.watch():
                model = model or set_up(with_ddp)
                model(torch.ones(2)).backward()
            occupy_a_gloo_thread()
            assert gloo_threads & threads()
            dist.destroy_process_group()
            del model
            print(does_gloo_end())
"""


def test_a_group_ends_while_its_thread_waits_for_the_gil(project):
    project.write("train.py", SCRIPT)
    finished = project.python("train.py")
    assert (finished.returncode, finished.stdout.split()) == (0, ["True"] * 4), finished.stderr
