"""Attention on point clouds, in memory linear in the number of points.

Names are imported when first used, so that the command line starts before PyTorch loads.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pointattn.version import __version__ as __version__

__all__ = ["Packing", "Position", "compat", "functional", "models", "nn", "use_backend"]

if TYPE_CHECKING:
    from pointattn import compat, functional, models, nn
    from pointattn.backend import use_backend
    from pointattn.packing import Packing
    from pointattn.position import Position
else:
    _HOMES = {"Packing": "packing", "Position": "position", "use_backend": "backend"}

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
