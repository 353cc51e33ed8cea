"""Which findings the user has silenced, and which `# gradscope: ignore` comments can silence nothing."""

from __future__ import annotations

import io
import os
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress

from gradscope.codes import CODES
from gradscope.findings import Finding, Report
from gradscope.record.model import Record
from gradscope.report.settings import unknown_code

_IGNORE_COMMENT = re.compile(r"#\s*gradscope:\s*ignore(?:\s*\[([^\]]*)\])?")


def is_silenced(finding: Finding, record: Record) -> bool:
    if finding.code in record.process.ignore:
        return True
    if finding.cause is None:
        return False
    span = finding.cause.span
    lines = record.sources.get(span.file, "").split("\n")[span.line - 1 : max(span.line, span.end_line)]
    return any(finding.code in _codes(listed) for listed in _IGNORE_COMMENT.findall("\n".join(lines)))


def faulty_comments(report: Report) -> Iterator[str]:
    sources = {file: text for record in report.records for file, text in record.sources.items()}
    for file, text in sources.items():
        for line, codes in _ignore_comments(text):
            place = f"{os.path.basename(file)}:{line}"
            if not codes:
                example = _code_at(report, file, line)
                yield f"{place}: this comment names no code. Write `# gradscope: ignore[{example}]`."
            yield from (f"{place}: {unknown_code(code)}" for code in codes if code not in CODES)


def _ignore_comments(text: str) -> Iterator[tuple[int, list[str]]]:
    """By tokens, since a string may quote such a comment."""
    if _IGNORE_COMMENT.search(text):
        with suppress(tokenize.TokenError, SyntaxError, ValueError):  # a notebook's cell need not be Python
            for token in tokenize.generate_tokens(io.StringIO(text).readline):
                if token.type == tokenize.COMMENT:
                    yield from ((token.start[0], _codes(listed)) for listed in _IGNORE_COMMENT.findall(token.string))


def _codes(listed: str) -> list[str]:
    return re.findall(r"[^,\s]+", listed)


def _code_at(report: Report, file: str, line: int) -> str:
    for finding in report.findings:
        span = finding.cause.span if finding.cause else None
        if span and span.file == file and span.line <= line <= max(span.line, span.end_line):
            return finding.code
    return "CODE"
