"""The `[tool.gradscope]` table of the nearest pyproject.toml."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

import msgspec

from gradscope.codes import CODES
from gradscope.errors import GradscopeError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


_VALUES = {
    "ignore": 'a list of finding codes, such as ["graph-cut"]',
    "include": 'a list of packages, such as ["timm"]',
    "fail-on": '"error" or "warning"',
    "sample": "true or false",
}


class Settings(msgspec.Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    fail_on: Literal["error", "warning"] | None = None
    sample: bool = False


def load_settings(*starts: Path) -> Settings:
    """Looks in each of `starts` and the folders above it, and takes the first file that has the table."""
    for start in map(Path.absolute, starts):
        for folder in (start, *start.parents):
            settings = _read(folder / "pyproject.toml")
            if settings is not None:
                return settings
    return Settings()


def settings_for(command: Sequence[str]) -> Settings:
    """The settings of `python *command`: those nearest to the script, or else to the working folder."""
    if command[0] == "-m":
        return load_settings(Path())
    return load_settings(Path(command[0]).parent, Path())


def checked_codes(codes: Iterable[str], origin: str) -> tuple[str, ...]:
    """Each entry is one finding code, or several with commas between them."""
    listed = [codes] if isinstance(codes, str) or not isinstance(codes, Iterable) else codes
    checked = tuple(dict.fromkeys(code.strip() for entry in listed for code in str(entry).split(",")))
    for code in checked:
        if code not in CODES:
            raise GradscopeError(f"{origin}: {unknown_code(code)}")
    return checked


def unknown_code(code: str) -> str:
    nearest = get_close_matches(code, CODES, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The codes are {', '.join(CODES)}."
    return f"{code!r} is not a finding code. {hint}"


def _read(path: Path) -> Settings | None:
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError:
        return None
    if "gradscope" not in text:  # a broken file that does not concern us is not ours to reject
        return None
    try:
        tools = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise GradscopeError(f"{path} is not valid TOML: {error}") from None
    if not isinstance(tools, dict) or "gradscope" not in tools:
        return None
    return _converted(tools["gradscope"], f"[tool.gradscope] in {path}")


def _converted(table: object, origin: str) -> Settings:
    if not isinstance(table, dict):
        raise GradscopeError(f"{origin} must be a table. It takes ignore, include and fail-on.")
    for key, value in table.items():
        if key not in _VALUES:
            nearest = get_close_matches(key, _VALUES, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "The settings are ignore, include and fail-on."
            raise GradscopeError(f"{origin}: there is no setting {key!r}. {hint}")
        try:
            msgspec.convert({key: value}, Settings)
        except msgspec.ValidationError:
            reason = " A note never fails a run." if (key, value) == ("fail-on", "note") else ""
            raise GradscopeError(f"{origin}: {key} must be {_VALUES[key]}, not {value!r}.{reason}") from None
    settings = msgspec.convert(table, Settings)
    return msgspec.structs.replace(settings, ignore=checked_codes(settings.ignore, origin))
