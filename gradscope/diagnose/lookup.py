"""Finds the parameters that a user means by a name."""

from __future__ import annotations

import re
from difflib import SequenceMatcher

from gradscope.diagnose.evidence import Evidence, readable
from gradscope.errors import GradscopeError
from gradscope.record.graph import ParameterId
from gradscope.record.parameters import is_template

MOST_SUGGESTIONS = 5
_LEAST_LIKENESS = 0.6
_WRAPPING = ("self", "module")  # in the source but not in the record, or the other way round under DDP


def parameters_named(evidence: Evidence, name: str) -> list[ParameterId]:
    """`name` is a parameter or a module, in full or from any dot on. `blocks[0]` and `blocks.0` are the same."""
    names = [
        (index, text)
        for index, parameter in enumerate(evidence.record.parameters)
        if not is_template(parameter)
        for text in (evidence.parameter_name(index), readable(parameter.other_name))
        if text
    ]
    for skipped in ((), _WRAPPING):
        for anywhere in (False, True):
            wanted = _parts(name, skipped)
            if chosen := [index for index, text in names if _holds(_parts(text, skipped), wanted, anywhere)]:
                return list(dict.fromkeys(chosen))
    if not names:
        raise GradscopeError(f"no parameter or module is called {name!r}: this run saw no parameters")
    if any(_holds(_parts(stack.module), _parts(name), anywhere=True) for stack in evidence.record.stacks):
        raise GradscopeError(f"the module {name!r} has no parameters")
    raise GradscopeError(
        f"no parameter or module is called {name!r}: {_suggestions(name, [text for _, text in names])}"
    )


def common_owner(names: list[str]) -> str:
    """The innermost module that holds all of these."""
    return next((owner for owner in _prefixes(names[0])[::-1] if all(owner in _prefixes(name) for name in names)), "")


def _parts(name: str, skipped: tuple[str, ...] = ()) -> list[str]:
    return [part for part in re.findall(r"""[^.\[\]'"]+""", name) if part not in skipped]


def _holds(parts: list[str], wanted: list[str], anywhere: bool) -> bool:
    starts = range(len(parts) if anywhere else 1)
    return bool(wanted) and any(parts[start : start + len(wanted)] == wanted for start in starts)


def _prefixes(name: str) -> list[str]:
    if name.startswith("the tensor made at "):
        return [name]
    return [name[: match.start()] for match in re.finditer(r"[.\[]", name)] + [name]


def _suggestions(name: str, names: list[str]) -> str:
    """A name is also compared by its end, since that is enough to choose it."""
    wanted = _parts(name)

    def likeness(candidate: str) -> float:
        forms = {".".join(_parts(candidate)), ".".join(_parts(candidate)[-len(wanted) :])}
        return max(SequenceMatcher(None, ".".join(wanted), form).ratio() for form in forms)

    known = sorted(
        dict.fromkeys(candidate for text in names for candidate in _prefixes(text)),
        key=lambda candidate: len(_parts(candidate)),
    )
    scores = {candidate: score for candidate in known if (score := likeness(candidate)) >= _LEAST_LIKENESS}
    if nearest := sorted(scores, key=lambda candidate: -scores[candidate])[:MOST_SUGGESTIONS]:
        return f"the nearest {'names are' if len(nearest) > 1 else 'name is'} {', '.join(nearest)}"
    return f"the outermost names are {', '.join(known[: 2 * MOST_SUGGESTIONS])}"
