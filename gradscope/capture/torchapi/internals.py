"""The private names of torch that capture relies on, tested in tests/capture/test_internals.py.

One that this torch lacks gets a stand-in and an entry in `MISSING`, so that only what depends on it is lost.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradscope.record.gaps import GapKind

AutogradNode = Any  # the classes of nodes are made in C++ and share no typed base
ContextFactory = Callable[[], Any]

STAMP_KEY = "traceback_"
PARENT_KEY = "parent_"
ENGINE_SEAM = "_engine_run_backward"
THREAD_START = "_bootstrap_inner"
EVAL_FRAME_MODULE, EVAL_FRAME_SWITCH = "torch._dynamo.eval_frame", "_maybe_set_eval_frame"
OUTPUT_GRAPH_MODULE, BACKEND_CALL = "torch._dynamo.output_graph", "call_user_compiler"
GRAD_MODE_SWITCH = "_set_grad_enabled"
STAMP_MODULE = "torch.fx.traceback"
COMPILED_NODE = "CompiledFunctionBackward"
SAVED_HOOKS_PUSH = "_push_saved_tensors_default_hooks"
COMPILER_MODULE, COMPILED_ORIGINAL = "torch._dynamo", "_orig_mod"
TENSOR_MODULE, STATE_LOADER, PROFILER_BRACKETS = "torch._tensor", "_load_from_state_dict", "_record_function"
CHECKPOINT_RECOMPUTATION, STEP_WRAPPER = "recompute_fn", "wrapper"  # inner functions
CLIP_SCALING, PLATEAU_REDUCTION = "_clip_grads_with_norm_", "_reduce_lr"
DDP_SETUP, DDP_BEFORE_FORWARD = "_ddp_init_helper", "_pre_forward"
GROUP_REGISTRATION = "_register_process_group"
PROFILER_STARTS = ("_prepare_profiler", "_enable_profiler")
FSDP_PACKAGE, FSDP2_MODULE = "torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard._fsdp_param"
_COMPILED_AUTOGRAD_MODULE = "torch._dynamo.compiled_autograd"
LOADER_ITERATOR = "_BaseDataLoaderIter"
_DEVICE_MODULE = "torch.utils._device"

MISSING: list[tuple[GapKind, str]] = []
"""What is lost because this torch lacks a name."""


def _private(path: str, stand_in: Any, loss: str, gap: GapKind = "torch-feature") -> Any:
    """Look up `torch.<path>`, or note the loss and give the stand-in."""
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append((gap, f"this torch has no `torch.{path.removesuffix('.__code__')}`, so {loss}"))
        return stand_in


def _nothing(*_arguments: object) -> None:
    return None


def _mode_stack_function(name: str) -> Any:
    return _private(f"_C.{name}", _nothing, "single operations are not seen", "operations")


_NO_CODE = _nothing.__code__.replace()  # no frame ever runs it
_NO_MODULES = "operations are not placed in their modules"
_NO_TRANSFORMS = "torch.func transforms are not recognised"
_SEEN_BY_MODES = "a script's own modes may see gradscope's operations"

MODULE_CALL: CodeType = _private("nn.Module._wrapped_call_impl.__code__", _NO_CODE, _NO_MODULES)
MODULE_DISPATCH: CodeType = _private("nn.Module._call_impl.__code__", _NO_CODE, "tracing is slower")
TENSOR_BACKWARD: CodeType = _private("Tensor.backward.__code__", _NO_CODE, "tracing is slower")
AccumulateGrad: Any = _private(
    "_C._functions.AccumulateGrad", type("Missing", (), {}), "gradients are not followed", "backward-calls"
)
SchedulerUpdate: Any = _private(
    "optim.lr_scheduler._enable_get_lr_call", type("Missing", (), {}), "learning-rate schedulers have no source lines"
)
autograd_bindings: Any = _private("_C._autograd", None, "saved tensors are not read")
SAVED_DATA_IS_VISIBLE = hasattr(getattr(autograd_bindings, "SavedTensor", None), "data")

no_function_modes: ContextFactory = _private("_C.DisableTorchFunction", contextlib.nullcontext, _SEEN_BY_MODES)
no_dispatch_modes: ContextFactory = _private("_C._DisableTorchDispatch", contextlib.nullcontext, _SEEN_BY_MODES)
no_autocast: ContextFactory = _private(
    "_C._DisableAutocast", contextlib.nullcontext, "autocast may refuse a measurement"
)
count_dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: 1, "tracing is slower")
no_subclass_dispatch: ContextFactory = _private(
    "_C.DisableTorchFunctionSubclass", contextlib.nullcontext, "tensor subclasses may see gradscope's operations"
)
is_jit_tracing: Callable[[], bool] = _private("_C._is_tracing", _nothing, "torch.jit.trace is not recognised")
running_node: Callable[[], AutogradNode | None] = _private(
    "_C._current_autograd_node", _nothing, "a reentrant checkpoint's backward call is taken for the script's own"
)
nodes_made_in_thread: Callable[[], int] = _private(
    "_C._autograd._get_sequence_nr", lambda: 0, "nodes made under create_graph=True are not counted"
)
foreach_norm: Callable[..., list[Tensor]] = _private(
    "_foreach_norm", lambda tensors, dtype=None: [tensor.norm(dtype=dtype) for tensor in tensors], "tracing is slower"
)
_storage_address = _private("_C._storage_address", lambda _: 0, "writes in place are not followed", "write-log")
tracing_context = _private("_guards.TracingContext.try_get", _nothing, "torch.compile may see gradscope's hooks")
_running_transform = _private("_C._functorch.peek_interpreter_stack", _nothing, _NO_TRANSFORMS)
_is_wrapped = _private("_C._functorch.is_functorch_wrapped_tensor", _nothing, _NO_TRANSFORMS)
_is_legacy_batched = _private("_C._functorch.is_legacy_batchedtensor", _nothing, _NO_TRANSFORMS)
_fix_weakref = _private("Tensor._fix_weakref", _nothing, "a weakly held tensor may lose its attributes")

count_modes: Callable[[], int] = _mode_stack_function("_len_torch_function_stack")
mode_at: Callable[[int], Any] = _mode_stack_function("_get_function_stack_at")
push_mode: Callable[[Any], None] = _mode_stack_function("_push_on_torch_function_stack")
pop_mode: Callable[[], Any] = _mode_stack_function("_pop_torch_function_stack")
HAS_MODE_STACK = not any(gap == "operations" for gap, _ in MISSING)

_module_dict = vars(torch.nn.Module)["__dict__"].__get__
_version_of = attrgetter("_version")
_scripted: list[Callable[..., Any]] = []  # TorchScript knows them by id, which no other function may inherit
_slots_by_kind: dict[type, tuple[str, ...]] = {}


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or tracing_context() is not None


def calls_compiled_graph(frame: FrameType) -> bool:
    """Whether this is the call of its graph that Dynamo puts on the first line of a function."""
    code = frame.f_code
    return frame.f_lineno == code.co_firstlineno and any(name.startswith("__compiled_fn") for name in code.co_names)


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running, under which values cannot be read."""
    return _running_transform() is not None


