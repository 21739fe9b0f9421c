"""A stand-in for `pointnet2_ops`, the CUDA operators of Pointnet2_PyTorch."""

from pointattn.compat.pointnet2_ops import pointnet2_modules, pointnet2_utils
from pointattn.compat.unsupported import missing_names

__all__ = ["pointnet2_modules", "pointnet2_utils"]
__version__ = "3.0.0"
__getattr__ = missing_names("pointnet2_ops")
