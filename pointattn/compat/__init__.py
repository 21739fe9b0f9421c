"""Drop-in layers and packages, with the names, arguments, layouts and `state_dict` keys of the originals.

`install()` makes the packages importable under their original names. Each name here is imported when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pointattn.compat.importer import PACKAGES as _PACKAGES
from pointattn.compat.importer import install

__all__ = [
    "XCA",
    "Physics_Attention_Irregular_Mesh",
    "Physics_Attention_Structured_Mesh_2D",
    "Physics_Attention_Structured_Mesh_3D",
    "PointTransformerLayer",
    "SA_Layer",
    "install",
    "pointnet2_utils",
]

if TYPE_CHECKING:
    from pointattn.compat import pointnet2_utils
    from pointattn.compat.pct import SA_Layer
    from pointattn.compat.point_transformer import PointTransformerLayer
    from pointattn.compat.transolver import (
        Physics_Attention_Irregular_Mesh,
        Physics_Attention_Structured_Mesh_2D,
        Physics_Attention_Structured_Mesh_3D,
    )
    from pointattn.compat.xcit import XCA
else:
    _HOMES = {
        "Physics_Attention_Irregular_Mesh": "transolver",
        "Physics_Attention_Structured_Mesh_2D": "transolver",
        "Physics_Attention_Structured_Mesh_3D": "transolver",
        "PointTransformerLayer": "point_transformer",
        "SA_Layer": "pct",
        "XCA": "xcit",
    }

    def __getattr__(name: str) -> Any:
        if name not in (*__all__, *_PACKAGES):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
