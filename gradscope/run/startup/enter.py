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

        gc.disable()  # this process is short-lived, and nearly all that it makes is needed to the end
        from gradscope.run.reporter import report_from_pipe

        gc.freeze()  # spares the collection at exit
        report_from_pipe()
    else:
        __import__(sys.argv[1], fromlist=["main"]).main(preloaded)
