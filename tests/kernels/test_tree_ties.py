"""A box exactly as far as the worst neighbour so far must still be searched if it holds a lower row."""

import pytest
import torch

from pointattn import functional as F
from tests.geometry import on_path, on_x


@pytest.mark.parametrize("k", [1, 3])
def test_ties_across_leaves_go_to_the_lowest_rows(k):
    # Even rows fill one leaf and odd rows another. In one of the two clouds the search starts with the odd ones.
    cloud = on_x(*[1, -1] * 32)
    xyz, queries = torch.cat([cloud, -cloud]), on_x(0).expand(2, 1, 3)
    with on_path("triton-indexed"):
        for index in (F.knn(xyz, queries, k).index, F.ball_query(xyz, queries, 2, k)):
            assert index.tolist() == [[list(range(k))]] * 2
