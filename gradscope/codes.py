"""The codes of findings. The command line checks them before each run, so this imports nothing."""

CODES = (
    "stale-graph", "double-backward", "modified-inplace", "illegal-inplace", "graph-cut", "unused-input",
    "unused-parameter", "nonfinite", "backward-seed", "custom-function", "needs-detach", "checkpoint",
    "graph-growth", "not-optimized", "grad-lifecycle", "grad-aliasing", "autograd-error",
    "grad-clipping", "update-lost", "zero-gradient", "unsynced-gradients",
    "loss-broadcast", "double-activation", "module-mode",
    "missing-detach",
    "out-of-memory",
    "future-leak", "batch-mixing",
)  # fmt: skip
