"""Point clouds as people store them. Needs the `data` extra."""

from pointattn.data.cloud import Cloud
from pointattn.data.formats import find_clouds, read_cloud

__all__ = ["Cloud", "find_clouds", "read_cloud"]
