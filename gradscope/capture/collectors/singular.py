"""Which nodes can turn a finite gradient into NaN or inf while the loss is finite."""

from __future__ import annotations

import functools
import re

from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.capture.torchapi.walk import walk

_SINGULAR = re.compile(
    "(Sqrt|Rsqrt|Log|Log2|Log10|Log1P|Logit|Xlogy|Pow|Div|Reciprocal|Acos|Asin|Acosh|Atanh|Atan2|Tan|Exp|Expm1|Std"
    "|StdMean|Var|Norm|Cdist|Pdist|EuclideanDist|Hypot|Linalg.*|Cholesky.*|Logsumexp|Logaddexp|Logcumsumexp|Lgamma"
    "|Digamma|Erfinv|Angle|Prod|Cumprod|CtcLoss|BinaryCrossEntropy|Special.*)Backward"
)
# These can hide a NaN from the loss, which then meets a zero gradient in the operations just before them.
_MASKING = re.compile("(Where|MaskedFill|MaskedSelect|Index|IndexPut|Nansum|NanToNum)Backward")
NODES_BEFORE_MASK = 4


@functools.cache
def _category(name: str) -> str:
    if _SINGULAR.match(name):
        return "singular"
    return "masking" if _MASKING.match(name) else ""


def nodes_to_watch(nodes: list[AutogradNode]) -> list[int]:
    watched: set[AutogradNode] = set()
    for node in nodes:
        category = "singular" if internals.custom_function(node) else _category(type(node).__name__)
        if category == "singular" and not _is_smooth(node):
            watched.add(node)
        elif category == "masking":
            watched.update(walk([node], NODES_BEFORE_MASK)[1:NODES_BEFORE_MASK])
    return [index for index, node in enumerate(nodes) if node in watched] if watched else []


def _is_smooth(node: AutogradNode) -> bool:
    exponent = internals.saved_number(node, "exponent")
    if isinstance(exponent, (int, float)):
        return exponent >= 1 and exponent == int(exponent)
    if type(node).__name__.startswith("Div") and all(child is None for child, _ in node.next_functions[1:]):
        divisor = dict(internals.saved_tensors(node, hooks_used=True)).get("other")
        return divisor is not None and not divisor.dim()
    return False
