"""The `torch` backend: the functions of `pointattn.kernels.gpu` in PyTorch, on any device, in memory linear in N."""
