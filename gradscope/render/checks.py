"""The closing table of `gradscope check`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from gradscope.findings import CHECK_STATUSES, Check
from gradscope.render.console import hanging
from gradscope.render.wording import status_word

_STYLES = {"failed": "bold red", "inconclusive": "bold yellow", "passed": "bold green"}
_LEAST_DETAIL_WIDTH = 40


def check_lines(checks: Sequence[Check], width: int) -> list[Text]:
    ordered = sorted(checks, key=lambda check: (CHECK_STATUSES.index(check.status), check.is_listing))
    status_width = max(len(status_word(check)) for check in checks) + 2
    name_width = max(len(check.name) for check in checks) + 2
    lines: list[Text] = []
    for check in ordered:
        word = status_word(check)
        lead = Text.assemble((word.ljust(status_width), _STYLES.get(word, "dim")), (check.name, "bold"))
        has_room = width - status_width - name_width >= _LEAST_DETAIL_WIDTH
        if has_room and "\n" not in check.detail:
            lead.append(" " * (name_width - len(check.name)))
            lines += hanging(lead, check.detail, width)
            continue
        lines.append(lead)
        indent = status_width + 2 if has_room else 2
        for line in check.detail.split("\n"):
            lines += hanging(Text(" " * indent), line, width, indent=indent + 2)
    return lines
