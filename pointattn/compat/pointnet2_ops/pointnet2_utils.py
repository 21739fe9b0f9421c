"""`pointattn.compat.pointnet2_utils`, at its place in the original package."""

from pointattn.compat.pointnet2_utils import *  # noqa: F403
from pointattn.compat.unsupported import missing_names

__getattr__ = missing_names("pointnet2_ops.pointnet2_utils")
