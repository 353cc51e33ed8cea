"""Found through PYTHONPATH by the interpreters that a traced program starts. Any Python may run this file."""

import os
import sys
from contextlib import suppress


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    with suppress(Exception):  # another environment, without this gradscope
        from gradscope.run.supervisor import supervise_child

        supervise_child()
    # Hand over to the sitecustomize that this one hid. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