def is_batched(tensor: Tensor) -> bool:
    """Whether a tensor is a wrapper that `vmap` or another transform made."""
    return bool(_is_wrapped(tensor) or _is_legacy_batched(tensor))


def is_functional(tensor: Tensor) -> bool:
    """Whether a tensor is a wrapper that functionalization made, which has no memory of its own."""
    return bool(torch._is_functional_tensor(tensor))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def holds_own_values(tensor: Tensor) -> bool:
    """Whether its memory holds its values. A subclass with `__torch_dispatch__` may keep them anywhere."""
    return is_plain(tensor) or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_lazy(tensor: Tensor) -> bool:
    """Whether a read would make the device compile and run a graph, as on XLA."""
    return tensor.device.type in ("xla", "lazy")


def is_capturing(tensor: Tensor) -> bool:
    """Whether the tensor's device is recording a graph, such as a CUDA graph, and runs nothing."""
    is_stream_capturing = getattr(getattr(torch, tensor.device.type, None), "is_current_stream_capturing", None)
    return is_stream_capturing is not None and bool(is_stream_capturing())


def local_shard(tensor: Tensor) -> Tensor:
    """The part of a DTensor that this process holds, or else the tensor itself."""
    if is_plain(tensor) or not type(tensor).__module__.startswith("torch.distributed"):
        return tensor
    return getattr(tensor, "_local_tensor", tensor)


def original_parameters(tensor: Tensor) -> list[Tensor]:
    """The parameters that are views of one of FSDP1's flat parameters, under `use_orig_params`; else none."""
    state = vars(tensor)
    return list(state.get("_params") or ()) if state.get("_is_flat_param") else []


def is_compiled_autograd_on() -> bool:
    return bool(getattr(sys.modules.get(_COMPILED_AUTOGRAD_MODULE), "compiled_autograd_enabled", False))


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def storage_of(tensor: Tensor) -> int:
    """Identify the memory that a tensor shares with its aliases; 0 when it has none."""
    try:
        return int(_storage_address(tensor))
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


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


def storages_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_storage_address, tensors))
    except (RuntimeError, NotImplementedError):
        return list(map(storage_of, tensors))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def grad_fn_of(tensor: Tensor) -> AutogradNode | None:
    """A tensor's node, read without the side effect that `.grad_fn` has on a view of changed memory."""
    base = tensor._base
    if base is None or not version_of(tensor):
        return tensor.grad_fn
    return base.grad_fn


def revive(tensor: Tensor) -> Tensor:
    """Make a tensor that came out of a weak reference safe to hold."""
    _fix_weakref(tensor)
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
                held = [saved.data for saved in _raw_saved(node, slot) if saved.unpack_hook is None]
            elif hooks_used:
                held = []
            else:
                held = _as_list(unpack(node, slot))
        except RuntimeError:
            continue
        found += [(slot, tensor) for tensor in held if isinstance(tensor, Tensor)]
    return found


