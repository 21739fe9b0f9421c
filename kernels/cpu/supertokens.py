"""Supertoken pooling on Numba. `pointattn.ops.supertokens` says what it computes."""

from pointattn.kernels.cpu.hard_unpool import gather, scatter
from pointattn.kernels.cpu.pool_backward import pool_backward
from pointattn.kernels.cpu.pool_forward import pool

__all__ = ["gather", "pool", "pool_backward", "scatter"]
