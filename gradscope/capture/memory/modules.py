"""The modules that ran, and the lines that call them: the places where a checkpoint can go."""

from __future__ import annotations

import weakref
from types import FrameType

from torch import Tensor
from torch.nn import Module, Sequential

from gradscope.capture.leaves.naming import Naming
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.stacks.usercode import UserCode, frames_from
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.record.memory import ModuleFacts


class ModuleCalls:
    def __init__(self, user: UserCode, sites: CallSites, naming: Naming) -> None:
        self._user = user
        self._sites = sites
        self._naming = naming
        self._known_sites: set[CallSite] = set()
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self.facts: dict[str, ModuleFacts] = {}

    def note(self, site: CallSite, innermost: FrameType) -> None:
        """Note the modules that are running an operation."""
        if site in self._known_sites or not site.stack.module:
            return
        self._known_sites.add(site)
        with suspended():
            for frame in frames_from(innermost):
                if frame.f_code is internals.MODULE_CALL:
                    self._note_call(frame.f_locals["self"], frame)

    def buffers(self) -> list[Tensor]:
        return [buffer for module in list(self._modules.values()) for buffer in module.buffers(recurse=False)]

    def _note_call(self, module: Module, frame: FrameType) -> None:
        name, kind = self._naming.of_module(module, frame), type(module)
        if name not in self.facts:
            self._modules[name] = module
            self.facts[name] = ModuleFacts(
                kind.__name__,
                children=sum(isinstance(member, Module) for member in internals.members(module).values()),
                sequential=kind.forward is Sequential.forward,
                has_switch=getattr(kind, "supports_gradient_checkpointing", False) is True and module.training,
            )
        if frame.f_back is not None and self._user.owns(frame.f_back):
            self.facts[name].calls.add(self._sites.locate(frame.f_back).id)
