"""Drop-in layers, with the class names, constructors, layouts and `state_dict` keys of the originals."""

from pointattn.compat import pointnet2_utils
from pointattn.compat.pct import SA_Layer
from pointattn.compat.point_transformer import PointTransformerLayer
from pointattn.compat.transolver import Physics_Attention_Irregular_Mesh
from pointattn.compat.xcit import XCA

__all__ = ["XCA", "Physics_Attention_Irregular_Mesh", "PointTransformerLayer", "SA_Layer", "pointnet2_utils"]
