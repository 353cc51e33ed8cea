"""Parameters that an optimizer holds and that never get a gradient."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope.diagnose import cuts
from gradscope.diagnose.cuts import CutPath
from gradscope.diagnose.evidence import Evidence
from gradscope.record.graph import Backward, ParameterId


def without_gradient(evidence: Evidence) -> set[ParameterId]:
    """Left out are those that move by other means, such as a moving average."""
    return evidence.parameters_where(lambda status: status.without_gradient)


def cuts_before(
    evidence: Evidence, parameters: set[ParameterId]
) -> Iterator[tuple[CutPath, Backward, set[ParameterId]]]:
    """The cuts through which these parameters' values reach a loss, each with the parameters that it explains."""
    left = set(parameters)
    for summary in evidence.record.calls if left else ():
        found = cuts.observed(evidence, summary.cuts) + cuts.inferred(evidence, summary.first.stack)
        found = [cut for cut in found if cut.mark.kind != "frozen"]
        # Of cuts that explain as much, a written-out detach is the likeliest to be meant.
        while cut := max(
            found, key=lambda one: (len(one.sources & left), one.mark.kind != "detach", one.mark.order), default=None
        ):
            if not (explained := cut.sources & left):
                break
            left -= explained
            yield cut, summary.first, explained
