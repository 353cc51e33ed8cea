"""Which calls behave differently in train mode and in eval mode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch.nn import Module

from gradscope import op_families as families
from gradscope.capture.collectors.watching import OperationCall
from gradscope.capture.leaves.naming import running_modules
from gradscope.capture.stacks.variables import variables_of
from gradscope.capture.torchapi import internals

RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_RANDOM = frozenset({"rand", "rand_like", "randn", "randn_like", "bernoulli", "normal", "uniform"})
_OTHERS = {"batch_norm", "multi_head_attention_forward", "scaled_dot_product_attention"}
MODE_DEPENDENT = families.DROPOUTS | RECURRENT | _RANDOM | _OTHERS


@dataclass(frozen=True)
class Dependence:
    kind: Literal["dropout", "statistics", "noise"]
    is_active: bool  # the call behaved as in training


def dependence_of(op: str, call: OperationCall) -> Dependence | None:
    """None if the mode makes no difference to this call, as for a dropout rate of zero."""
    if op == "batch_norm":
        is_functional = len(call.args) < 5  # `torch.batch_norm` takes its arguments in another order
        if not is_functional or call.argument(1, "running_mean") is None:
            return None
        return Dependence("statistics", bool(call.kwargs.get("training")))
    if op in _RANDOM:
        asks_for_mode = call.site.direct and call.caller is not None and "training" in call.caller.f_code.co_names
        return Dependence("noise", True) if asks_for_mode else None
    rate, is_active = _dropout_arguments(op, call)
    if isinstance(rate, (int, float)) and rate > 0:
        return Dependence("dropout", is_active is True)
    return None


def calling_modules(call: OperationCall) -> list[Module]:
    """The modules that are running, innermost first. That includes one whose method was called by name."""
    if call.caller is None:
        return []
    modules = running_modules(call.caller)
    if call.site.direct and "self" in call.caller.f_code.co_varnames[:1]:
        owner = variables_of(call.caller).get("self")
        if issubclass(type(owner), Module) and not (modules and modules[0] is owner):
            modules.insert(0, owner)  # type: ignore[arg-type]
    return modules


def modules_in(root: Module) -> list[Module]:
    """A module and all its submodules, found without running its code."""
    modules, seen = [root], {id(root)}
    for module in modules:
        for part in internals.members(module).values():
            if issubclass(type(part), Module) and id(part) not in seen:
                seen.add(id(part))
                modules.append(part)
    return modules


def _dropout_arguments(op: str, call: OperationCall) -> tuple[object, object]:
    """The rate, and whether it applies."""
    if op in families.DROPOUTS:
        return call.argument(1, "p"), call.argument(2, "training", call.kwargs.get("train"))
    if op == "multi_head_attention_forward":
        return call.argument(10, "dropout_p"), call.kwargs.get("training")
    if op == "scaled_dot_product_attention":
        return call.argument(4, "dropout_p"), True
    if op in RECURRENT:  # a packed sequence adds an argument at the front, and has none for batch_first
        position = next((index for index, argument in enumerate(call.args) if type(argument) is float), 0)
        if position and call.args[position - 1] > 1:  # dropout comes only between layers
            return call.args[position], call.args[position + 1]
    return None, False
