"""Every private name of torch that gradscope relies on. Each has a test in tests/capture/test_internals.py."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

AutogradNode = Any  # the classes of nodes are made in C++ and share no typed base

STAMP_KEY = "traceback_"
PARENT_KEY = "parent_"
ENGINE_SEAM = "_engine_run_backward"
THREAD_START = "_bootstrap_inner"
EVAL_FRAME_MODULE, EVAL_FRAME_SWITCH = "torch._dynamo.eval_frame", "_maybe_set_eval_frame"
OUTPUT_GRAPH_MODULE = "torch._dynamo.output_graph"
GRAD_MODE_SWITCH = "_set_grad_enabled"
STAMP_MODULE = "torch.fx.traceback"
COMPILED_NODE = "CompiledFunctionBackward"
SAVED_HOOKS_PUSH = "_push_saved_tensors_default_hooks"
COMPILER_MODULE, COMPILED_ORIGINAL = "torch._dynamo", "_orig_mod"
TENSOR_MODULE, STATE_LOADER, PROFILER_BRACKETS = "torch._tensor", "_load_from_state_dict", "_record_function"
_DEVICE_MODULE = "torch.utils._device"

_C: Any = torch._C
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
MODULE_DISPATCH = torch.nn.Module._call_impl.__code__  # between that and `forward`
AccumulateGrad: Any = _C._functions.AccumulateGrad
autograd_bindings = _C._autograd
no_subclass_dispatch: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
is_jit_tracing: Callable[[], bool] = _C._is_tracing
running_node: Callable[[], AutogradNode | None] = _C._current_autograd_node
nodes_made_in_thread: Callable[[], int] = _C._autograd._get_sequence_nr
count_modes: Callable[[], int] = _C._len_torch_function_stack
mode_at: Callable[[int], Any] = _C._get_function_stack_at
push_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_mode: Callable[[], Any] = _C._pop_torch_function_stack
SAVED_DATA_IS_VISIBLE = hasattr(_C._autograd.SavedTensor, "data")

_slots_by_kind: dict[type, tuple[str, ...]] = {}


class unobserved:
    """Hides our own tensor operations from every mode, the script's too."""

    __slots__ = ("_functions", "_operators")

    def __enter__(self) -> None:
        self._functions, self._operators = _C.DisableTorchFunction(), _C._DisableTorchDispatch()
        self._functions.__enter__()
        self._operators.__enter__()

    def __exit__(self, *details: object) -> None:
        self._operators.__exit__(*details)
        self._functions.__exit__(*details)


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def calls_compiled_graph(frame: FrameType) -> bool:
    """Dynamo rewrites a function to call its graph, and places that call on the function's first line."""
    code = frame.f_code
    return frame.f_lineno == code.co_firstlineno and any(name.startswith("__compiled_fn") for name in code.co_names)


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running, under which values cannot be read."""
    return _C._functorch.peek_interpreter_stack() is not None


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def readable(tensor: Tensor) -> Tensor | None:
    """The dense values that this process holds of a tensor, without history; None when there are none to read."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not is_plain(tensor) or tensor.is_meta or tensor.is_nested:
        return None
    if _C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() < 2:
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if tensor.is_sparse:
        return tensor._values()
    if tensor.layout is not torch.strided or not storage_size(tensor):  # FSDP frees storage under live tensors
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def storage_of(tensor: Tensor) -> int:
    """Identifies the memory that a tensor shares with its aliases; 0 when it has none."""
    try:
        return int(_C._storage_address(tensor))
    except (RuntimeError, NotImplementedError):
        return 0


def storage_size(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):
        return 0


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # inference tensors have no counter
        return 0


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def history_of(tensor: Tensor) -> AutogradNode | None:
    """A tensor's node, read without the side effect that `.grad_fn` has on a view of changed memory."""
    base = tensor._base
    return tensor.grad_fn if base is None or not version_of(tensor) else base.grad_fn


def own(tensor: Tensor) -> Tensor:
    """Make a tensor that came out of a weak reference safe to hold."""
    tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def output_shapes(node: AutogradNode) -> list[tuple[int, ...] | None]:
    try:
        return [None if output.is_nested_tensor else tuple(output.shape) for output in node._input_metadata]
    except (AttributeError, RuntimeError):
        return []


def saved_slots(node: AutogradNode) -> tuple[str, ...]:
    kind = type(node)
    slots = _slots_by_kind.get(kind)
    if slots is None:
        prefix = "_raw_saved_"
        slots = _slots_by_kind[kind] = tuple(name[len(prefix) :] for name in dir(kind) if name.startswith(prefix))
    return slots


def saved_tensors(node: AutogradNode, hooks_used: bool) -> list[tuple[str, Tensor]]:
    """What a node still holds. Slots with unpack hooks are left out, since reading one would run user code."""
    found = []
    for slot in saved_slots(node):
        try:
            if SAVED_DATA_IS_VISIBLE:
                raw = getattr(node, f"_raw_saved_{slot}")
                held = [one.data for one in _each(raw) if one is not None and one.unpack_hook is None]
            else:
                held = [] if hooks_used else _each(_unpacked(node, slot))
        except RuntimeError:
            continue
        found += [(slot, tensor) for tensor in held if isinstance(tensor, Tensor)]
    return found


def refused_slots(node: AutogradNode, hooks_used: bool) -> list[str]:
    """The slots that torch refuses to unpack, because they were freed or overwritten."""
    refused = []
    for slot in saved_slots(node):
        try:
            raw = _each(getattr(node, f"_raw_saved_{slot}"))
            if not (any(one and one.unpack_hook for one in raw) if SAVED_DATA_IS_VISIBLE else hooks_used):
                _unpacked(node, slot)
        except RuntimeError:
            refused.append(slot)
    return refused


def _unpacked(node: AutogradNode, slot: str) -> Any:
    return node.saved_tensors if custom_function(node) else getattr(node, f"_saved_{slot}")


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple) else [value]


def saved_number(node: AutogradNode, name: str) -> Any:
    """A plain argument that a node kept, such as an exponent; None when that slot holds a tensor or is absent."""
    return None if name in saved_slots(node) else getattr(node, f"_saved_{name}", None)


def custom_function(node: AutogradNode) -> Any:
    """The `autograd.Function` class behind a node, if any."""
    return getattr(type(node), "_forward_cls", None)


def norms(tensors: list[Tensor]) -> list[float]:
    """Off the CPU, one read serves each device and type, however many tensors there are."""
    if tensors and all(tensor.is_cpu for tensor in tensors):
        return [norm.item() for norm in torch._foreach_norm(tensors)]
    results = [0.0] * len(tensors)
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    for indices in groups.values():
        values = torch.stack(torch._foreach_norm([tensors[index] for index in indices])).tolist()
        for index, value in zip(indices, values, strict=True):
            results[index] = value
    return results


def function_modes() -> list[Any]:
    return [mode_at(index) for index in range(count_modes())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(count_modes()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


def is_device_mode(mode: object) -> bool:
    """torch insists that the mode behind `set_default_device` is the lowest."""
    module = sys.modules.get(_DEVICE_MODULE)
    return module is not None and isinstance(mode, module.DeviceContext)


def runs_device_mode(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _DEVICE_MODULE


def distributed_rank() -> int | None:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children, parameters and buffers, read without running its code."""
    state = module.__dict__
    return {**state.get("_modules", {}), **state.get("_parameters", {}), **state.get("_buffers", {})}


def script_as(replacement: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Let TorchScript compile calls of a replacement as it would calls of the original."""
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(replacement, operator)
