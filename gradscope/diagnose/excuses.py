"""The excuses that several rules share. A rule lists those that bear on it in `Rule.excuses`."""

from __future__ import annotations

from gradscope.diagnose.suspicions import Excuse, ParameterExcuse

CLOSURE_BY_HAND = Excuse("dismissed", "the script calls the optimizer's closure itself, as for the value of the loss")

GOT_GRADIENT = ParameterExcuse(
    Excuse("dismissed", "the parameters get a gradient in another process"),
    lambda status: status.got_gradient,
)
HOOKED = ParameterExcuse(
    Excuse("dismissed", "a hook or a shared buffer sees the gradients, and may use them"),
    lambda status: status.facts.exposed,
)
MOVED = ParameterExcuse(
    Excuse("dismissed", "the parameters are updated by other means"),
    lambda status: status.facts.moved,
)
EVAL_MODE = ParameterExcuse(
    Excuse("note", "the module is in eval mode, so it may be meant to stay fixed"),
    lambda status: status.facts.evaluating,
)
LOADED = ParameterExcuse(
    Excuse("note", "the weights were loaded from a state dict, so they may be meant to stay fixed"),
    lambda status: status.facts.loaded,
)
LIBRARY_PART = ParameterExcuse(
    Excuse("note", "a library built this part of the model, and the task may not need it"),
    lambda status: status.facts.in_library,
)
WRITTEN_BY_HAND = ParameterExcuse(
    Excuse("note", "the script also writes to these weights directly"),
    lambda status: status.facts.updated is not None,
)

# What refutes the claim that parameters are stepped without a gradient.
GRADIENT_ELSEWHERE = (GOT_GRADIENT, HOOKED, MOVED)
# What suggests that parameters are kept fixed on purpose.
KEPT_FIXED = (EVAL_MODE, LOADED)
