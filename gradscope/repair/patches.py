"""From a finding to the patched files of each of its candidates."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.findings import Finding
from gradscope.repair.edits import Candidate, Decorate, Edit, Replace, inserted_before
from gradscope.repair.rewrite import UnfitError, rewritten
from gradscope.repair.rules import candidates
from gradscope.repair.scene import Scene
from gradscope.repair.syntax import binds_globally, has_docstring
from gradscope.repair.trials import Overlay, Run
from gradscope.repair.workspace import Workspace, is_own


def patches_for(finding: Finding, run: Run, workspace: Workspace) -> Iterator[tuple[Candidate, Overlay]]:
    record = run.report.records[finding.record]
    scene = Scene(finding, record, run.is_whole)
    seen = [run.overlay]
    for candidate in candidates(scene):
        by_file: dict[str, list[Edit]] = {}
        for edit in candidate.edits:
            by_file.setdefault(scene.file_of(edit.node), []).append(edit)
        if not all(map(is_own, by_file)):
            continue
        overlay = dict(run.overlay)
        try:
            for file, edits in by_file.items():
                content = workspace.content(file, run.overlay, record.sources[file])
                overlay[file] = rewritten(content, [*edits, *_missing_import(scene.source.tree(file), edits)])
        except UnfitError:
            continue
        if overlay not in seen:
            seen.append(overlay)
            yield candidate, overlay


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