def refused_slots(node: AutogradNode, hooks_used: bool) -> list[str]:
    """The slots that torch refuses to unpack, because they were freed or overwritten."""
    refused = []
    for slot in saved_slots(node):
        try:
            raw = _raw_saved(node, slot)
            is_hooked = any(saved.unpack_hook for saved in raw) if SAVED_DATA_IS_VISIBLE else hooks_used
            if not is_hooked:
                unpack(node, slot)
        except RuntimeError:
            refused.append(slot)
    return refused


def _raw_saved(node: AutogradNode, slot: str) -> list[Any]:
    return [saved for saved in _as_list(getattr(node, f"_raw_saved_{slot}")) if saved is not None]


def unpack(node: AutogradNode, slot: str) -> Any:
    return node.saved_tensors if custom_function(node) else getattr(node, f"_saved_{slot}")


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple) else [value]


def saved_number(node: AutogradNode, name: str) -> Any:
    """A plain argument that a node kept, such as an exponent; None when that slot holds a tensor or is absent."""
    if name in saved_slots(node):
        return None
    return getattr(node, f"_saved_{name}", None)


def custom_function(node: AutogradNode) -> Any:
    """The `autograd.Function` class behind a node, if any."""
    return getattr(type(node), "_forward_cls", None)


@lru_cache(maxsize=4096)
def is_forward_of_function(code: CodeType) -> bool:
    """Whether this is the `forward` or the `setup_context` of an `autograd.Function`."""
    if code.co_name not in ("forward", "setup_context"):
        return False
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(inspect.unwrap(getattr(kind, code.co_name)), "__code__", None) is code:
            return True
    return False


def start_memory_profiler() -> None:
    """Start torch's profiler for allocations and annotations only. Its public classes also record every operation."""
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()  # type: ignore[no-untyped-call]
    activities = {torch.profiler.ProfilerActivity.CPU}
    autograd_bindings._prepare_profiler(config, activities)
    autograd_bindings._enable_profiler(config, activities, {torch._C._profiler.RecordScope.USER_SCOPE})


def annotate_profile(name: str) -> None:
    autograd_bindings._record_function_with_args_exit(autograd_bindings._record_function_with_args_enter(name))


def stop_memory_profiler() -> list[Any]:
    """The profiler's events in order of time, in the one form that has the address of each allocation."""
    events = list(autograd_bindings._disable_profiler().experimental_event_tree())
    for event in events:
        events += event.children
    return sorted(events, key=lambda event: event.start_time_ns)


def function_modes() -> list[Any]:
    return [mode_at(index) for index in range(count_modes())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(count_modes()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


def is_device_mode(mode: object) -> bool:
    """Whether this is the mode behind `set_default_device`, which torch insists is the lowest."""
    module = sys.modules.get(_DEVICE_MODULE)
    return module is not None and isinstance(mode, module.DeviceContext)


def runs_device_mode(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _DEVICE_MODULE


def distributed_rank() -> int | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    return None


def ranks_of(wrapper: Any) -> tuple[int, ...]:
    """The ranks over which a DistributedDataParallel averages."""
    return tuple(torch.distributed.get_process_group_ranks(wrapper.process_group))


def are_collectives_visible() -> bool:
    """Whether they pass through `__torch_function__`. In torch 2.6 they do not."""
    return "has_torch_function" in inspect.unwrap(torch.distributed.all_reduce).__code__.co_names


def wrapped_parameters(wrapper: Any) -> list[tuple[Tensor, bool]]:
    """The parameters inside a DistributedDataParallel, and whether it was told to ignore each."""
    return [(tensor, name in wrapper.parameters_to_ignore) for name, tensor in wrapper.module.named_parameters()]


@contextlib.contextmanager
def before_collectives(action: Callable[..., None]) -> Iterator[None]:
    """Call `action`, which must raise, in place of the test with which every collective begins."""
    module: Any = torch.distributed.distributed_c10d
    original, module._rank_not_in_group = module._rank_not_in_group, action
    try:
        yield
    finally:
        module._rank_not_in_group = original


def batching_of(iterator: Any) -> tuple[object, int | None]:
    """The collate function and the batch size of a DataLoader's iterator."""
    return iterator._collate_fn, getattr(iterator._index_sampler, "batch_size", None)


def members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children, parameters and buffers, read without running its code."""
    state = _module_dict(module)
    return {**state.get("_modules", {}), **state.get("_parameters", {}), **state.get("_buffers", {})}


def is_training(module: torch.nn.Module) -> bool:
    """A module's `training` flag, read without running its code."""
    return bool(_module_dict(module).get("training", True))


def script_as(replacement: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Let TorchScript compile calls of a replacement as it would calls of the original."""
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(replacement, operator)
        _scripted.append(replacement)
