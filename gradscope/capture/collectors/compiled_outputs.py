"""Tells whether a compiled region returned probabilities, log-probabilities or logits, from its captured graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradscope import op_families as families
from gradscope.capture.leaves.lineage import Scaled
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.record.loss_inputs import Scale

_SCALES: dict[str, Scale] = {
    "softmax": "probabilities",
    "sigmoid": "probabilities",
    "log_softmax": "log-probabilities",
    **dict.fromkeys(families.LAYERS, "logits"),
}
_KEEP_VALUES = families.COPIES | families.RESHAPES | families.TRANSPOSES


class CompiledOutputs:
    """A region's results come in no known order, so they are matched by shape, and all of one shape must agree."""

    def __init__(self) -> None:
        self._outputs: list[tuple[tuple[int | None, ...], Scaled | None]] = []

    def note_graph(self, graph: Any, site_of: Callable[[Any], CallSite | None]) -> None:
        for output in (node for node in graph.nodes if node.op == "output"):
            for node in output.all_input_nodes:
                example = node.meta.get("example_value")
                if isinstance(example, Tensor) and not example.is_nested:
                    # Reading a symbolic size would make the compiler specialise on it.
                    shape = tuple(size if type(size) is int else None for size in example.shape)
                    self._outputs.append((shape, _scale_of(node, site_of)))

    def scale_of(self, tensor: Tensor) -> Scaled | None:
        if not self._outputs or type(internals.grad_fn_of(tensor)).__name__ != internals.COMPILED_NODE:
            return None
        matches = [scaled for shape, scaled in self._outputs if _fits(shape, tensor)]
        if matches and all(scaled and matches[0] and scaled.scale == matches[0].scale for scaled in matches):
            return matches[0]
        return None


def _fits(shape: tuple[int | None, ...], tensor: Tensor) -> bool:
    if len(shape) != tensor.dim():
        return False
    return all(size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True))


def _name_of(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _scale_of(node: Any, site_of: Callable[[Any], CallSite | None]) -> Scaled | None:
    has_other_uses = len(node.users) > 1
    while _name_of(node) in _KEEP_VALUES and node.all_input_nodes:
        node = node.all_input_nodes[0]
        has_other_uses = has_other_uses or len(node.users) > 1
    name, site = _name_of(node), site_of(node)
    if name not in _SCALES or site is None or has_other_uses:  # what those uses do to it is not followed
        return None
    return Scaled(_SCALES[name], name, site)
