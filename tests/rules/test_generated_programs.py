"""Random programs, with torch as the oracle."""

from hypothesis import given, seed, settings
from hypothesis import strategies as st
from programs import run

PRELUDE = "import torch\nv0 = torch.ones(2, 2, requires_grad=True)\n"
MAKERS = (
    "{new} = {a} * {b}", "{new} = {a} + {b}", "{new} = {a}.tanh()", "{new} = {a}.sin()", "{new} = {a} @ {b}",
    "{new} = {a}.clone()", "{new} = {a}.t()", "{new} = {a}[:]", "{new} = {a}.detach()",
)  # fmt: skip
WRITES = ("{a}.add_(1)", "{a} *= 0.5", "{a}[0] = 0.5", "with torch.no_grad(): {a}.mul_(0.5)")
CALLS = ("{a}.sum().backward()", "{a}.sum().backward(retain_graph=True)")
CODES = {
    "second time": "double-backward",
    "modified by an inplace": "modified-inplace",
    "leaf Variable": "illegal-inplace",
    "does not require grad": "graph-cut",
}


@st.composite
def programs(draw):
    lines, count = [], 1
    for templates in draw(st.lists(st.sampled_from([MAKERS, MAKERS, MAKERS, WRITES, CALLS]), min_size=3, max_size=12)):
        a, b = (f"v{count - 1 - draw(st.integers(0, min(count - 1, 2)))}" for _ in range(2))
        lines.append(draw(st.sampled_from(templates)).format(new=f"v{count}", a=a, b=b))
        count += templates is MAKERS
    return [*lines, f"v{count - 1}.sum().backward()"]


def error_of(lines):
    return str(run("\n".join(lines), traced=False, prelude=PRELUDE).error or "")


def is_write(line):
    return not line.startswith("v") or (" = " not in line and "backward" not in line) or "[0]" in line


@seed(2026)
@settings(max_examples=300, deadline=None, database=None)
@given(programs())
def test_gradscope_agrees_with_torch(lines):
    message = error_of(lines)
    result = run("\n".join(lines), prelude=PRELUDE)
    fatal = [finding for finding in result.report.findings if finding.fatal]
    assert str(result.error or "").partition("Hint")[0] == message.partition("Hint")[0]
    if not message:
        assert result.alarms == []
        return
    code = next(code for words, code in CODES.items() if words in message)
    assert [finding.code for finding in fatal] == [code]

    failed = next(count for count in range(len(lines)) if error_of(lines[: count + 1]))
    blamed = fatal[0].cause.line - PRELUDE.count("\n") - 1
    if code == "illegal-inplace":
        assert blamed == failed
    elif code == "graph-cut":
        assert "detach" in lines[blamed]
    elif code == "double-backward":
        assert blamed < failed
        assert lines[blamed].endswith("backward()")
    elif "inferred" in fatal[0].notes[0]:
        assert is_write(lines[blamed])
    else:
        # Keep only the blamed write: torch must still refuse.
        kept = [line for at, line in enumerate(lines[:failed]) if at == blamed or not is_write(line)]
        retained = [line for line in kept if "backward" not in line]
        assert is_write(lines[blamed])
        assert "modified by an inplace" in error_of([*retained, lines[failed]])
