"""Where gradscope's fresh interpreters start: `enter.py report` reports, and `enter.py MODULE` calls its `main`."""

import os
import sys

if __name__ == "__main__":
    preloaded = frozenset(sys.modules)
    here = os.path.dirname(os.path.realpath(__file__))
    if sys.path[0] == here:
        del sys.path[0]
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(here))))
    __import__("gradscope")
    del sys.path[0]
    if sys.argv[1] == "report":
        import gc
        import signal

        # What ends the program must not end its report. The reporter ends when the program's process has.
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        if os.name == "posix" and os.fork():  # a program that waits for all its children must not find this one
            os._exit(0)
        gc.disable()  # nearly all that the imports make is needed to the end
        from gradscope.run.reporter import serve

        gc.freeze()
        gc.enable()
        serve()
    else:
        __import__(sys.argv[1], fromlist=["main"]).main(preloaded)
