"""A debugger for PyTorch's autograd."""
