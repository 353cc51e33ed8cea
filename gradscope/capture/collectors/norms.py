"""Keeps the latest and the largest norm of each leaf's gradient, without a GradScaler's scale."""

from __future__ import annotations

import math

from gradscope.capture.collectors.protocol import Collector
from gradscope.capture.graphs.backward import BackwardCall


class GradientNorms(Collector):
    def after_backward(self, call: BackwardCall) -> None:
        scale, read = call.loss_scale(), call.gradient_norms()
        for leaf, norm in zip(read.leaves, read.norms, strict=True):
            if leaf is None:
                continue
            facts = leaf.facts
            if not math.isfinite(norm):
                facts.was_nonfinite = True
                if not call.is_scaled():  # a GradScaler overflows now and then, and skips that step
                    facts.last_norm = None
                continue
            norm /= scale
            facts.last_norm = norm
            if norm:
                facts.zero_gradients = 0
            else:
                if not facts.zero_gradients:
                    facts.zero_since = call.facts.iteration
                facts.zero_gradients += 1
            if norm > facts.peak_norm:
                facts.peak_norm = norm
