"""Supertoken pooling on Triton. `pointattn.ops.supertokens` says what it computes."""

from pointattn.kernels.gpu.pool_backward import pool_backward
from pointattn.kernels.gpu.pool_forward import gather, pool, scatter

__all__ = ["gather", "pool", "pool_backward", "scatter"]
