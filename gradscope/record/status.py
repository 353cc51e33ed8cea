"""What became of each parameter in a run. Rules, pages and repairs all take these definitions from here."""

from __future__ import annotations

from dataclasses import dataclass

from gradscope.record.model import Record
from gradscope.record.training import Parameter


@dataclass(frozen=True)
class ParameterStatus:
    facts: Parameter
    got_gradient: bool  # in `.grad`, or as an input of `autograd.grad`
    stepped: bool  # an optimizer that holds it has stepped
    trained: bool  # an optimizer holds it, or the script updates it by hand and computes its gradient
    ran_in_training: bool  # an operation used it before the last backward call

    @property
    def expects_gradient(self) -> bool:
        return self.facts.trainable and self.stepped

    @property
    def without_gradient(self) -> bool:
        """It is stepped without ever having a gradient, and neither a hook nor a moving average updates it."""
        return self.expects_gradient and not (self.got_gradient or self.facts.exposed or self.facts.moved)

    @property
    def never_moved(self) -> bool:
        """It is stepped, and still has the values that it started with."""
        return self.expects_gradient and self.facts.unmoved and self.facts.instances == 1


def parameter_statuses(record: Record) -> list[ParameterStatus]:
    """A status for each of `record.parameters`."""
    last_backward = max((call.order for call in record.calls), default=-1)
    statuses = []
    for parameter in record.parameters:
        got_gradient = parameter.gradients > 0 or parameter.differentiated
        statuses.append(
            ParameterStatus(
                parameter,
                got_gradient=got_gradient,
                stepped=any(record.optimizers[index].steps for index in parameter.optimizers),
                trained=bool(parameter.optimizers) or (parameter.updated is not None and got_gradient),
                ran_in_training=parameter.used is not None and parameter.used_order < last_backward,
            )
        )
    return statuses
