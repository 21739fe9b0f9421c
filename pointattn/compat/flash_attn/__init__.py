"""A stand-in for FlashAttention 2's `flash_attn`: attention without masks or dropout, on any device."""

from pointattn.compat.flash_attn import flash_attn_interface
from pointattn.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from pointattn.compat.unsupported import missing_names

__all__ = [
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]
__getattr__ = missing_names("flash_attn")
