"""`gradscope explain`."""

import sys
from typing import Annotated

from typer import Argument


def explain(code: Annotated[str, Argument(metavar="CODE", help="A finding's code, such as stale-graph.")]) -> None:
    """Explain a kind of finding, with a wrong and a right example."""
    from importlib.resources import files

    from gradscope.render.terminal import print_explanation
    from gradscope.report.settings import checked_codes

    for checked in checked_codes([code], "explain"):
        print_explanation((files("gradscope") / "explanations" / f"{checked}.md").read_text("utf-8"), sys.stdout)
