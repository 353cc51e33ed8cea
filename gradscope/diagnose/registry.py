"""Every rule, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.rules import (
    autograd_error,
    backward_seed,
    batch_mixing,
    checkpoint,
    custom_function,
    cut_draws,
    cut_terms,
    double_activation,
    double_backward,
    flat_paths,
    follower_in_loss,
    future_leak,
    grad_aliasing,
    grad_clipping,
    grad_lifecycle,
    graph_cut,
    graph_growth,
    idle_updates,
    illegal_inplace,
    loss_broadcast,
    lost_gradients,
    lost_updates,
    missing_detach,
    modified_inplace,
    module_mode,
    needs_detach,
    no_grad_fn,
    nonfinite,
    not_optimized,
    only_regularized,
    out_of_memory,
    rebound_weights,
    spent_rates,
    stale_graph,
    uncleared_closure,
    unobserved,
    unrun_clips,
    unsynced_gradients,
    unused_input,
    unused_parameter,
    wrong_backward,
    zero_gradient,
)
from gradscope.diagnose.suspicions import Rule
from gradscope.findings import Finding
from gradscope.record.facts import Failure

# The first rule that recognises an exception explains it.
CRASH_RULES: tuple[Callable[[Evidence, Failure], Finding | None], ...] = (
    unobserved.explain,
    out_of_memory.explain,
    double_backward.explain,
    stale_graph.explain,
    checkpoint.explain,
    modified_inplace.explain,
    nonfinite.explain,
    custom_function.explain,
    backward_seed.explain,
    no_grad_fn.explain,
    unused_input.explain,
    illegal_inplace.explain,
    needs_detach.explain,
    unused_parameter.explain,
    not_optimized.explain,
    autograd_error.explain,
)


# Findings of one severity are shown in this order, so causes come before their usual symptoms.
SILENT_RULES: tuple[Rule[Any], ...] = (
    *nonfinite.RULES,
    *unobserved.RULES,
    *checkpoint.RULES,
    *wrong_backward.RULES,
    *batch_mixing.RULES,
    *future_leak.RULES,
    *stale_graph.RULES,
    *graph_growth.RULES,
    *modified_inplace.RULES,
    *grad_aliasing.RULES,
    *idle_updates.RULES,
    *follower_in_loss.RULES,
    *not_optimized.RULES,
    *rebound_weights.RULES,
    *graph_cut.RULES,
    *flat_paths.RULES,
    *cut_draws.RULES,
    *cut_terms.RULES,
    *only_regularized.RULES,
    *missing_detach.RULES,
    *unused_parameter.RULES,
    *uncleared_closure.RULES,
    *grad_lifecycle.RULES,
    *lost_gradients.RULES,
    *unsynced_gradients.RULES,
    *grad_clipping.RULES,
    *unrun_clips.RULES,
    *spent_rates.RULES,
    *zero_gradient.RULES,
    *lost_updates.RULES,
    *loss_broadcast.RULES,
    *double_activation.RULES,
    *module_mode.RULES,
)
