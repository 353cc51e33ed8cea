"""Keeps out of torch.compile's way, and notes the source lines of what it compiles."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from gradscope import ops
from gradscope.capture.collectors.compiled_outputs import CompiledOutputs
from gradscope.capture.core.context import Context
from gradscope.capture.hooks.mode_stack import ModeStack
from gradscope.capture.stacks.sites import CallSite, CallSites
from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.patches import Patches
from gradscope.process.imports import when_imported
from gradscope.record.facts import CompiledOp
from gradscope.record.places import Span, Stack

MOST_OPERATIONS = 20_000
_WRAPPERS = (property, staticmethod, classmethod, functools.cached_property, type(functools.cache(id)))
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


class Compiler:
    def __init__(
        self,
        context: Context,
        user: UserCode,
        sites: CallSites,
        mode_stack: ModeStack,
        outputs: CompiledOutputs,
        on_call: Callable[[FrameType], None] | None = None,
    ) -> None:
        """`on_call` hears that a frame is about to call a compiled function."""
        self._on_call = on_call
        self._context = context
        self._user = user
        self._sites = sites
        self._mode_stack = mode_stack
        self._outputs = outputs

    def install(self, patches: Patches) -> None:
        def attach() -> None:
            self._context.guarded(self._attach, patches)

        patches.on_undo(when_imported(internals.COMPILER_MODULE, attach))

    def _attach(self, patches: Patches) -> None:
        eval_frame = sys.modules[internals.EVAL_FRAME_MODULE]
        for code in _own_code():
            eval_frame.skip_code(code)
        loss = "torch.compile may see gradscope's observer"
        patches.wrap(eval_frame, internals.EVAL_FRAME_SWITCH, self._switch, loss)
        output_graph = sys.modules[internals.OUTPUT_GRAPH_MODULE].OutputGraph
        patches.wrap(output_graph, internals.BACKEND_CALL, self._backend_caller, "compiled code has no source lines")

    def _switch(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Take the observer off in a compiled function, which calls this from one frame on its way in and out."""
        mode_stack, thread = self._mode_stack, self._context.thread

        def switch_eval_frame(callback: Any) -> Any:
            caller = sys._getframe(1)
            if thread.observer_left_for == "compiled" and thread.compiled_call == id(caller):
                previous = original(callback)
                mode_stack.come_back("compiled")
                return previous
            if callback is not None and thread.observer_left_for is None and caller.f_code.co_name != "__enter__":
                thread.compiled_call = id(caller)
                mode_stack.leave("compiled")
                if self._on_call is not None:
                    self._context.guarded(self._on_call, caller)
            return original(callback)

        return switch_eval_frame

    def _backend_caller(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call_user_compiler(output_graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            operations = self._context.guarded(self._note_graph, module.graph) or []
            try:
                return original(output_graph, module, *args, **kwargs)
            except Exception:
                for operation in operations:
                    operation.failed = True
                raise

        return call_user_compiler

    def _note_graph(self, graph: Any) -> list[CompiledOp]:
        known = self._context.record.compiled
        start = len(known)
        outer = self._sites.locate(sys._getframe()).stack.frames
        index: dict[Any, int] = {}
        for node in graph.nodes:
            if not node.op.startswith("call"):
                continue
            if len(known) >= MOST_OPERATIONS:
                self._context.gaps.note("compiled-operations")
                continue
            name = str(getattr(node.target, "__name__", node.target))
            inner = [
                Span(self._user.file_key(file), int(line), int(line), function=function)
                for file, line, function in _FRAME.findall(node.meta.get("stack_trace") or "")
                if self._user.owns_file(file, "")
            ]
            # The functions `and_` and `or_` only avoid Python's keywords.
            writes = ops.writes_in_place(name) and (node.op == "call_method" or not name.endswith("_"))
            index[node] = len(known)
            known.append(
                CompiledOp(
                    op=name,
                    stack=self._sites.intern(Stack((*outer, *inner))),
                    inputs=tuple(index.get(source) for source in node.all_input_nodes),
                    numbers=tuple(map(float, filter(_is_finite_number, node.args))),
                    in_place=writes or node.kwargs.get("inplace") is True,
                )
            )
        self._outputs.note_graph(graph, lambda node: self._site_of(known[index[node]]) if node in index else None)
        return known[start:]

    def _site_of(self, operation: CompiledOp) -> CallSite:
        return CallSite(operation.stack, self._sites.stacks[operation.stack], self._user.sources)


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _own_code() -> list[CodeType]:
    """All the code of our hooks. They run inside compiled functions, where Dynamo would try to compile them."""
    pending: list[Any] = []
    for name, module in list(sys.modules.items()):
        if name.startswith(("gradscope.capture", "gradscope.process")):
            pending += [member for member in vars(module).values() if getattr(member, "__module__", None) == name]
    codes = []
    while pending:
        member = pending.pop()
        if isinstance(member, type):
            pending += [method for method in vars(member).values() if not isinstance(method, type)]
        elif isinstance(member, FunctionType):
            pending += [member.__code__, getattr(member, "__wrapped__", None)]
        elif isinstance(member, CodeType) and "gradscope" in member.co_filename:
            codes.append(member)
            pending += member.co_consts
        elif isinstance(member, _WRAPPERS):
            pending += [getattr(member, name, None) for name in ("__wrapped__", "fget", "func")]
    return codes
