"""The leaf tensors of a run: where each was born, what it is called and whether it moved."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradscope.capture.leaves.naming import Place, is_evaluating
from gradscope.capture.leaves.values import Value
from gradscope.capture.stacks.sites import CallSite
from gradscope.capture.stacks.variables import names_of
from gradscope.capture.torchapi import internals
from gradscope.record import training

if TYPE_CHECKING:
    from gradscope.capture.leaves.histories import HistoryNode
    from gradscope.capture.session import Session

PLAIN_LEAVES_PER_SITE = 64
SEARCHED_SIBLINGS = 64


class Leaf:
    def __init__(self, index: int, facts: training.Parameter, value: Value, trail: HistoryNode) -> None:
        self.id = index
        self.facts = facts
        self.value = value
        self.history = trail  # what has happened to its gradient since the last clearing
        self.fingerprint: object = None
        self.has_plain_gradients = False  # their values can be read as they are
        self.updated = 0  # when the weight was last written to
        self.zeroed = False  # `.grad` was cleared in place and not filled since
        self.grad_tensor_serial = self.overwrite_count = 0
        self.sharers: set[Leaf] = set()  # all the leaves with the same `.grad` tensor, when there are several
        self.takes: dict[int, int] = {}  # how often each stack fetched the present `.grad` tensor
        self.retaken: set[int] = set()  # the stacks that did since it was last overwritten
        self.overwritten: CallSite | None = None
        self.references = (0, 0)  # to that tensor, at its first and at its latest clearing in place


class Leaves:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_birth: dict[object, deque[Leaf]] = {}
        self._unnamed: list[Leaf] = []
        self._unmoved: set[Leaf] = set()
        self._placed: set[int] = set()

    def install(self) -> None:
        self._session.patches.wrap(Parameter, "__new__", self._constructor, "parameters have no source lines")

    def of(self, tensor: Tensor) -> Leaf:
        value = self._session.values.by_id.get(id(tensor))
        if value is None or value.ref() is not tensor:
            value = self._session.values.of(tensor)
        return value.leaf or self._enrol(tensor, value)

    def place(self, tensor: Tensor, place: Place) -> None:
        leaf = self.of(tensor)
        if leaf.id not in self._placed:
            if not place.provisional:
                self._placed.add(leaf.id)
            facts = leaf.facts
            facts.model = place.model
            facts.name, facts.unregistered, facts.in_library = place.name, place.unregistered, place.in_library
        elif place.model != leaf.facts.model and not place.provisional:
            leaf.facts.other_name = place.name

    def note_use(self, tensor: Tensor, site: CallSite) -> None:
        leaf = self.of(tensor)
        leaf.value.used, facts = True, leaf.facts
        if facts.used is not None:
            return
        facts.used, facts.used_order, facts.trainable = site.id, self._session.clock.order, True
        facts.evaluating = is_evaluating()
        self.name_new()

    def name_new(self) -> None:
        """Search the user's variables for the leaves that no model has named."""
        if not self._unnamed:
            return
        unnamed, self._unnamed = self._unnamed, []
        session, frame = self._session, sys._getframe(1)  # not our own frame, which would then hold itself
        with internals.unobserved():
            if any(leaf.id not in self._placed for leaf in unnamed):
                session.naming.survey(frame)
            alive = {leaf: t for leaf in unnamed if not leaf.facts.name and (t := leaf.value.tensor()) is not None}
            frames = session.user.frames(frame)
            if alive and session.naming.may_search(frames):
                names = names_of(alive.values(), frames)
                for leaf, tensor in alive.items():
                    leaf.facts.name = next((name.text for name in names[id(tensor)]), "")

    def watch_movement(self, leaf: Leaf, tensor: Tensor) -> None:
        if leaf.fingerprint is None:
            leaf.fingerprint = _fingerprint(tensor)
            self._unmoved.add(leaf)

    def check_movement(self) -> None:
        with internals.unobserved():
            for leaf in list(self._unmoved):
                tensor = leaf.value.tensor()
                if tensor is None or leaf.facts.instances > 1:
                    self._unmoved.discard(leaf)
                elif (now := _fingerprint(tensor)) and leaf.fingerprint and now != leaf.fingerprint:
                    leaf.facts.moved = True
                    self._unmoved.discard(leaf)

    def _enrol(self, tensor: Tensor, value: Value) -> Leaf:
        session = self._session
        declared = isinstance(tensor, Parameter)
        shape = () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(map(int, tensor.shape))
        siblings = self._by_birth.setdefault((value.site, shape if declared else None), deque())
        leaf = _vacant(siblings)
        if leaf is None and not declared and len(siblings) >= PLAIN_LEAVES_PER_SITE:
            leaf = siblings[-1]
        if leaf is not None:
            leaf.value = value
            leaf.facts.instances += 1
            session.gradients.forget(leaf)
        else:
            born = value.site.id if value.site else None
            facts = training.Parameter(
                "", shape, "", born, value.order, declared=declared, trainable=tensor.requires_grad
            )
            leaf = Leaf(len(session.record.parameters), facts, value, session.histories.start)
            session.record.parameters.append(facts)
            session.histories.leaves.append(leaf)
            siblings.append(leaf)
            self._unnamed.append(leaf)
        value.leaf = leaf
        return leaf

    def _constructor(self, original: Callable[..., Tensor]) -> object:
        session = self._session

        def __new__(cls: type, *args: Any, **kwargs: Any) -> Tensor:
            parameter = original(cls, *args, **kwargs)
            if not torch.compiler.is_compiling():
                session.guarded(self._note_birth, parameter, args[0] if args else kwargs.get("data"), sys._getframe(1))
            return parameter

        return staticmethod(__new__)

    def _note_birth(self, parameter: Tensor, data: object, frame: Any) -> None:
        session = self._session
        if internals.is_compiling():
            return
        site = session.sites.locate(frame)
        value = session.values.of(parameter)
        session.clock.order += 1
        value.site, value.order = site, session.clock.order
        if isinstance(data, Tensor) and site.direct:
            with internals.unobserved():
                if data.requires_grad:
                    value.cuts = session.cuts.cut("parameter", "nn.Parameter", site, [data])
                elif source := session.values.get(data):
                    value.cuts = source.cuts


def _vacant(siblings: deque[Leaf]) -> Leaf | None:
    """One whose tensor is gone. Each search goes on where the last one ended, so that all get their turn."""
    for _ in range(min(len(siblings), SEARCHED_SIBLINGS)):
        siblings.rotate(-1)
        if siblings[-1].value.ref() is None:
            return siblings[-1]
    return None


def _fingerprint(tensor: Tensor) -> str:
    """Changes when the values do. It stays in this process: the record holds no tensor contents."""
    values = internals.readable(tensor)
    if values is None or not values.numel():
        return ""
    flat = values.reshape(-1)
    return repr((flat.sum().item(), flat[:: max(1, len(flat) // 64)].tolist()))
