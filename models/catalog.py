"""The networks by name, and from stored configurations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pointattn.models.config import FORMAT_VERSION, NetworkConfig
from pointattn.models.dtaformer import DTAFormer, DTAFormerConfig
from pointattn.models.gtn import GTN, GTNConfig
from pointattn.models.lst import LST, LSTConfig
from pointattn.models.network import Network
from pointattn.models.ptv3 import PTv3, PTv3Config
from pointattn.models.sca import SCA, SCAConfig

_NETWORKS: dict[type[NetworkConfig], type[Network]] = {
    GTNConfig: GTN,
    DTAFormerConfig: DTAFormer,
    LSTConfig: LST,
    SCAConfig: SCA,
    PTv3Config: PTv3,
}
_PRESETS: dict[str, tuple[type[NetworkConfig], dict[str, Any]]] = {
    "3dgtn": (GTNConfig, {}),
    "dtaformer-s": (DTAFormerConfig, {}),
    "dtaformer-l": (DTAFormerConfig, {"width": 128}),
    "3dlst": (LSTConfig, {}),
    "sca": (SCAConfig, {}),
    "scaa": (SCAConfig, {"auto_pooling": True}),
    "ptv3": (PTv3Config, {}),
}
_PROBLEM = ("task", "in_features", "num_classes", "num_categories")

NAMES = tuple(_PRESETS)


def create(
    name: str,
    task: str = "segmentation",
    in_features: int = 3,
    *,
    num_classes: int,
    num_categories: int = 0,
    **options: Any,
) -> Network:
    """Build an untrained network, to be called as `net(xyz, features=None, category=None, packing=None)`.

    Args:
        name: one of `NAMES`.
        task: "classification", "segmentation" or "part_segmentation".
        in_features: the channels of `features`. With 3, a call may leave them out and the coordinates stand in.
        num_classes: the logits for each cloud or point.
        num_categories: the object categories that a part segmenter is told.
        options: further fields of the network's configuration, which `options(name)` lists.
    """
    kind, preset = _preset(name)
    problem = dict(zip(_PROBLEM, (task, in_features, num_classes, num_categories), strict=True))
    return _build(name, kind, {**preset, **options, **problem})


def options(name: str) -> dict[str, Any]:
    """The options that `create` takes for a network, with their defaults."""
    kind, preset = _preset(name)
    return {field.name: field.default for field in dataclasses.fields(kind) if field.name not in _PROBLEM} | preset


def from_dict(stored: Mapping[str, Any]) -> Network:
    """Build an untrained network from what `net.config.to_dict()` gave."""
    settings = dict(stored)
    version, architecture = settings.pop("format_version", None), settings.pop("architecture", None)
    if version != FORMAT_VERSION:
        raise ValueError(f"a network's configuration must have format_version {FORMAT_VERSION}; got {version!r}")
    kinds = {kind.architecture: kind for kind in _NETWORKS}
    if not isinstance(architecture, str) or architecture not in kinds:
        raise ValueError(f"architecture must be one of {', '.join(kinds)}; got {architecture!r}")
    if "num_classes" not in settings:
        raise ValueError("the network's configuration lacks num_classes")
    return _build(architecture, kinds[architecture], settings)


def _preset(name: str) -> tuple[type[NetworkConfig], dict[str, Any]]:
    if name not in _PRESETS:
        raise ValueError(f"the network must be one of {', '.join(NAMES)}; got {name!r}")
    return _PRESETS[name]


def _build(name: str, kind: type[NetworkConfig], settings: dict[str, Any]) -> Network:
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [key for key in settings if key not in known]:
        valid = ", ".join(key for key in known if key not in _PROBLEM)
        raise ValueError(f"{name} has no option {', '.join(unknown)}; its options are {valid}")
    return _NETWORKS[kind](kind(**settings))
