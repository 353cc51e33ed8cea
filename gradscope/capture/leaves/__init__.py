"""The identity and the names of tensors."""
