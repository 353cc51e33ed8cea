"""The functions that hand a path to native code, which opens it without Python's file functions."""

from __future__ import annotations

from typing import Literal, NamedTuple


class NativeCall(NamedTuple):
    name: str  # dotted, from the module; a version that lacks it is skipped
    access: Literal["read", "replace", "database"]
    position: int  # of the path; `self` counts
    keyword: str


NATIVE_CALLS = {
    "torch": (
        NativeCall("save", "replace", 1, "f"),
        NativeCall("load", "read", 0, "f"),
        NativeCall("serialization.save", "replace", 1, "f"),
        NativeCall("serialization.load", "read", 0, "f"),
        # Behind torch.export and torch.package.
        NativeCall("_C.PyTorchFileWriter.__init__", "replace", 1, "file_name"),
        NativeCall("_C.PyTorchFileReader.__init__", "read", 1, "file_name"),
        # Behind torch.jit.
        NativeCall("_C.ScriptModule.save", "replace", 1, "filename"),
        NativeCall("_C.ScriptModule._save_for_mobile", "replace", 1, "filename"),
        NativeCall("_C.ScriptFunction.save", "replace", 1, "filename"),
        NativeCall("_C._save_jit_module", "replace", 1, "filename"),
        NativeCall("_C.import_ir_module", "read", 1, "filename"),
        NativeCall("_C._load_for_lite_interpreter", "read", 0, "filename"),
        # Behind the profiler's export_chrome_trace.
        NativeCall("_C._autograd._ProfilerResult.save", "replace", 1, "path"),
    ),
    "safetensors": (
        NativeCall("serialize_file", "replace", 1, "filename"),
        NativeCall("safe_open", "read", 0, "filename"),
    ),
    "tokenizers": (
        NativeCall("Tokenizer.save", "replace", 1, "path"),
        NativeCall("Tokenizer.from_file", "read", 0, "path"),
        NativeCall("models.Model.save", "replace", 1, "folder"),
    ),
    "sqlite3": (
        NativeCall("connect", "database", 0, "database"),
        NativeCall("dbapi2.connect", "database", 0, "database"),
    ),
}
