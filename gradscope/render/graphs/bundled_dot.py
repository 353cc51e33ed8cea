"""A stand-in for `dot -TFORMAT` that uses the Graphviz in pygraphviz's wheel. Arguments: its folder, and -TFORMAT."""

import importlib
import re
import sys


def main(packages: str, option: str) -> None:
    sys.path.append(packages)
    pygraphviz = importlib.import_module("pygraphviz")
    # Only a graph's last brace stands at the start of a line.
    for source in re.findall(r".*?^}$", sys.stdin.buffer.read().decode(), re.DOTALL | re.MULTILINE):
        sys.stdout.buffer.write(pygraphviz.AGraph(string=source).draw(format=option.removeprefix("-T"), prog="dot"))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
