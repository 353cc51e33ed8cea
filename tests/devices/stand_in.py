"""An accelerator in host memory, with torch's real engine threads and a count of the host's reads.

It has no streams, graph capture, caching allocator or collectives. So it shows which path gradscope takes off the CPU,
and not what CUDA does. A process cannot unload it, so only child processes of the tests call `load`.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch

NAME = "standin"
READ, REFUSE, HANG = range(3)
_SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    """Compile the library, unless this source was compiled for this torch before."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"gradscope-stand-in-{key}.so")
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        compiling = ["g++", "-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include", _SOURCE, "-o", unfinished]
        linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiling, *linking], check=True)
        unfinished.replace(library)
    return library


def load():
    """Register the device. The result has `count_host_reads()` and `set_answer(READ | REFUSE | HANG)`."""
    library = ctypes.CDLL(str(build()))
    library.count_host_reads.restype = ctypes.c_long
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _device: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
        # Its kernels are the CPU's, and so is its generator.
        manual_seed_all=lambda _seed: None,
        get_rng_state=lambda _device=0: torch.get_rng_state(),
        set_rng_state=lambda state, _device=0: torch.set_rng_state(state),
    )
    torch._register_device_module(NAME, module)
    return library
