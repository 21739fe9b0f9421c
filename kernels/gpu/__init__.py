"""Triton kernels and their launchers. They know tensors and cloud boundaries, and nothing of modules."""
