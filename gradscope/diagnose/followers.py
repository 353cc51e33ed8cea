"""Recognises a model that follows another one's weights, such as a target network, before it has first done so."""

from __future__ import annotations

import ast

from gradscope.diagnose.evidence import Evidence
from gradscope.record.training import Parameter
from gradscope.source.files import called_name
from gradscope.source.syntax import calls_in, receiver, text


def follows_another_model(evidence: Evidence, parameter: Parameter) -> bool:
    """Whether the source has `model.load_state_dict(other.state_dict())` for a model that holds the parameter."""
    for file in evidence.source.files():
        for call in calls_in(evidence.source.tree(file), "load_state_dict"):
            follower = receiver(call)
            if follower is not None and _copies_a_model(call) and _is_part_of(parameter, text(follower)):
                return True
    return False


def _copies_a_model(call: ast.Call) -> bool:
    return bool(call.args) and called_name(call.args[0]) == "state_dict"


def _is_part_of(parameter: Parameter, model: str) -> bool:
    """`self.target` in a method is `agent.target` to the rest of the script."""
    return model.rpartition(".")[2] in parameter.name.split(".")[:-1]
