"""Attention on point clouds, in memory linear in the number of points."""

from pointattn.backend import use_backend
from pointattn.packing import Packing
from pointattn.position import Position

__all__ = ["Packing", "Position", "use_backend"]
