"""The `[tool.gradscope]` table of the nearest pyproject.toml."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

import msgspec

from gradscope.errors import GradscopeError
from gradscope.findings import CODES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Settings(msgspec.Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    fail_on: Literal["error", "warning"] | None = None


def load_settings(*starts: Path) -> Settings:
    """Looks in each of `starts` and the folders above it, and takes the first file that has the table."""
    for start in map(Path.absolute, starts):
        for folder in (start, *start.parents):
            settings = _read(folder / "pyproject.toml")
            if settings is not None:
                return settings
    return Settings()


def checked_codes(codes: Iterable[str], origin: str) -> tuple[str, ...]:
    """Each entry is one finding code, or several with commas between them."""
    listed = [codes] if isinstance(codes, str) else codes
    checked = tuple(dict.fromkeys(code.strip() for entry in listed for code in str(entry).split(",")))
    for code in checked:
        if code not in CODES:
            nearest = get_close_matches(code, CODES, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The codes are {', '.join(CODES)}."
            raise GradscopeError(f"{origin}: {code!r} is not a finding code. {hint}")
    return checked


def _read(path: Path) -> Settings | None:
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError:
        return None
    if "gradscope" not in text:  # a broken file that does not concern us is not ours to reject
        return None
    try:
        table = tomllib.loads(text).get("tool", {}).get("gradscope")
        if table is None:
            return None
        settings = msgspec.convert(table, Settings)
    except tomllib.TOMLDecodeError as error:
        raise GradscopeError(f"{path} is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise GradscopeError(f"[tool.gradscope] in {path}: {error}. It takes ignore, include and fail-on.") from None
    return msgspec.structs.replace(settings, ignore=checked_codes(settings.ignore, f"[tool.gradscope] in {path}"))
