"""The networks of both theses and Point Transformer V3, for classification and for segmentation."""

from pointattn.models.catalog import NAMES, create, from_dict, options
from pointattn.models.config import TASKS, NetworkConfig
from pointattn.models.dtaformer import DTAFormer, DTAFormerConfig
from pointattn.models.gtn import GTN, GTNConfig
from pointattn.models.lst import LST, LSTConfig
from pointattn.models.network import Network
from pointattn.models.ptv3 import PTv3, PTv3Config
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
    "PTv3",
    "PTv3Config",
    "SCAConfig",
    "create",
    "from_dict",
    "options",
]
