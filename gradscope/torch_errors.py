"""Tells torch's errors apart. Nearly all are a plain RuntimeError, so only their text can; no other module reads it."""

from __future__ import annotations

import enum
import re
from typing import Protocol


class FailureKind(enum.Enum):
    """Each value is the pattern of its message. The first that matches counts."""

    OUT_OF_MEMORY = (
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|out of memory|std::bad_alloc|_STATUS_ALLOC_FAILED"
    )
    GRAPH_FREED = r"through the graph a second time"
    SAVED_TENSOR_MODIFIED = r"modified by an inplace operation: .*?is at version (?P<detail>\d+)"
    NAN_IN_BACKWARD = r"returned nan values"
    INFERENCE_TENSOR = r"[Ii]nference tensor"
    OUT_ARGUMENT = r"with out=\.\.\. arguments don't support automatic differentiation"
    LEAF_WRITTEN = r"leaf Variable that requires grad is being used in an in-place operation"
    RESIZED = r"cannot resize variables that require grad"
    NO_GRAD_VIEW_WRITTEN = r"view was created in (?:no_grad|inference) mode"
    FUNCTION_VIEW_WRITTEN = r"This view was created inside a custom Function"
    MULTIPLE_VIEWS_WRITTEN = r"Output \d+ of (?P<detail>Split|Unbind)?.*function that returns multiple views"
    REENTRANT_WITH_INPUTS = r"use_reentrant"
    RECOMPUTED_DIFFERENTLY = r"^torch\.utils\.checkpoint: "
    DDP_READY_TWICE = r"ready only once"
    DDP_UNFINISHED = r"finished reduction"
    DOES_NOT_REQUIRE_GRAD = r"(?:does not|doesn't) require grad|has requires_grad=False"
    ONCE_DIFFERENTIABLE = r"marked with @once_differentiable"
    GRADIENT_SHAPE = r"returned an invalid gradient at index \d+ - got \["
    HOOK_RESULT = r"hook '(?P<detail>.*?)' has changed the (?:size|type) of value"
    NO_SECOND_DERIVATIVE = r"(?P<detail>\w+)_backward'? is not implemented"
    NO_DERIVATIVE = r"derivative for .* is not implemented"
    NONE_USED = r"NoneType"
    ABOUT_AUTOGRAD = r"requires?[ _]grad|gradients|autograd|differentia"
    OTHER = r""


class HasMessage(Protocol):
    @property
    def message(self) -> str: ...


def classify(failure: HasMessage | str) -> FailureKind:
    """The kind of a recorded failure, or of an exception's text."""
    return _match(failure)[0]


def detail(failure: HasMessage | str) -> str:
    """What the pattern of its kind picks out of the message: a version, or the name of an operation or a hook."""
    return _match(failure)[1].groupdict().get("detail") or ""


def view_was_written_earlier(failure: HasMessage) -> bool:
    """Whether torch complains of an earlier write to a view or its base, and not of the failing call's own."""
    return "has been modified" in failure.message


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and classify(str(error)) is FailureKind.OUT_OF_MEMORY


def requested_bytes(message: str) -> int | None:
    """The size of the allocation that failed, from torch's message or NumPy's."""
    match = re.search(r"to allocate (\d+\.?\d*) ?(?:bytes|([KMGTPE])i?B)", message)
    if match is None:
        return None
    power = " KMGTPE".index(match[2] or " ")
    return round(float(match[1]) * (1 << 10 * power))


def failed_device(message: str) -> str:
    """The device on which an allocation failed, if the message tells."""
    if "DefaultCPUAllocator" in message or "bad_alloc" in message:
        return "cpu"
    match = re.search(r"(?:CUDA|HIP) out of memory.*?GPU (\d+)", message, re.DOTALL)
    return f"cuda:{match[1]}" if match else ""


def _match(failure: HasMessage | str) -> tuple[FailureKind, re.Match[str]]:
    message = failure if isinstance(failure, str) else failure.message
    return next((kind, match) for kind in FailureKind if (match := re.search(kind.value, message, re.DOTALL)))
