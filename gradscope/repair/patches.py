"""From a finding to the patched files of each of its candidates."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradscope.findings import Finding
from gradscope.record.model import Record
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import Candidate, Decorate, Edit, Replace, inserted_before
from gradscope.repair.rewrite import UnfitError, rewritten
from gradscope.repair.rules import candidates
from gradscope.repair.workspace import Workspace, is_own
from gradscope.source.files import FUNCTIONS, Source
from gradscope.source.syntax import binds_globally, has_docstring
from gradscope.trial.result import Overlay, Trial

_COPYING = "torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy)"


def patches_for(context: RepairContext, trial: Trial, workspace: Workspace) -> Iterator[tuple[Candidate, Overlay]]:
    seen = [trial.overlay]
    for candidate in candidates(context):
        overlay = edited(context.record, context.source, candidate.edits, trial.overlay, workspace)
        if overlay is not None and overlay not in seen:
            seen.append(overlay)
            yield candidate, overlay


def keeping_writes(finding: Finding, trial: Trial, workspace: Workspace) -> Overlay | None:
    """The program with all its writes, and a copy of whatever backward saves: what it was written to compute."""
    context = RepairContext(finding, trial.report.records[finding.record])
    statements = context.statements(context.frames("saved"))
    if not statements:
        return None
    first = context.source.around(statements[0])[-1]
    rest = [
        statement
        for statement in (first, *context.source.following(first))
        if not isinstance(statement, (*FUNCTIONS, ast.ClassDef))
    ]
    for covered in (rest, rest[:1]):
        edits = [Replace(statement, f"with {_COPYING}:\n    $0", (statement,)) for statement in covered]
        if (overlay := edited(context.record, context.source, edits, trial.overlay, workspace)) is not None:
            return overlay
    return None


def edited(
    record: Record, source: Source, edits: Sequence[Edit], earlier: Overlay, workspace: Workspace
) -> Overlay | None:
    """The `earlier` patches with these edits on top; None if they cannot be made."""
    by_file: dict[str, list[Edit]] = {}
    for edit in edits:
        by_file.setdefault(source.file_of(edit.node), []).append(edit)
    if not all(map(is_own, by_file)):
        return None
    overlay = dict(earlier)
    try:
        for file, own in by_file.items():
            content = workspace.content(file, earlier, record.sources[file])
            overlay[file] = rewritten(content, [*own, *_missing_import(source.tree(file), own)])
    except UnfitError:
        return None
    return overlay


def _missing_import(module: ast.Module, edits: list[Edit]) -> list[Edit]:
    written = [
        edit.template if isinstance(edit, Replace) else edit.add or ""
        for edit in edits
        if isinstance(edit, (Replace, Decorate))
    ]
    if not any("torch." in text.replace("from torch.", "") for text in written) or binds_globally(module, "torch"):
        return []
    body = module.body[has_docstring(module) :]
    first = next(
        statement
        for statement in body
        if not (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")
    )
    from_torch = (
        statement
        for statement in body
        if isinstance(statement, (ast.Import, ast.ImportFrom)) and "torch" in ast.unparse(statement)
    )
    return [inserted_before(next(from_torch, first), "import torch")]
