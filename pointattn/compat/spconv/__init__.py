"""A stand-in for `spconv`. It has the submanifold convolution that Point Transformer V3 and its kin use."""

from pointattn.compat.spconv import pytorch
from pointattn.compat.unsupported import missing_names

__all__ = ["pytorch"]
__getattr__ = missing_names("spconv")
