"""A stand-in for `knn_cuda` (KNN_CUDA 0.2), with which Point-MAE and Point-BERT form their patches."""

from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import check_shape
from pointattn.compat.unsupported import missing_names

__all__ = ["KNN", "knn"]
__version__ = "0.2"
__getattr__ = missing_names("knn_cuda")


class KNN(nn.Module):
    """The k nearest points to each query, in any number of dimensions.

    Args:
        k: how many, at most the number of points.
        transpose_mode: whether the last two axes of all inputs and results are swapped, so that points come first.
    """

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self._t = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Search a batch.

        Args:
            ref: (batch, dims, points), or (batch, points, dims) with `transpose_mode`.
            query: (batch, dims, queries), or (batch, queries, dims) with `transpose_mode`.

        Returns:
            The float32 distance, without a gradient, and the int64 index, nearest first. Both are (batch, k, queries),
            or (batch, queries, k) with `transpose_mode`.
        """
        if self._t:
            return _search(ref, query, self.k)
        check_shape("ref", ref, ("batch", "dims", "points"))
        check_shape("query", query, (*ref.shape[:2], "queries"))
        distance, index = _search(ref.mT, query.mT, self.k)
        return distance.mT.contiguous(), index.mT.contiguous()


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Search one cloud.

    Args:
        ref: (dims, points).
        query: (dims, queries).
        k: how many neighbours, at most the number of points.

    Returns:
        The distance and the index, both (k, queries).
    """
    check_shape("ref", ref, ("dims", "points"))
    check_shape("query", query, (ref.shape[0], "queries"))
    distance, index = _search(ref.T[None], query.T[None], k)
    return distance[0].T.contiguous(), index[0].T.contiguous()


def _search(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    check_shape("ref", ref, ("batch", "points", "dims"))
    check_shape("query", query, (ref.shape[0], "queries", ref.shape[2]))
    if k > ref.shape[1]:
        raise ValueError(f"k is {k}, but ref has only {ref.shape[1]} points")
    ref, query = (x.detach() if x.is_floating_point() else x.float() for x in (ref, query))
    index, distance = F.knn(ref, query, k)
    # Callers add each cloud's first row to the index, so a missing neighbour's -1 would read the cloud before.
    return distance.float(), index.clamp(min=0)
