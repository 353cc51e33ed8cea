"""Ends iterations, and announces them.

An iteration ends when, after a backward call or an optimizer step, the program jumps back and builds new nodes.
Hooks tell the loop what happens. Noticing an end and announcing it are apart, since the listener may raise
`SystemExit`, which only a hook can pass to the script, outside `guarded`.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

from gradscope.capture.collectors.protocol import Collectors
from gradscope.capture.core.clock import Clock
from gradscope.capture.core.context import Context
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended


class Loop:
    def __init__(
        self,
        context: Context,
        clock: Clock,
        collectors: Collectors,
        on_iteration: Callable[[int], None] | None,
        on_backward: Callable[[], None] | None,
    ) -> None:
        self._context = context
        self._clock = clock
        self._collectors = collectors
        self._on_iteration = on_iteration
        self._on_backward = on_backward
        self.last_update_site: CallSite | None = None  # the latest call that may have been the iteration's last
        self.unannounced: list[int] = []  # iterations that are over
        self.training_threads: set[int] = set()  # those that have called backward or stepped
        self._update_sites: list[CallSite] = []  # of this iteration
        self._loop_ends: set[CallSite] = set()  # that have ended an iteration
        self._jumps: dict[tuple[CallSite, CallSite], bool] = {}
        self._latest_backward: dict[CallSite, int] = {}  # when each line last called backward
        self._latest_step: dict[int, tuple[CallSite, int, int]] = {}  # by optimizer: line, iteration and nodes made
        self._is_by_hand = False
        self._nodes_between_iterations = 0
        self._stopped_at: int | None = None
        self._guessed_iteration = 0  # it began in code that had not run before, such as a notebook's next cell

    @property
    def iterations(self) -> int:
        """How many iterations have begun."""
        if self._stopped_at is not None:
            return self._stopped_at
        clock = self._clock
        if self.last_update_site is not None or clock.backward_depth:
            return clock.iteration
        if clock.nodes == self._nodes_between_iterations or clock.iteration == self._guessed_iteration:
            return clock.iteration - 1
        return clock.iteration

    def before_operation(self, site: CallSite) -> None:
        """An operation that the observer sees is about to build nodes."""
        self._end(self._iterations_ended_at(site))

    def before_unobserved_node(self, site: CallSite) -> None:
        """A node is being made elsewhere. Nothing may be raised from there, so the announcement has to wait."""
        for _ in range(self._iterations_ended_at(site)):
            self._end(1)
            self._close_iteration()

    def before_backward(self, site: CallSite, last_weight_update: int) -> None:
        """A line that calls backward again after an update ends the iteration, even with no new node."""
        self._note_thread()
        if self._has_updated_at(site) and last_weight_update > self._latest_backward.get(site, last_weight_update):
            self._end(1)
        self._latest_backward[site] = self._clock.order

    def after_backward(self, site: CallSite, may_be_last: bool) -> None:
        self._clock.next_phase()
        if may_be_last:
            self._note_update_site(site)

    def before_step(self, optimizer: int, site: CallSite) -> None:
        """An optimizer that steps again from the same line ends the iteration."""
        self._note_thread()
        clock = self._clock
        earlier_site, iteration, nodes = self._latest_step.get(optimizer, (site, 0, 0))
        if iteration != clock.iteration or self._is_by_hand or self.unannounced or clock.backward_depth:
            return
        if self._has_updated_at(site) or (earlier_site.stack.span == site.stack.span and clock.nodes > nodes):
            self._end(1)

    def after_step(self, optimizer: int, site: CallSite) -> None:
        self._latest_step[optimizer] = site, self._clock.iteration, self._clock.nodes
        if not self._clock.backward_depth:
            self._note_update_site(site)

    def quiet_backward(self, site: CallSite, has_new_nodes: bool, may_be_last: bool) -> None:
        """A backward call is about to run in an iteration whose operations are not seen."""
        if has_new_nodes:
            self.before_unobserved_node(site)
        if may_be_last:
            self._note_update_site(site)

    def end_after_step(self) -> None:
        """End the iteration at a step that is known to be its last call. The announcement has to wait."""
        if not self._is_by_hand:
            self._end(1)
            self._close_iteration()
            self._nodes_between_iterations = self._clock.nodes

    @property
    def is_between_iterations(self) -> bool:
        return self._clock.nodes == self._nodes_between_iterations and self.last_update_site is None

    def step_by_hand(self) -> None:
        """End an iteration for `gradscope.step()`. From the first such call on, none is inferred."""
        if not self._is_by_hand:
            self._clock.back_to_first_iteration()
            self._collectors.iterations_merged()
        self._is_by_hand, self.last_update_site, self._guessed_iteration = True, None, 0
        self._end(1)
        self.announce()
        self._nodes_between_iterations = self._clock.nodes

    def announce(self) -> None:
        """Tell the listener of the iterations that are over, and close them. It may end the script from here."""
        if not self.unannounced:
            return
        clock, context = self._clock, self._context
        if not (self._is_by_hand or get_ident() in self.training_threads):  # ending this thread would not end the loop
            while clock.iteration in self.unannounced and context.active:
                context.guarded(self._close_iteration)
            return
        while self.unannounced and not clock.backward_depth:
            iteration = self.unannounced.pop(0)
            try:
                if self._on_iteration is not None:
                    self._on_iteration(iteration)
            except BaseException:
                self._stopped_at, self.last_update_site = iteration, None
                self.unannounced.clear()
                raise
            if iteration == clock.iteration:
                context.guarded(self._close_iteration)

    def announce_backward(self) -> None:
        """Tell the listener that a backward call of the script's own has filled its gradients."""
        if self._on_backward is not None and not self._clock.backward_depth:
            self._on_backward()

    def _note_thread(self) -> None:
        # While a node runs, this may be one of the engine's device threads.
        if get_ident() not in self.training_threads and internals.running_node() is None:
            self.training_threads.add(get_ident())

    def _note_update_site(self, site: CallSite) -> None:
        if not self._is_by_hand:
            self.last_update_site, self._clock.may_be_at_boundary = site, True
            if site not in self._update_sites:
                self._update_sites.append(site)

    def _has_updated_at(self, site: CallSite) -> bool:
        return not self._clock.backward_depth and site in self._update_sites

    def _iterations_ended_at(self, site: CallSite) -> int:
        """How many iterations are over, given that new work begins at `site`."""
        last = self.last_update_site
        if last is None or self._clock.backward_depth or not self._jumped_back(last, site):
            return 0
        if not site.made and _have_no_common_caller(last, site):
            self._guessed_iteration = self._clock.iteration + 1
        # One loop's last pass and the next loop's first have no jump between them.
        for earlier in self._update_sites:
            if earlier is not last and earlier in self._loop_ends and not self._jumped_back(earlier, site):
                return 2
        return 1

    def _end(self, count: int) -> None:
        iteration = self._clock.iteration
        if iteration not in self.unannounced:
            self.unannounced += range(iteration, iteration + count)
        self._clock.may_be_at_boundary = True

    def _close_iteration(self) -> None:
        iteration = self._clock.iteration
        if not self._context.quiet:
            with suspended():
                self._collectors.iteration_ended(iteration, iteration.bit_count() > 1)
        if self.last_update_site is not None:
            self._loop_ends.add(self.last_update_site)
        self.last_update_site = None
        self._update_sites.clear()
        self._clock.next_iteration()
        self._context.thread.cuts_under_switch = 0
        if iteration.bit_count() == 1:
            self._context.is_distributed()  # the process group may be gone when the record is taken

    def _jumped_back(self, earlier: CallSite, later: CallSite) -> bool:
        jumped = self._jumps.get((earlier, later))
        if jumped is None:
            jumped = self._jumps[earlier, later] = _lies_before(later, earlier) or _calls_back(earlier, later)
        return jumped


def _lies_before(site: CallSite, other: CallSite) -> bool:
    """Whether the program must have jumped back to get from `other` to `site`."""
    for (code, position, offset), (other_code, other_position, other_offset) in zip(
        site.path, other.path, strict=False
    ):
        if code != other_code:
            break
        if position != other_position:
            return offset < other_offset
    return True


def _have_no_common_caller(earlier: CallSite, later: CallSite) -> bool:
    """Whether two calls come from different top-level code of the user's, so that no jump can be seen between them."""
    first, second = earlier.stack.frames[:1], later.stack.frames[:1]
    return bool(first and second) and first[0].function == second[0].function and first[0].file != second[0].file


def _calls_back(earlier: CallSite, later: CallSite) -> bool:
    """Whether a framework that made the backward call has entered the user's code again, by whichever branch."""
    outer, inner = earlier.stack.frames, later.stack.frames
    return len(inner) > len(outer) and inner[: len(outer)] == outer
