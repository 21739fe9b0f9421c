"""The attention engine on Numba. `pointattn.ops.attention` says what it computes."""

from pointattn.kernels.cpu.attention_backward import attend_backward
from pointattn.kernels.cpu.attention_forward import attend

__all__ = ["attend", "attend_backward"]
