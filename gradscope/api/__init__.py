"""gradscope inside a process that it did not start: `watch`, `draw` and notebooks."""
