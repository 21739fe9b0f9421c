"""The networks of both theses, for classification, semantic segmentation and part segmentation."""

from pointattn.models.catalog import NAMES, create, from_dict, options
from pointattn.models.config import TASKS, NetworkConfig
from pointattn.models.dtaformer import DTAFormer, DTAFormerConfig
from pointattn.models.gtn import GTN, GTNConfig
from pointattn.models.lst import LST, LSTConfig
from pointattn.models.network import Network
from pointattn.models.sca import SCA, SCAConfig

__all__ = [
    "GTN",
    "LST",
    "NAMES",
    "SCA",
    "TASKS",
    "DTAFormer",
    "DTAFormerConfig",
    "GTNConfig",
    "LSTConfig",
    "Network",
    "NetworkConfig",
    "SCAConfig",
    "create",
    "from_dict",
    "options",
]
