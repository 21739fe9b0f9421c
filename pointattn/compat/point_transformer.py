"""The layer of Point Transformer (Zhao et al., 2021), as POSTECH's code and Pointcept lay it out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointattn import functional as F
from pointattn.backend import current_backend, use_backend
from pointattn.checks import check_shape
from pointattn.nn.variants.vector import VectorAttention
from pointattn.ops import geometry_formulas
from pointattn.ops.operator import Operator
from pointattn.packing import Packing

PADDINGS = ("first", "zeros")


class PointTransformerLayer(VectorAttention):
    """Vector attention over the `nsample` nearest points, on a packed `[xyz, features, offset]`.

    Args:
        in_planes: the number of channels of the input.
        out_planes: the number of channels of the result.
        share_planes: how many channels share a weight.
        nsample: the number of neighbours, the point itself included.
        padding: what fills the spare slots of a cloud with fewer than `nsample` points: its "first" point, as in
            POSTECH's code, or a key, value and offset of "zeros", as in Pointcept.
    """

    def __init__(
        self, in_planes: int, out_planes: int, share_planes: int = 8, nsample: int = 16, *, padding: str = "first"
    ) -> None:
        super().__init__(in_planes, out_planes, share_planes, nsample)
        if padding not in PADDINGS:
            raise ValueError(f"padding must be one of {', '.join(PADDINGS)}; got {padding!r}")
        self.mid_planes, self.out_planes, self.share_planes = out_planes, out_planes, share_planes
        self.nsample, self.padding = nsample, padding

    def forward(self, pxo: Sequence[Any]) -> Tensor:  # type: ignore[override]
        """Let every point attend to its nearest neighbours.

        Args:
            pxo: a list of the coordinates (total, 3), the features (total, in_planes) and each cloud's end (clouds,).
                The layer reads the ends on the host, and a `Packing` in their place spares a GPU that wait.

        Returns:
            (total, out_planes).
        """
        if not isinstance(pxo, (list, tuple)) or len(pxo) != 3:
            got = f"{len(pxo)} items" if isinstance(pxo, (list, tuple)) else type(pxo).__name__
            raise TypeError(f"the input must be one list, [xyz, features, offset]; got {got}")
        xyz, x, offset = pxo
        check_shape("features", x, ("total", self.dim))
        self._check_coordinates(xyz, x)
        if isinstance(offset, Packing):
            index = F.knn(xyz.detach(), xyz.detach(), self.nsample, packing=offset).index
        else:
            check_shape("offset", offset, ("clouds",))
            index = _KNN_BY_OFFSET(xyz.detach(), offset, self.nsample, current_backend())
        missing = index < 0
        index = torch.where(missing, torch.arange(x.shape[0], device=x.device)[:, None], index)
        if self.padding == "zeros":
            return self._attend(x, xyz, index, blank=missing)
        # A point with spare slots has its whole cloud for neighbours, so the least of them is the cloud's first.
        return self._attend(x, xyz, torch.where(missing, index.amin(1, keepdim=True), index))


def knn_by_offset(xyz: Tensor, offset: Tensor, k: int, backend: str) -> Tensor:
    """An op of its own, since validating the offsets reads them, which torch.compile cannot trace."""
    with use_backend(backend):
        return F.knn(xyz, xyz, k, packing=Packing.from_offset(offset)).index


_KNN_BY_OFFSET = Operator(
    knn_by_offset,
    lambda xyz, _, k, __: xyz.new_empty(xyz.shape[0], k, dtype=torch.int64),
    formula=geometry_formulas.knn_by_offset,
)
