"""Call stacks, interned so that each operation pays for one dictionary lookup."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from gradscope.capture.gaps import GapLog
from gradscope.capture.stacks.calltree import Call, CallTree
from gradscope.capture.stacks.relays import Relays, plain_relay
from gradscope.capture.stacks.usercode import UserCode, frames_from
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import MODULE_CALL, TENSOR_BACKWARD
from gradscope.process.tracebacks import DETOUR, RELAY_NAME, is_own
from gradscope.record.places import Context, Span, Stack, StackId

MOST_SITES = 50_000
Position = tuple[int, int, int | None, int | None]
_tokens_of = attrgetter("with_saved", "freed", "accumulating")
_CHECKPOINT = "torch.utils.checkpoint"
_CONTEXTS: dict[tuple[str, str | None], Context] = {
    (_CHECKPOINT, None): "checkpoint",
    (_CHECKPOINT, "forward"): "reentrant",
    (_CHECKPOINT, "backward"): "recomputation",
    (_CHECKPOINT, internals.CHECKPOINT_RECOMPUTATION): "recomputation",
    ("torch.autograd.function", "apply"): "function",
    ("torch.optim.optimizer", internals.STEP_WRAPPER): "optimizer",
    ("torch.amp.grad_scaler", None): "scaler",
    ("torch.distributed.fsdp.sharded_grad_scaler", None): "scaler",
    ("torch.cuda.graphs", "make_graphed_callables"): "graphing",
    ("torch.nn.utils.clip_grad", None): "clipping",
    ("copy", "deepcopy"): "copying",
    ("torch.nn.modules.module", internals.STATE_LOADER): "loading",
}
_DISTRIBUTION_METHODS: dict[str, Context] = {"sample": "sampling", "log_prob": "scoring"}


class CallSite:
    """One call stack, with counts of the nodes that it made."""

    __slots__ = (
        "_unheld", "accumulating", "accumulators", "bytes_per_node", "check_at", "checkpoint", "cut_bits", "direct",
        "freed", "id", "in_scaler", "made", "path", "relay", "rewalked", "sources", "stack", "takes_containers",
        "walked", "with_saved",
    )  # fmt: skip

    def __init__(self, stack_id: StackId, stack: Stack, sources: dict[str, str]) -> None:
        self.id = stack_id
        self.stack = stack
        self.sources = sources  # of its trace, which a graph can outlive
        self.direct = bool(stack.frames) and not stack.library  # the user's own line made the call
        self.in_scaler = "scaler" in stack.within
        self.path: list[tuple[int, Position, int]] = []  # every frame's code, position and offset, outermost first
        self.relay = plain_relay
        self.takes_containers = False  # of tensors, whose own ids say nothing about those tensors
        self.checkpoint: tuple[StackId, StackId] | None = None  # the stack outside a checkpoint call, and inside it
        self.made = self.walked = self.rewalked = self.accumulators = 0
        self.check_at = 0  # the value of `made` at which growth looks at this site again
        self.bytes_per_node = 0
        self.cut_bits = 0  # of the cuts that it has made, until their results come back to it
        # Each node's stamp refers to one of these, so that reference counts give live nodes at no cost.
        self.with_saved, self.freed, self.accumulating = object(), object(), object()
        self._unheld = sys.getrefcount(self.with_saved)

    def nodes_with_saved(self) -> int:
        return sys.getrefcount(self.with_saved) - self._unheld

    def freed_nodes(self) -> int:
        return sys.getrefcount(self.freed) - self._unheld

    def live_nodes(self) -> int:
        count = sys.getrefcount
        return count(self.with_saved) + count(self.freed) + count(self.accumulating) - 3 * self._unheld


def count_tokens(sites: list[CallSite]) -> list[int]:
    """Numbers that change whenever the live nodes of any of these sites do. They are quick to take."""
    return list(map(sys.getrefcount, chain.from_iterable(map(_tokens_of, sites))))


class CallSites:
    def __init__(self, user: UserCode, name_module: Callable[[Any, FrameType], str], gaps: GapLog) -> None:
        self._user = user
        self._name_module = name_module
        self._gaps = gaps
        self._stack_ids: dict[Stack, StackId] = {}
        self._by_positions: dict[object, CallSite] = {}
        self._codes: dict[int, tuple[CodeType, list[Any]]] = {}  # held, so that their ids stay theirs
        self._relays = Relays()
        self._behind_relays: dict[tuple[int, int], CallSite] = {}
        self._adopted: dict[CallSite, CallSite] = {}
        self.calls = CallTree()
        self.stacks: list[Stack] = []
        self.active: dict[CallSite, None] = {}  # those that may have live nodes, in the order of their first
        self.unknown = CallSite(self.intern(Stack()), Stack(), user.sources)

    def intern(self, stack: Stack) -> StackId:
        found = self._stack_ids.setdefault(stack, len(self.stacks))
        if found == len(self.stacks):
            self.stacks.append(stack)
        return found

    def locate(self, frame: FrameType | None) -> CallSite:
        if frame is None:
            return self.unknown
        call: Any = frame.f_trace
        if type(call) is not Call or call.root is not self.calls.root:
            call = self.calls.enter(frame)
        site: CallSite | None = call.sites.get(frame.f_lasti)
        if site is None:
            site = call.sites[frame.f_lasti] = self._describe(frame, call.module and call.module())
        return site

    def locate_backward(self, caller: FrameType) -> CallSite:
        """Locate a call of the engine. Under `Tensor.backward`, the relay that called it stands for all the rest."""
        method = caller.f_back
        relay = method.f_back if method is not None and method.f_code is TENSOR_BACKWARD else None
        if relay is None or relay.f_code.co_name != RELAY_NAME:
            return self.locate(caller)
        key = id(relay.f_code), caller.f_lasti
        site = self._behind_relays.get(key)
        if site is None:
            site = self._behind_relays[key] = self.locate(caller)
        return site

    def owns(self, site: CallSite) -> bool:
        """Whether a site is of this trace, and not of an earlier one whose graph lives on."""
        return site.sources is self._user.sources

    def adopt(self, old: CallSite) -> CallSite:
        """This trace's twin of an earlier trace's site."""
        if old not in self._adopted:
            for span in old.stack.frames:
                self._user.sources.setdefault(span.file, old.sources.get(span.file, ""))
            self._adopted[old] = CallSite(self.intern(old.stack), old.stack, self._user.sources)
        return self._adopted[old]

    def of_positions(self, frames: list[tuple[FrameType, int]]) -> StackId:
        """The stack of frames that have moved on, such as those of a traceback; outermost first."""
        spans = [self._span(frame, offset) for frame, offset in frames if self._user.owns(frame)]
        return self.intern(Stack(tuple(spans)))

    def _describe(self, start: FrameType, module: Any) -> CallSite:
        frames = _without_detours(frames_from(start))
        path = [(id(frame.f_code), self._position(frame, frame.f_lasti), frame.f_lasti) for frame in frames[::-1]]
        if len(self._by_positions) >= MOST_SITES:
            # Recursion makes stacks without end: from here on the innermost frames stand for the whole.
            message = f"more than {MOST_SITES:,} call stacks: later ones keep only their innermost frames"
            self._gaps.note("call-stacks", message)
            frames, path = frames[:6], path[-6:]
        name = "" if module is None else self._name_module(module, start)
        key = (name, *((code, position) for code, position, _ in path))
        site = self._by_positions.get(key)
        if site is None:
            stack = self._stack(frames, name)
            site = self._by_positions[key] = CallSite(self.intern(stack), stack, self._user.sources)
            site.path = path
            if frames:
                site.relay = self._relays.standing_at(frames[0])
            if "checkpoint" in stack.within:
                site.checkpoint = self._split_at_checkpoint(frames, name)
        return site

    def _stack(self, frames: list[FrameType], module: str) -> Stack:
        spans = []
        within: set[Context] = set()
        for frame in frames[::-1]:
            if internals.calls_compiled_graph(frame):
                continue
            if internals.is_forward_of_function(frame.f_code):  # since torch 2.14, `apply` has no frame
                within.add("function")
            if self._user.owns(frame):
                spans.append(self._span(frame, frame.f_lasti))
                continue
            home, function = _home(frame), frame.f_code.co_name
            within.update(_CONTEXTS[key] for key in ((home, None), (home, function)) if key in _CONTEXTS)
            if function in _DISTRIBUTION_METHODS and home.startswith("torch.distributions"):
                within.add(_DISTRIBUTION_METHODS[function])
        library = _home(frames[0]) if frames and not self._user.owns(frames[0]) else ""
        return Stack(tuple(spans), module, tuple(sorted(within)), library)

    def _split_at_checkpoint(self, frames: list[FrameType], module: str) -> tuple[StackId, StackId]:
        depth = next(index for index, frame in enumerate(frames) if _home(frame) == _CHECKPOINT)
        inside, outside = frames[:depth], frames[depth:]
        caller = next((frame for frame in outside if frame.f_code is MODULE_CALL), None)
        outer_module = self._name_module(caller.f_locals["self"], caller) if caller else ""
        inner_module = module if any(frame.f_code is MODULE_CALL for frame in inside) else ""
        outer = Stack(self._stack(outside, "").frames, outer_module)
        return self.intern(outer), self.intern(Stack(self._stack(inside, "").frames, inner_module))

    def _span(self, frame: FrameType, offset: int) -> Span:
        code = frame.f_code
        return Span(self._user.file_key(code.co_filename), *self._position(frame, offset), code.co_name)

    def _position(self, frame: FrameType, offset: int) -> Position:
        code = frame.f_code
        if id(code) not in self._codes:
            self._codes[id(code)] = code, list(code.co_positions()) if sys.version_info >= (3, 11) else []
        if sys.version_info >= (3, 11):
            line, end_line, column, end_column = self._codes[id(code)][1][max(offset, 0) // 2]
            return line or code.co_firstlineno, end_line or line or code.co_firstlineno, column, end_column
        else:
            return _position_by_analysis(frame, offset, self._user.owns(frame))


def _position_by_analysis(frame: FrameType, offset: int, precisely: bool) -> Position:
    """Find an instruction's expression on Python 3.10, which keeps no columns."""
    import executing

    line = next((line for start, end, line in frame.f_code.co_lines() if start <= offset < end and line), 1)
    # A stand-in, since `executing` leaves the frame that it is given in a reference cycle.
    still: Any = SimpleNamespace(f_code=frame.f_code, f_globals=frame.f_globals, f_lasti=offset, f_lineno=line)
    node: Any = None
    if precisely:
        found = executing.Source.executing(still)
        writes = [node for node in found.statements or () if isinstance(node, ast.AugAssign)]  # it knows no `+=`
        node = found.node
        if node is None and len(writes) == 1:
            node = writes[0]
    if node is None:
        return line, line, None, None
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _without_detours(frames: list[FrameType]) -> list[FrameType]:
    """Drop our frames, and those that a call passes through only because a function mode is active."""
    kept, skip = [], False
    for frame in frames:
        detour = frame.f_code.co_name == DETOUR
        if not (skip or detour or is_own(frame.f_code)):
            kept.append(frame)
        skip = detour
    while len(kept) > 1 and (
        _home(kept[0]) == internals.TENSOR_MODULE or kept[0].f_code.co_name == "__torch_function__"
    ):
        del kept[0]
    return kept
