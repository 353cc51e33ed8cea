"""Edits keep everything about a file that they do not concern."""

import ast

import pytest

from gradscope.repair.edits import Replace, SetKeyword, inserted_after, moved_after, removed, suffixed, without_grad
from gradscope.repair.rewrite import UnfitError, rewritten


def nodes(content: bytes, kind: type) -> list:
    return [node for node in ast.walk(ast.parse(content)) if isinstance(node, kind)]


@pytest.mark.parametrize(
    ("head", "encoding"),
    [("# coding: latin-1\r\n", "latin-1"), ("", "utf-8-sig"), ("", "utf-8")],
    ids=["latin", "bom", "utf8"],
)
def test_encoding_line_ends_and_tabs_are_kept(head, encoding):
    content = (head + "if é:\r\n\tkeep('été', größe)  # gardé\r\nend()").encode(encoding)
    call = next(call for call in nodes(content, ast.Call) if call.args)
    edits = [suffixed(call.args[1], ".detach()"), *without_grad(nodes(content, ast.If)[0].body)]
    expected = head + "if é:\r\n\twith torch.no_grad():\r\n\t\tkeep('été', größe.detach())  # gardé\r\nend()"
    assert rewritten(content, edits) == expected.encode(encoding)


def test_comment_moves_with_its_statement_and_blank_lines_stay():
    content = b"start()\n\n# the update\nstep()  # now\nbackward()\n"
    _, step, backward = ast.parse(content).body
    assert rewritten(content, moved_after([step], backward)) == b"start()\n\nbackward()\n# the update\nstep()  # now\n"


def test_heading_of_a_paragraph_stays_above_it():
    content = b"start()\n\n# Backward and optimize\nstep()\nloss.backward()\n"
    _, step, backward = ast.parse(content).body
    expected = b"start()\n\n# Backward and optimize\nloss.backward()\nstep()\n"
    assert rewritten(content, moved_after([step], backward)) == expected


def test_merged_statements_keep_all_their_comments():
    content = b"start()\n# first\na.backward()  # fit\nb.backward()  # prior\n"
    _, first, second = ast.parse(content).body
    merged = Replace(second, "($0 + $1).backward()", (first.value.func.value, second.value.func.value))
    assert rewritten(content, [removed(first), merged]) == b"start()\n# first\n# fit\n(a + b).backward()  # prior\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [("2 * f(x)", "2 * (x + 1)"), ("-f(x)", "-(x + 1)"), ("f(x)[0]", "(x + 1)[0]"), ("f(x) - 2**-a", "x + 1 - 2**-a")],
)
def test_replacement_gets_the_parentheses_that_its_place_needs(code, expected):
    call = nodes(code.encode(), ast.Call)[0]
    assert rewritten(code.encode(), [Replace(call, "$0 + 1", (call.args[0],))]) == expected.encode()


def test_string_over_several_lines_is_not_indented_with_its_statement():
    content = b'write("""a\nb""")\n'
    assert (
        rewritten(content, without_grad(ast.parse(content).body)) == b'with torch.no_grad():\n    write("""a\nb""")\n'
    )


def test_operand_gets_parentheses_only_where_it_needs_them():
    content = b"x -= a - b\ny -= a * b  # why\n"
    edits = [Replace(line, "$0 = $0 - $1", (line.target, line.value)) for line in ast.parse(content).body]
    assert rewritten(content, edits) == b"x = x - (a - b)\ny = y - a * b  # why\n"


@pytest.mark.parametrize(
    ("content", "value", "expected"),
    [
        (b"f()\n", "True", b"f(flag=True)\n"),
        (b"f(a, flag=False)\n", "True", b"f(a, flag=True)\n"),
        (b"f(\n    a,\n    b,\n)\n", "True", b"f(\n    a,\n    b,\n    flag=True,\n)\n"),
        (b"f(\n    a,\n    flag=True,\n)\n", None, b"f(\n    a,\n)\n"),
        (b"f(a, flag=True, b=1)\n", None, b"f(a, b=1)\n"),
        (b"f(\n    a,  # why\n    flag=True,  # fast\n)\n", None, b"f(\n    a,  # why\n)\n"),
        (b"f(\n    a,  # why\n)\n", "True", b"f(\n    a,  # why\n    flag=True,\n)\n"),
        (b"f(\n    a,\n    b  # why\n)\n", "True", b"f(\n    a,\n    b,  # why\n    flag=True\n)\n"),
        (b"f(a for a in b)\n", "True", b"f((a for a in b), flag=True)\n"),
    ],
)
def test_keyword_follows_the_layout_of_its_call(content, value, expected):
    assert rewritten(content, [SetKeyword(nodes(content, ast.Call)[0], "flag", value)]) == expected


@pytest.mark.parametrize("content", [b"a(); b()\n", b"if x: a()\n"])
def test_no_statement_is_put_into_a_crowded_line(content):
    with pytest.raises(UnfitError):
        rewritten(content, [inserted_after(nodes(content, ast.Expr)[0], "c()")])
