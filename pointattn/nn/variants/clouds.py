"""Statistics of each cloud, for dense and packed batches alike."""

import torch
from torch import Tensor

from pointattn.packing import Packing


def cloud_mean(x: Tensor, packing: Packing | None) -> Tensor:
    """Each cloud's mean of (batch, points, channels) or packed (total, channels), made to broadcast against x."""
    if packing is None:
        return x.mean(1, keepdim=True)
    means = torch.segment_reduce(x, "mean", offsets=packing.bounds_on(x.device), unsafe=True, initial=0)
    return means[packing.batch_on(x.device)]
