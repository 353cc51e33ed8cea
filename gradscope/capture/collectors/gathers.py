"""Follows values through `all_gather`, whose results have no `grad_fn`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, is_grad_enabled

from gradscope.capture.collectors.watching import NEVER, OperationCall, OperationCollector
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.core.stamps import stamp_of
from gradscope.capture.graphs.backward import BackwardCall
from gradscope.capture.leaves.values import Values
from gradscope.capture.tensors.cuts import SOURCE_SEARCH_NODES, SOURCE_SEARCHES, Cuts
from gradscope.capture.torchapi.arguments import tensors_in
from gradscope.capture.torchapi.internals import AccumulateGrad, grad_fn_of
from gradscope.capture.torchapi.walk import walk
from gradscope.record.facts import Cut

_KEYWORDS = {  # of the results and of the input
    "all_gather": ("tensor_list", "tensor"),
    "all_gather_into_tensor": ("output_tensor", "input_tensor"),
    "all_gather_single": ("output_tensor", "input_tensor"),
}


@dataclass(frozen=True)
class _Sent:
    """A gathered tensor. Its nodes are known by when they were made, since holding one would keep its graph alive."""

    cut: Cut
    bit: int
    order: int
    output_nr: int
    earlier_orders: set[int]  # of the nodes behind it


class Gathers(OperationCollector):
    hears_routine = False

    def __init__(self, context: Context, clock: Clock, values: Values, cuts: Cuts) -> None:
        self._record = context.record
        self._sent: list[_Sent] = []  # in this iteration
        self._clock = clock
        self._values = values
        self._cuts = cuts

    def watches(self, name: str) -> bool:
        return name in _KEYWORDS

    def after_operation(self, call: OperationCall) -> int:
        results, sent = _KEYWORDS[call.name]
        tensor = call.argument(1, sent)
        if not isinstance(tensor, Tensor) or "function" in call.site.stack.within:
            return NEVER  # a custom Function has a backward of its own
        value = self._values.get(tensor)
        bits = self._cuts.gather("all_gather", call.site, tensor, value.cut_bits if value else 0)
        if bits:
            for result in tensors_in([call.argument(0, results)], []):
                copy = self._values.ensure(result)
                copy.cut_bits = bits
                if copy.base:
                    copy.base.cut_bits |= bits
            self._remember(tensor, bits)
        return self._clock.iteration

    def before_backward(self, call: BackwardCall) -> None:
        for sent in self._sent:
            if _reaches(call, sent):
                sent.cut.local_in_loss = True
            elif call.cut_bits & sent.bit and sent.cut.local_in_loss is None:
                sent.cut.local_in_loss = False

    def iteration_ended(self, iteration: int) -> None:
        self._sent.clear()

    def _remember(self, tensor: Tensor, bit: int) -> None:
        node = grad_fn_of(tensor)
        stamp = stamp_of(node)
        if node is None or stamp is None or not is_grad_enabled():  # under no_grad the script asks for a constant
            return
        cut = self._record.cuts[bit.bit_length() - 1]
        if cut.count in SOURCE_SEARCHES and not cut.local_in_loss:
            computed = [behind for behind in walk([node], SOURCE_SEARCH_NODES) if type(behind) is not AccumulateGrad]
            orders = {earlier.order for earlier in map(stamp_of, computed) if earlier}
            self._sent.append(_Sent(cut, bit, stamp.order, tensor.output_nr, orders))
            self.hear_routine(True)


def _reaches(call: BackwardCall, sent: _Sent) -> bool:
    """Whether a gradient arrives at the tensor, or at what it was made from: scripts often send a padded copy."""
    orders = {stamp.order for stamp in call.stamps}
    if sent.order not in orders:
        return not orders.isdisjoint(sent.earlier_orders)
    # Its node may have several results, as that of `chunk` has.
    edges = [edge for node in call.nodes for edge in node.next_functions] + [(root, 0) for root in call.roots]
    return any(
        output_nr == sent.output_nr and (stamp := stamp_of(node)) and stamp.order == sent.order
        for node, output_nr in edges
    )
