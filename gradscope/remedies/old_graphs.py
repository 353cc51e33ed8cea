"""Remedies for a graph that outlives its iteration."""

from __future__ import annotations

import os
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from gradscope.record.graph import Graph
from gradscope.record.places import Span
from gradscope.remedies import Remedy


@dataclass(frozen=True)
class OldGraph:
    """A recorded graph, and those of its nodes that earlier iterations made."""

    graph: Graph
    nodes: frozenset[int]


@dataclass(frozen=True)
class OldGraphRemedy(Remedy):
    old: OldGraph | None = field(default=None, kw_only=True)
    aliases: tuple[str, ...] = field(default=(), kw_only=True)  # other names of the value, and of those kept with it
    retained: bool = field(default=False, kw_only=True)  # the backward call passes retain_graph=True

    @property
    def help(self) -> str:
        if self.retained:
            return f"{self.change}; and remove retain_graph=True"
        return self.change

    @property
    @abstractmethod
    def change(self) -> str:
        """The help, but for what it says of retain_graph."""


@dataclass(frozen=True)
class DetachCarried(OldGraphRemedy):
    """State that one iteration hands to the next."""

    statements: tuple[str, ...] = ()  # that detach it, where `name = name.detach()` will not do

    @property
    def change(self) -> str:
        statements = self.statements or (f"{self.name} = {self.name}.detach()",)
        spelled = " and ".join(f"`{statement}`" for statement in statements)
        return f"detach it between iterations: {spelled} after each backward call"


@dataclass(frozen=True)
class DetachStored(OldGraphRemedy):
    """A value that is put into an attribute or a container, where only its numbers are wanted."""

    kind: Literal["number", "tensor", "log", "cache", "entries", "state", "element", "average"]
    statement: str = ""  # that detaches the state

    @property
    def change(self) -> str:
        holder = self.subject("the variable")
        wordings = {
            "number": "store the value without its graph: add .item() here",
            "tensor": "store the value without its graph: add .detach() here",
            "log": "keep the value without its graph: .item() for a number, .detach() for a tensor",
            "cache": f"cache {holder} without its graph: detach it, or compute it under torch.no_grad()",
            "entries": f"empty {holder} in each iteration; if old entries are meant to stay, store them with .detach()",
            "state": f"detach it between iterations: `{self.statement}` after each backward call",
            "element": f"detach the value that is written into {holder}",
            "average": f"update {holder} from detached values, or under torch.no_grad()",
        }
        return wordings[self.kind]


@dataclass(frozen=True)
class EmptyRollout(OldGraphRemedy):
    """A container whose entries need their graphs for one update, and stay in it afterwards."""

    trained: str  # the weights that learn only through the entries, in words

    @property
    def change(self) -> str:
        return (
            f"empty {self.subject('the container')} after each update. To reuse old entries, store their inputs and"
            f" compute them again; detaching them would silently freeze {self.trained}"
        )


@dataclass(frozen=True)
class MakeConstant(OldGraphRemedy):
    """A value from before the loop, through which nothing is meant to be trained."""

    @property
    def change(self) -> str:
        return f"compute {self.subject()} under torch.no_grad(), or detach it, since the loop uses it as a constant"


@dataclass(frozen=True)
class CollectWithoutGrad(OldGraphRemedy):
    """Several constants from before the loop, such as a rollout, that the statement at the cause computes."""

    others: tuple[Span, ...]  # further statements that compute some of them

    @property
    def change(self) -> str:
        places = [f"{os.path.basename(span.file)}:{span.line}" for span in self.others]
        also = f", and likewise {', '.join(places)}" if places else ""
        return f"run this under `with torch.no_grad():`{also}, since the loop uses the results as constants"


@dataclass(frozen=True)
class Recompute(OldGraphRemedy):
    """A value that is computed once from trained weights."""

    cached: bool
    harm: str  # that detaching would do; it completes "detaching it would ..."

    @property
    def change(self) -> str:
        where = "inside the loop, so that each iteration has its own graph"
        if self.cached:
            where = "on every forward pass instead of caching it"
        return f"compute {self.subject()} {where}; detaching it would {self.harm}"


@dataclass(frozen=True)
class ResetSum(OldGraphRemedy):
    @property
    def change(self) -> str:
        return f"start {self.subject()} from zero after each backward call, or add only detached values to it"


@dataclass(frozen=True)
class FreshDefault(OldGraphRemedy):
    """A mutable default argument that collects tensors."""

    @property
    def change(self) -> str:
        return f"the default of `{self.name}` is made once and shared by all calls; make a new list inside the function"


@dataclass(frozen=True)
class UseFunctionalCall(OldGraphRemedy):
    """Computed weights that are written into a module."""

    @property
    def change(self) -> str:
        return (
            "do not write generated weights into the module; pass them with"
            " torch.func.functional_call(module, weights, inputs). Overwriting or zero_() replaces the values and"
            " keeps the graph"
        )


@dataclass(frozen=True)
class EvaluateWithoutGrad(OldGraphRemedy):
    in_evaluation: bool = False

    @property
    def change(self) -> str:
        text = "compute this under torch.no_grad(), since no backward call follows"
        if self.in_evaluation:
            text += "; model.eval() does not switch autograd off"
        return text
