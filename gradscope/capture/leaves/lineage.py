"""What is known of a tensor that was made in one of the first calls of its line."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradscope.capture.stacks.sites import CallSite
from gradscope.record.loss_inputs import Scale


@dataclass(frozen=True, slots=True)
class Scaled:
    """Says that a tensor holds probabilities, log-probabilities or logits."""

    scale: Scale
    op: str  # that made them so
    site: CallSite
    axis: int | None = None  # that a softmax normalised, from the end; None once the layout has changed
    is_changed: bool = False  # scaled or averaged since


@dataclass(slots=True, eq=False)
class Lineage:
    shaped_at: CallSite | None  # the operation that gave the tensor its shape
    shaped_by: str = ""
    made_by: str = ""  # the latest operation
    source: object = field(default_factory=object)  # shared with the tensors that differ only in layout or by a formula
    sum_of: object = None  # the source of the tensor that it is a sum of
    scaled: Scaled | None = None
    version: int = 0  # of the tensor; `scaled` does not hold for a later one
    trails: frozenset[object] = frozenset()  # see `collectors.lineages.Trail`
