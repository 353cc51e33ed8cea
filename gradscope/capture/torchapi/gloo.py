"""Lets a gloo process group end without the GIL.

A collective carries a copy of the caller's function modes, and so the observer, which gloo's thread needs the GIL to
drop. The backend's destructor waits for that thread, so it deadlocks if it runs with the GIL. Only the backend's own
Python object releases the GIL in every version of torch, so that object is made to outlive the other owners.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

_CPU = torch.device("cpu")

# pybind11 clears an object's weak references right after its destructor, so no backend lives longer for this.
# It belongs to no tracer, since a group can end after `watch()` has.
_backends: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def protect_existing_groups() -> None:
    for group in list(torch.distributed.distributed_c10d._world.pg_map):
        protect_group(group)


def protect_group(group: Any) -> None:
    _keep_backend(group, group)


def protect_wrapper(wrapper: Any) -> None:
    """The reducer of a DistributedDataParallel owns the group too, and its logger owns the reducer."""
    for name in ("reducer", "logger"):
        if (owner := vars(wrapper).get(name)) is not None:
            _keep_backend(owner, wrapper.process_group)


def _keep_backend(owner: object, group: Any) -> None:
    if owner not in _backends and _CPU in group._device_types:
        _backends[owner] = group._get_backend(_CPU)
