import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn.compat import torch_cluster
from tests.geometry import lattice
from tests.support import DEVICE


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


@settings(max_examples=12)
@given(
    batches=st.tuples(*[st.lists(st.integers(0, 2), max_size=30).map(sorted)] * 2),
    dims=st.sampled_from([1, 3, 5]),
    k=st.integers(1, 8),
    skips_itself=st.booleans(),
)
def test_searches_match_a_loop(batches, dims, k, skips_itself):
    batch_x, batch_y = (tensor(*batch).long() for batch in batches)
    x, y = lattice(len(batch_x), side=4, dims=dims), lattice(len(batch_y), side=4, dims=dims)
    nearest, near = [], []
    for query, row in enumerate((y[:, None] - x).square().sum(-1).tolist()):
        cloud = [point for point in range(len(x)) if batches[0][point] == batches[1][query]]
        nearest += [[query, point] for point in sorted(cloud, key=row.__getitem__)[:k]]
        near += [[query, point] for point in cloud if row[point] < 0.75**2 and (point != query or not skips_itself)][:k]
    assert torch_cluster.knn(x, y, k, batch_x, batch_y).T.tolist() == nearest
    assert torch_cluster.radius(x, y, 0.75, batch_x, batch_y, k, ignore_same_index=skips_itself).T.tolist() == near


def test_graphs_point_from_the_neighbour_to_the_centre():
    x = tensor(0.0, 1, 3)
    assert torch_cluster.knn_graph(x, 1).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert torch_cluster.knn_graph(x, 1, flow="target_to_source").tolist() == [[0, 1, 2], [1, 0, 1]]
    assert torch_cluster.knn_graph(x, 1, loop=True).tolist() == [[0, 1, 2], [0, 1, 2]]
    assert torch_cluster.radius_graph(x, 1.5, max_num_neighbors=10**12).tolist() == [[1, 0], [0, 1]]


def test_cosine_ranks_by_the_angle():
    x, y = tensor([9.0, 9], [1, 0], [0, 0]), tensor([1.0, 1])
    assert torch_cluster.knn(x, y, 3, cosine=True)[1].tolist() == [0, 1]


@pytest.mark.parametrize("dims", [1, 4])
def test_fps_rounds_up_and_counts_along_the_pack(dims):
    src, batch = tensor(0.0, 1, 5, 0, 9, 2, 4)[:, None].repeat(1, dims), tensor(0, 0, 0, 2, 2, 2, 2)
    assert torch_cluster.fps(src, batch, random_start=False).tolist() == [0, 2, 3, 4]
    assert torch_cluster.fps(src, ratio=tensor(0.1, 0.75), random_start=False, ptr=[0, 3, 7]).tolist() == [0, 3, 4, 6]
    starts = torch.stack([torch_cluster.fps(src, batch, 0.1) for _ in range(30)])
    assert [column.unique().tolist() for column in starts.T] == [[0, 1, 2], [3, 4, 5, 6]]


def test_pytorch_geometric_finds_what_it_probes_for(installed):
    from torch_cluster import graclus_cluster, grid_cluster, knn

    assert "batch_size" in knn.__doc__
    for function in (graclus_cluster, grid_cluster):
        with pytest.raises(NotImplementedError, match="does not provide"):
            function()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch_cluster.knn_graph(x, 1, tensor(1, 0, 0)), "sorted"),
        (lambda x: torch_cluster.knn_graph(x, 1, tensor(0, 0)), "batch_x must have shape"),
        (lambda x: torch_cluster.knn_graph(x, 1, tensor(0, 1, 2), batch_size=2), "batch_size is 2"),
        (lambda x: torch_cluster.knn_graph(x, 1, flow="up"), "flow must be"),
        (lambda x: torch_cluster.knn(x, x, 1, tensor(0, 1, 1)), "give both"),
        (lambda x: torch_cluster.fps(x, ratio=2.0), "from 0 to 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(lattice(3))
