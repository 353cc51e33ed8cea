"""`python -m gradscope`."""

import os
import sys

if __name__ == "__main__":
    # Python puts the working directory first, where a user's `rich.py` or `random.py` would replace ours.
    if sys.path[0] == os.getcwd():
        del sys.path[0]

    from gradscope.cli import main

    main()
