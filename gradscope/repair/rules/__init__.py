"""The candidates for each remedy that a finding can name, best first. A rule reads only evidence and syntax."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradscope.repair.edits import AliasRisk, Candidate
from gradscope.repair.rules import (
    backward,
    carried,
    copies,
    lifecycle,
    modes,
    order,
    recompute,
    rewrapped,
    small,
    stored,
    writes,
)
from gradscope.repair.scene import RepairContext

_Rule = Callable[[RepairContext], Iterator[Candidate]]

_RULES: dict[str, tuple[_Rule, ...]] = {
    "detach-carried": (carried.detach_between_iterations, carried.detach_on_entry),
    "detach-stored": (stored.detach_stored, carried.detach_between_iterations, carried.empty_container),
    "detach-made": (recompute.move_constant_term, stored.make_constant),
    "reset-sum": (carried.reset_sum,),
    "recompute": (recompute.drop_cache, recompute.move_into_loop, recompute.make_property),
    "fresh-container": (small.fresh_default,),
    "functional-call": (small.detach_overwritten_weight,),
    "detach-shared": (backward.detach_shared,),
    "add-losses": (backward.add_losses, backward.retain_first),
    "retain-first": (backward.retain_first,),
    "create-graph": (backward.create_graph,),
    "out-of-place": (
        modes.constrain_leaf,
        writes.out_of_place,
        writes.drop_inplace,
        copies.clone_saved,
        copies.clone_view,
        modes.initialise_leaf,
    ),
    "drop-inplace": (writes.drop_inplace, copies.clone_saved),
    "clone-saved": (copies.clone_reads, copies.write_to_copy, copies.clone_saved),
    "move-step": (order.delay_step, order.forward_after_step),
    "move-write": (order.delay_write,),
    "no-grad": (modes.write_without_grad, modes.evaluate_without_grad, stored.detach_stored),
    "no-grad-for-inference": (modes.replace_inference_mode,),
    "detach-used": (small.detach_used,),
    "clone-grad": (copies.clone_gradient,),
    "add-zero-grad": (lifecycle.add_zero_grad, lifecycle.clear_by_hand),
    "move-zero-grad": (lifecycle.move_zero_grad,),
    "step-after-backward": (lifecycle.step_after_backward,),
    "module-list": (small.register_modules,),
    "stack": (rewrapped.unwrap_loss, small.stack_tensors),
    "keep-tensor": (rewrapped.unwrap_loss, small.keep_history),
    "remove-detach": (rewrapped.unwrap_loss, small.keep_history),
    "rsample": (small.reparameterise,),
    "non-reentrant": (small.non_reentrant,),
    "bind-late-variable": (small.bind_loop_variables,),
}


def candidates(scene: RepairContext) -> Iterator[Candidate]:
    rules = _RULES.get(scene.finding.remedy, ())
    # No run shows all that a write is for, such as a saved file. A flag on a layer is rarely set for the write's sake.
    prefers_copy = scene.finding.code == "modified-inplace" and scene.finding.remedy != "drop-inplace"
    doubtful = []
    for rule in rules if scene.statement is not None else ():
        for candidate in rule(scene):
            if candidate.audience is AliasRisk.UNKNOWN and prefers_copy:
                doubtful.append(candidate)
            elif candidate.audience is not AliasRisk.OTHERS:
                yield candidate
    yield from doubtful
