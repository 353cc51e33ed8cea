"""The candidates for each remedy that a finding can name, best first. A rule reads only evidence and syntax."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradscope.remedies.backward import (
    AddLosses,
    BindLoopVariable,
    CreateGraph,
    DetachShared,
    NonReentrant,
    RetainFirst,
)
from gradscope.remedies.gradients import AddZeroGrad, CloneGrad, MoveZeroGrad, RegisterModules, StepAfterBackward
from gradscope.remedies.old_graphs import (
    DetachCarried,
    DetachStored,
    EvaluateWithoutGrad,
    FreshDefault,
    MakeConstant,
    Recompute,
    ResetSum,
    UseFunctionalCall,
)
from gradscope.remedies.values import DetachUsed, KeepTensor, NoGradForInference, RemoveDetach, Rsample, StackTensors
from gradscope.remedies.writes import CloneSaved, DropInplace, MoveStep, MoveWrite, OutOfPlace, WriteWithoutGrad
from gradscope.repair.context import RepairContext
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

_Rule = Callable[[RepairContext], Iterator[Candidate]]

_RULES: dict[type, tuple[_Rule, ...]] = {
    DetachCarried: (carried.detach_between_iterations, carried.detach_on_entry),
    DetachStored: (stored.detach_stored, carried.detach_between_iterations, carried.empty_container),
    MakeConstant: (recompute.move_constant_term, stored.make_constant),
    ResetSum: (carried.reset_sum,),
    Recompute: (recompute.drop_cache, recompute.move_into_loop, recompute.make_property),
    FreshDefault: (small.fresh_default,),
    UseFunctionalCall: (small.detach_overwritten_weight,),
    DetachShared: (backward.detach_shared,),
    AddLosses: (backward.add_losses, backward.retain_first),
    RetainFirst: (backward.retain_first,),
    CreateGraph: (backward.create_graph,),
    OutOfPlace: (
        modes.constrain_leaf,
        writes.out_of_place,
        writes.drop_inplace,
        copies.clone_saved,
        copies.clone_view,
        modes.initialise_leaf,
    ),
    DropInplace: (writes.drop_inplace, copies.clone_saved),
    CloneSaved: (copies.clone_reads, copies.write_to_copy, copies.clone_saved),
    MoveStep: (order.delay_step, order.forward_after_step),
    MoveWrite: (order.delay_write,),
    WriteWithoutGrad: (modes.write_without_grad,),
    EvaluateWithoutGrad: (modes.evaluate_without_grad, stored.detach_stored),
    NoGradForInference: (modes.replace_inference_mode,),
    DetachUsed: (small.detach_used,),
    CloneGrad: (copies.clone_gradient,),
    AddZeroGrad: (lifecycle.add_zero_grad, lifecycle.clear_by_hand),
    MoveZeroGrad: (lifecycle.move_zero_grad,),
    StepAfterBackward: (lifecycle.step_after_backward,),
    RegisterModules: (small.register_modules,),
    StackTensors: (rewrapped.unwrap_loss, small.stack_tensors),
    KeepTensor: (rewrapped.unwrap_loss, small.keep_history),
    RemoveDetach: (rewrapped.unwrap_loss, small.keep_history),
    Rsample: (small.reparameterise,),
    NonReentrant: (small.non_reentrant,),
    BindLoopVariable: (small.bind_loop_variables,),
}


def candidates(context: RepairContext) -> Iterator[Candidate]:
    rules = _RULES.get(type(context.finding.remedy), ())
    # No run shows all that a write is for, such as a saved file. A flag on a layer is rarely set for the write's sake.
    prefers_copy = context.finding.code == "modified-inplace" and not isinstance(context.finding.remedy, DropInplace)
    doubtful = []
    for rule in rules if context.statement is not None else ():
        for candidate in rule(context):
            if candidate.alias_risk is AliasRisk.UNKNOWN and prefers_copy:
                doubtful.append(candidate)
            elif candidate.alias_risk is not AliasRisk.OTHERS:
                yield candidate
    yield from doubtful
