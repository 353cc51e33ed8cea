"""Where the fresh interpreter of a trial starts."""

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
    from gradscope.trial.confine import confine

    confine()
    from gradscope.trial.program import run_trial

    run_trial(preloaded)
