"""Keeps out of torch.compile's way, and notes the source lines of what it compiles."""

from __future__ import annotations

import functools
import operator
import re
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from gradscope.capture.torchapi import internals
from gradscope.process.imports import when_imported
from gradscope.record.facts import CompiledOp
from gradscope.record.places import Span, Stack

if TYPE_CHECKING:
    from gradscope.capture.session import Session

MOST_OPERATIONS = 20_000
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow, operator.setitem)


class Compiler:
    def __init__(self, session: Session) -> None:
        self._session = session

    def install(self) -> None:
        patches = self._session.patches
        patches.on_undo(when_imported(internals.COMPILER_MODULE, lambda: self._session.guarded(self._attach)))

    def _attach(self) -> None:
        wrap = self._session.patches.wrap
        eval_frame = sys.modules[internals.EVAL_FRAME_MODULE]
        for code in _own_code():
            eval_frame.skip_code(code)
        wrap(eval_frame, internals.EVAL_FRAME_SWITCH, self._switch, "torch.compile may see gradscope's observer")
        output_graph = sys.modules[internals.OUTPUT_GRAPH_MODULE].OutputGraph
        wrap(output_graph, "call_user_compiler", self._backend_caller, "compiled code has no source lines")

    def _switch(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A compiled function calls this once on its way in and once on its way out, from the same frame."""
        presence, thread = self._session.presence, self._session.thread

        def switch_eval_frame(callback: Any) -> Any:
            caller = sys._getframe(1)
            if thread.away == "compiled" and thread.compiled_call == id(caller):
                previous = original(callback)
                presence.come_back("compiled")
                return previous
            if callback is not None and thread.away is None and caller.f_code.co_name != "__enter__":
                thread.compiled_call = id(caller)
                presence.leave("compiled")
            return original(callback)

        return switch_eval_frame

    def _backend_caller(self, original: Callable[..., Any]) -> Callable[..., Any]:
        session = self._session

        @functools.wraps(original)
        def call_user_compiler(output_graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            operations = session.guarded(self._note_graph, module.graph) or []
            try:
                return original(output_graph, module, *args, **kwargs)
            except Exception:
                for operation in operations:
                    operation.failed = True
                raise

        return call_user_compiler

    def _note_graph(self, graph: Any) -> list[CompiledOp]:
        session = self._session
        known = session.record.compiled
        start = len(known)
        outer = session.sites.locate(sys._getframe()).stack.frames
        index: dict[Any, int] = {}
        for node in graph.nodes:
            if not node.op.startswith("call") or len(known) >= MOST_OPERATIONS:
                continue
            name = str(getattr(node.target, "__name__", node.target))
            inner = [
                Span(session.user.file_key(file), int(line), int(line), function=function)
                for file, line, function in _FRAME.findall(node.meta.get("stack_trace") or "")
                if session.user.owns_file(file, "")
            ]
            underscored = name.endswith("_") and not name.endswith("__") and node.op == "call_method"
            index[node] = len(known)
            known.append(
                CompiledOp(
                    op=name,
                    stack=session.sites.intern(Stack((*outer, *inner))),
                    inputs=tuple(index.get(one) for one in node.all_input_nodes),
                    numbers=tuple(float(one) for one in node.args if type(one) in (int, float) and abs(one) < 1e300),
                    in_place=underscored or node.target in _AUGMENTED or node.kwargs.get("inplace") is True,
                )
            )
        return known[start:]


def _own_code() -> list[CodeType]:
    """Hooks of ours run inside compiled functions, where Dynamo would try to compile them."""
    pending: list[Any] = []
    for name, module in list(sys.modules.items()):
        if name.startswith(("gradscope.capture", "gradscope.process")):
            pending += [one for one in vars(module).values() if getattr(one, "__module__", None) == name]
    codes = []
    while pending:
        one = pending.pop()
        if isinstance(one, type):
            pending += [member for member in vars(one).values() if isinstance(member, FunctionType)]
        elif isinstance(one, FunctionType):
            pending += [one.__code__, getattr(one, "__wrapped__", None)]
        elif isinstance(one, CodeType) and "gradscope" in one.co_filename:
            codes.append(one)
            pending += one.co_consts
    return codes
