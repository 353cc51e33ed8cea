"""A debugger for PyTorch's autograd."""

__version__ = "0.1.0"
