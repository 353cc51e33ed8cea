"""Small pieces of wording that the rules share."""

from __future__ import annotations

from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 3) -> str:
    quoted = [f"`{name}`" for name in dict.fromkeys(names)]
    if len(quoted) > most:
        return f"{', '.join(quoted[: most - 1])} and {len(quoted) - most + 1} more"
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def verb(names: Iterable[str], singular: str, plural: str) -> str:
    return singular if len(set(names)) <= 1 else plural


def named(name: str, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def shape_text(shape: Iterable[int]) -> str:
    return str(list(shape))


def first_sentence(message: str) -> str:
    return message.strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
