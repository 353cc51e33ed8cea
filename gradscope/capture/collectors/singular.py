"""Which nodes can turn a finite gradient into NaN or inf while the loss is finite."""

from __future__ import annotations

from gradscope import ops
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk
from gradscope.ops import Trait

NODES_BEFORE_MASK = 4


def nodes_to_watch(nodes: list[AutogradNode]) -> list[int]:
    watched: set[AutogradNode] = set()
    for node in nodes:
        op = ops.of_node(type(node).__name__)
        if (internals.custom_function(node) or op.has(Trait.SINGULAR)) and not _is_smooth(node, op):
            watched.add(node)
        elif op.has(Trait.MASKS):  # a NaN that it hides from the loss meets a zero gradient just before it
            watched.update(walk([node], NODES_BEFORE_MASK)[1:NODES_BEFORE_MASK])
    return [index for index, node in enumerate(nodes) if node in watched]


def _is_smooth(node: AutogradNode, op: ops.Op) -> bool:
    """Whether this is a whole power, or a division by a constant number."""
    exponent = internals.saved_number(node, "exponent")
    if isinstance(exponent, (int, float)):
        return exponent >= 1 and exponent == int(exponent)
    if op.name == "div" and all(child is None for child, _ in node.next_functions[1:]):
        divisor = dict(internals.saved_tensors(node, hooks_used=True)).get("other")
        return divisor is not None and not divisor.dim()
    return False
