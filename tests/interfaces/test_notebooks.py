"""The extension in a real kernel, and `gradscope trace` on an .ipynb file."""

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from gradscope.api.notebook.cells import code_cells
from gradscope.cli import programs
from gradscope.errors import GradscopeError

SETUP = """import torch
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
state = torch.ones(2)"""
STEP = "optimizer.zero_grad()\nstate = state * weight\nstate.sum().backward()\noptimizer.step()"


def shown(cell, kind):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def test_the_extension_explains_the_cell_that_fails(project, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(project.folder / "ipython"))
    sources = [
        "%load_ext gradscope",
        SETUP,
        STEP,
        STEP,
        "(weight * 3).sum().backward()\n1 / 0",
        f"%%time\n{STEP}",
        "import gradscope\ngradscope.draw(weight.tanh())",
        "%unload_ext gradscope",
        STEP,
    ]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": str(project.folder)}}).execute()
    load, _, first, second, unrelated, third, drawn, unload, unwatched = notebook.cells

    assert load.outputs == first.outputs == unload.outputs == []
    for cell in (second, third):
        (error,) = (output for output in cell.outputs if output.output_type == "error")
        assert error.ename == "RuntimeError"
        assert "gradscope/capture" not in "".join(error.traceback)
        assert shown(cell, "text/plain").count("error[") == 1
    assert "error[stale-graph]" in shown(second, "text/plain")
    assert "In[3]:2" in shown(second, "text/plain")
    assert "survivor" in shown(second, "image/svg+xml")
    assert "In[6] below %%time:3\n 3 | state.sum().backward()" in shown(third, "text/plain")
    assert "<svg" in shown(drawn, "image/svg+xml")
    for cell in (unrelated, unwatched):
        assert [output.output_type for output in cell.outputs] == ["error"]


def test_trace_runs_magics_and_cites_cell_and_line(project):
    sources = [
        "%load_ext gradscope\n%env GREETING=hello\nimport beside\n!echo $GREETING",
        SETUP,
        "for _ in range(2):\n    state = state * weight\n    state.sum().backward()",
        "print('never')",
    ]
    notebook = new_notebook(cells=[new_markdown_cell("# Title"), *map(new_code_cell, sources)])
    project.write("notes/train.ipynb", nbformat.writes(notebook))
    project.write("notes/beside.py", "")
    project.environment["IPYTHONDIR"] = str(project.folder / "ipython")
    traced = project.trace("notes/train.ipynb")
    assert (traced.returncode, traced.stdout.split()) == (1, ["env:", "GREETING=hello", "hello"])
    assert 'train.ipynb, cell 4", line 3' in traced.stderr
    assert "IPython" not in traced.stderr
    (finding,) = project.report()["findings"]
    assert (finding["cause"]["file"], finding["cause"]["line"]) == ("notes/train.ipynb, cell 4", 2)
    assert "2 |     state = state * weight" in traced.stderr


def test_without_ipython_the_message_says_what_to_install(project, monkeypatch):
    notebook = project.write("train.ipynb", nbformat.writes(new_notebook()))
    monkeypatch.setattr(programs, "find_spec", lambda name: None)
    with pytest.raises(GradscopeError, match="pip install ipython"):
        programs.checked_command("trace", [str(notebook)], is_module=False)


def test_a_cell_that_is_tagged_to_be_skipped_is_not_run(project):
    cells = [new_code_cell("input()", metadata={"tags": ["skip-execution"]}), new_code_cell("x = 1")]
    assert code_cells(project.write("train.ipynb", nbformat.writes(new_notebook(cells=cells)))) == {2: "x = 1"}
