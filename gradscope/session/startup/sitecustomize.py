"""Found through PYTHONPATH by the interpreters that a traced program starts. Any Python may run this file."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        from gradscope.session.observer import observe_child
    except Exception:  # another environment, without gradscope
        pass
    else:
        observe_child()
    # Hand over to the sitecustomize that this one hid. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
