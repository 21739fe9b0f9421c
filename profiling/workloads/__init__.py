"""Everything that can be profiled, by name."""

from pointattn.profiling.workloads.convolution import CONVOLUTION
from pointattn.profiling.workloads.geometry import GEOMETRY
from pointattn.profiling.workloads.layers import LAYERS
from pointattn.profiling.workloads.modules import MODULES
from pointattn.profiling.workloads.networks import NETWORKS
from pointattn.profiling.workloads.operators import OPERATORS

WORKLOADS = OPERATORS | MODULES | GEOMETRY | CONVOLUTION | LAYERS | NETWORKS

__all__ = ["CONVOLUTION", "GEOMETRY", "LAYERS", "MODULES", "NETWORKS", "OPERATORS", "WORKLOADS"]
