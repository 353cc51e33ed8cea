"""Collectors that hear of chosen operations."""

import pytest
from programs import run

from gradscope.capture.collectors.watching import NEVER, OperationCollector, Watches

TRAINING = """
model = mlp(); optimizer = sgd(model)
for step in range(8):
    optimizer.zero_grad(); F.smooth_l1_loss(model(x), y, beta=0.5).backward(); optimizer.step()
"""


class Listener(OperationCollector):
    def __init__(self, schedule):
        self.schedule, self.heard = schedule, []

    def watches(self, name):
        return name == "smooth_l1_loss"

    def after_operation(self, call):
        self.heard.append((self.clock.iteration, call.argument(1, "target").shape, call.argument(5, "beta")))
        return self.schedule(self)


@pytest.fixture
def listen(monkeypatch):
    def trace_with(*listeners, faults=0):
        add = Watches.add

        def add_listeners(watches, collectors):
            for listener in listeners:
                listener.watches_of_run, listener.clock = watches, watches._clock
            add(watches, [*collectors, *listeners])

        monkeypatch.setattr(Watches, "add", add_listeners)
        return run(TRAINING, faults=faults)

    return trace_with


def test_each_collector_hears_on_its_own_schedule(listen):
    once, doubling = Listener(lambda _: NEVER), Listener(lambda self: 2 * self.clock.iteration)
    listen(once, doubling)
    assert once.heard == [(1, (6, 1), 0.5)]
    assert [iteration for iteration, *_ in doubling.heard] == [1, 2, 4, 8]


def test_a_woken_collector_hears_again(listen):
    sleeper = Listener(lambda _: NEVER)

    def wake_in_the_third(self):
        if self.clock.iteration == 3:
            self.watches_of_run.wake(sleeper)
        return self.clock.iteration

    listen(sleeper, Listener(wake_in_the_third))
    assert [iteration for iteration, *_ in sleeper.heard] == [1, 4]


def test_a_collector_that_fails_is_not_asked_again(listen):
    failing = Listener(lambda _: 1 / 0)
    assert listen(failing, faults=1).error is None
    assert len(failing.heard) == 1
