"""From a finding to the patched files of each of its candidates."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradscope.findings import Finding
from gradscope.repair.edits import Candidate, Decorate, Edit, Replace, inserted_before
from gradscope.repair.rewrite import UnfitError, rewritten
from gradscope.repair.rules import candidates
from gradscope.repair.scene import RepairContext
from gradscope.repair.workspace import Workspace, is_own
from gradscope.source.files import FUNCTIONS
from gradscope.source.syntax import binds_globally, has_docstring
from gradscope.trial.trials import Overlay, Run

_COPYING = "torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)"


def patches_for(finding: Finding, run: Run, workspace: Workspace) -> Iterator[tuple[Candidate, Overlay]]:
    scene = RepairContext(finding, run.report.records[finding.record], run.is_whole)
    seen = [run.overlay]
    for candidate in candidates(scene):
        overlay = _edited(scene, candidate.edits, run, workspace)
        if overlay is not None and overlay not in seen:
            seen.append(overlay)
            yield candidate, overlay


def keeping_writes(finding: Finding, run: Run, workspace: Workspace) -> Overlay | None:
    """The program with all its writes, and a copy of whatever backward saves: what it was written to compute."""
    scene = RepairContext(finding, run.report.records[finding.record], run.is_whole)
    statements = scene.statements(scene.frames("saved"))
    if not statements:
        return None
    first = scene.around(statements[0])[-1]
    rest = [one for one in (first, *scene.following(first)) if not isinstance(one, (*FUNCTIONS, ast.ClassDef))]
    for covered in (rest, rest[:1]):
        edits = [Replace(one, f"with {_COPYING}:\n    $0", (one,)) for one in covered]
        if (overlay := _edited(scene, edits, run, workspace)) is not None:
            return overlay
    return None


def _edited(scene: RepairContext, edits: Sequence[Edit], run: Run, workspace: Workspace) -> Overlay | None:
    by_file: dict[str, list[Edit]] = {}
    for edit in edits:
        by_file.setdefault(scene.file_of(edit.node), []).append(edit)
    if not all(map(is_own, by_file)):
        return None
    overlay = dict(run.overlay)
    try:
        for file, own in by_file.items():
            content = workspace.content(file, run.overlay, scene.record.sources[file])
            overlay[file] = rewritten(content, [*own, *_missing_import(scene.source.tree(file), own)])
    except UnfitError:
        return None
    return overlay


def _missing_import(module: ast.Module, edits: list[Edit]) -> list[Edit]:
    written = [
        edit.template if isinstance(edit, Replace) else edit.add or ""
        for edit in edits
        if isinstance(edit, (Replace, Decorate))
    ]
    if not any("torch." in text for text in written) or binds_globally(module, "torch"):
        return []
    body = module.body[has_docstring(module) :]
    first = next(one for one in body if not (isinstance(one, ast.ImportFrom) and one.module == "__future__"))
    from_torch = (one for one in body if isinstance(one, (ast.Import, ast.ImportFrom)) and "torch" in ast.unparse(one))
    return [inserted_before(next(from_torch, first), "import torch")]
