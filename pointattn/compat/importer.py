"""Makes the stand-ins importable under the names of the packages that they replace."""

import importlib
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from pointattn.compat.unsupported import describe_lack

# Each is a module or a package of the same name in `pointattn.compat`.
PACKAGES = (
    "flash_attn", "spconv", "torch_scatter", "pointrope", "pointops", "pointnet2_ops", "knn_cuda", "torch_cluster",
    "chamfer",
)  # fmt: skip
_HOME = "pointattn.compat."


def install() -> list[str]:
    """Let code that imports compiled point cloud packages run on pointattn's stand-ins for them.

    Call it before importing that code. A package that is really installed always wins. Nothing is loaded until it is
    imported, calling it again changes nothing, and processes that `multiprocessing` starts later inherit it.

    Returns:
        The names that now import a stand-in, out of flash_attn, spconv, torch_scatter, pointrope, pointops,
        pointnet2_ops, knn_cuda, torch_cluster and chamfer.
    """
    _activate()
    return [name for name in PACKAGES if _is_stand_in(name) or (name not in sys.modules and _is_needed(name))]


class _Importer(MetaPathFinder, Loader):
    """Resolves `spconv.pytorch` to the very module `pointattn.compat.spconv.pytorch`, so no class exists twice.

    It must be the first finder, since the standard one would load a second copy of a stand-in's submodule.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, dot, inner = name.removeprefix(_HOME).partition(".")
        if package not in PACKAGES or not (_is_stand_in(package) if dot else name == package and _is_needed(package)):
            return None
        own = PathFinder.find_spec(name, path) if dot else importlib.util.find_spec(_HOME + package)
        if own is None:
            # With `name=name`, `from package import x` would replace this message with a vaguer one.
            raise ModuleNotFoundError(describe_lack(package, repr(inner)), name=package)
        if name.startswith(_HOME):
            return own
        return importlib.util.spec_from_loader(name, self, origin=own.origin, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        stand_in = importlib.import_module(_HOME + module.__name__)
        vars(stand_in).setdefault("__path__", [])  # Python then asks `find_spec` about the names that it lacks
        sys.modules[module.__name__] = stand_in

    def __reduce__(self) -> tuple[Callable[[], "_Importer"], tuple[()]]:
        return _activate, ()


_IMPORTER = _Importer()


def _activate() -> _Importer:
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    # A spawned process unpickles its parent's `_config` before its target and arguments, and so calls this function.
    getattr(multiprocessing.current_process(), "_config", {})["pointattn.compat"] = _IMPORTER
    return _IMPORTER


def _is_stand_in(package: str) -> bool:
    return getattr(sys.modules.get(package), "__name__", None) == _HOME + package


def _is_needed(package: str) -> bool:
    """Whether no real package has this name. Earlier finders are left out, since they may have passed the call on."""
    later = sys.meta_path[sys.meta_path.index(_IMPORTER) + 1 :]
    specs = (finder.find_spec(package, None) for finder in later if hasattr(finder, "find_spec"))
    is_real = any(spec and spec.loader for spec in specs)  # a mere folder of that name has no loader
    return not is_real and importlib.util.find_spec(_HOME + package) is not None
