"""The attention engine on Triton. `pointattn.ops.attention` says what it computes."""

from pointattn.kernels.gpu.attention_backward import attend_backward
from pointattn.kernels.gpu.attention_forward import attend

__all__ = ["attend", "attend_backward"]
