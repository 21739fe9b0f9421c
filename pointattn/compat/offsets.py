"""Pointcept's `offset`, the end of each cloud, as a `Packing`."""

from torch import Tensor
from torch.nn.functional import pad

from pointattn.assertions import is_free_to_read
from pointattn.checks import check_shape
from pointattn.packing import Packing


def read_offset(name: str, offset: Tensor, total: int) -> Packing:
    """The packing of `total` rows. On a GPU this does not wait, and wrong ends fail an assertion there."""
    check_shape(name, offset, ("clouds",))
    if is_free_to_read(offset):
        return Packing.from_offset(offset)
    return Packing.from_cu_seqlens(pad(offset, (1, 0)), total)
