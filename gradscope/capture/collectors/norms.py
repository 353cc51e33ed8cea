"""Keeps the latest and the largest norm of each leaf's gradient."""

from __future__ import annotations

import math

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.graphs.backward import BackwardCall


class GradientNorms(Collector):
    def after_backward(self, call: BackwardCall) -> None:
        for leaf, _, norm in call.gradient_norms():
            if leaf is None:
                continue
            facts = leaf.facts
            if not math.isfinite(norm):
                facts.last_norm, facts.was_nonfinite = None, True
                continue
            facts.last_norm = norm
            if norm > facts.peak_norm:
                facts.peak_norm = norm
