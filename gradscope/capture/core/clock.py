"""The time of a run: its operations, nodes, forward phases and iterations. `Loop` says when an iteration ends."""

from __future__ import annotations

from typing import ClassVar


class ForwardPhase:
    """The time between two backward calls, within one iteration."""

    __slots__ = ("iteration",)

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


class Clock:
    __slots__ = (
        "backward_depth", "is_after_step", "is_in_step", "iteration", "last_backward", "may_be_at_boundary", "nodes",
        "order", "phase", "seen_tensor_ids", "used_parameter_ids",
    )  # fmt: skip
    _resume_at: ClassVar[int] = 0  # the nodes of an earlier trace may live on, and must seem older

    def __init__(self) -> None:
        self.order = Clock._resume_at  # counts events; the observer inlines `tick`
        self.nodes = 0
        self.iteration = 1
        self.phase = ForwardPhase(1)
        self.backward_depth = 0
        self.last_backward = 0  # when the latest call of the script's own returned
        self.is_after_step = False  # no backward call has begun since the latest step ended
        self.is_in_step = False
        self.may_be_at_boundary = False  # the next operation must be shown to `Loop`, or the trace is over
        # The ids of this phase's results and used leaves: operands that tell nothing new. An older tensor cannot
        # have one of these ids, and a newer one with no `grad_fn` loses it as it gets its `Value`.
        self.seen_tensor_ids: set[int] = set()
        self.used_parameter_ids: set[int] = set()  # the same for `nn.Parameter`, which has no phase

    def tick(self) -> int:
        self.order += 1
        return self.order

    def next_phase(self) -> None:
        self.phase = ForwardPhase(self.iteration)
        self.seen_tensor_ids.clear()

    def next_iteration(self) -> None:
        self.iteration += 1
        self.next_phase()

    def back_to_first_iteration(self) -> None:
        self.iteration = self.phase.iteration = 1

    def stop(self) -> None:
        self.may_be_at_boundary = True
        Clock._resume_at = max(Clock._resume_at, self.order)
