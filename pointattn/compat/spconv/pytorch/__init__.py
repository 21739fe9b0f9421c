"""A stand-in for `spconv.pytorch`. It has no strided, inverse or transposed convolution, and no pooling."""

from pointattn.compat.spconv.pytorch import conv, core, modules
from pointattn.compat.spconv.pytorch.conv import SubMConv3d
from pointattn.compat.spconv.pytorch.core import SparseConvTensor
from pointattn.compat.spconv.pytorch.modules import SparseModule, SparseSequential
from pointattn.compat.unsupported import missing_names

__all__ = ["SparseConvTensor", "SparseModule", "SparseSequential", "SubMConv3d", "conv", "core", "modules"]
__getattr__ = missing_names("spconv.pytorch")
