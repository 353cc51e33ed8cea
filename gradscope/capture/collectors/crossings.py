"""Notes tensors that were made before the latest backward call and enter a new operation."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import Stamp, Stamps, stamp_of
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.torchapi import internals
from gradscope.record.facts import Crossing

MOST_CROSSINGS = 2000
MOST_NAMED_CROSSINGS = 200
SEARCHED_OPERANDS = 64


class Crossings:
    def __init__(self, context: Context, stamps: Stamps, variables: Variables) -> None:
        self._crossings = context.record.crossings
        self._gaps = context.gaps
        self._stamps = stamps
        self._variables = variables
        self._known: set[tuple[int, int]] = set()

    def note(self, stamp: Stamp, site: CallSite, tensor: Tensor, operands: list[Tensor] | None) -> None:
        """Note an old tensor at `site`. Without `operands`, it was the target of a write."""
        key = self._stamps.adopt(stamp).site.id, site.id
        if key in self._known:
            return
        if len(self._known) >= MOST_CROSSINGS:
            self._gaps.note("crossings")
            return
        self._known.add(key)
        crossing = Crossing(*key, declared=isinstance(tensor, Parameter))
        self._crossings.append(crossing)
        if len(self._known) > MOST_NAMED_CROSSINGS:
            self._gaps.note("name-searches")
            return
        carriers = _carriers(stamp, tensor, operands)
        names = self._variables.names_of(carriers)
        crossing.names = tuple(dict.fromkeys(name for carrier in carriers for name in names[id(carrier)]))


def _carriers(stamp: Stamp, tensor: Tensor, operands: list[Tensor] | None) -> list[Tensor]:
    """The tensors that carry the old node in. One call may have made several, such as an LSTM's two states."""
    if operands is None:
        base = internals.base_of(tensor)
        return [tensor] if base is None else [tensor, base]
    carriers = []
    for operand in operands[:SEARCHED_OPERANDS]:
        made = stamp_of(operand.grad_fn)
        if made and made.order == stamp.order:
            carriers.append(operand)
    return carriers
