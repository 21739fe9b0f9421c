"""The kernels: Triton in `gpu`, and Numba in `cpu`. They know tensors and cloud boundaries, and nothing of modules."""
