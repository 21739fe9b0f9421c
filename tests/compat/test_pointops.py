import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn.compat import pointops
from tests.geometry import lattice, on_x
from tests.support import DEVICE


def ends(*lengths):
    return torch.tensor(lengths, device=DEVICE).cumsum(0).int()


def line(*values):
    return on_x(*values)[0]


def test_knn_pads_a_small_cloud_and_gives_no_gradient():
    index, distance = pointops.knn_query(3, line(0, 3, 1, 7).requires_grad_(), ends(3, 1))
    assert (index.dtype, distance.requires_grad) == (torch.int32, False)
    assert index.tolist() == [[0, 2, 1], [1, 2, 0], [2, 0, 1], [3, -1, -1]]
    assert distance.tolist() == [[0, 1, 3], [0, 2, 3], [0, 1, 2], [0, 1e5, 1e5]]


def test_sampling_starts_at_each_clouds_first_point():
    index = pointops.farthest_point_sampling(line(0, 3, 1, 7, 8, 2), ends(3, 3), ends(2, 2))
    assert (index.dtype, index.tolist()) == (torch.int32, [0, 1, 3, 5])


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 40), max_size=3), nsample=st.integers(1, 12), inner=st.sampled_from([0, 0.3]))
def test_balls_match_a_loop(lengths, nsample, inner):
    offset = ends(5, *lengths)
    xyz, batch = lattice(int(offset[-1])), pointops.offset2batch(offset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pointops, "_CHUNK_QUERIES", 32)
        index, distance = pointops.ball_query(nsample, 0.6, inner, xyz, offset)
        drawn, drawn_distance = pointops.random_ball_query(nsample, 0.6, inner, xyz, offset)
    for query, row in enumerate((xyz[:, None] - xyz).norm(dim=-1)):
        inside = (batch == batch[query]) & ((row == 0) | ((row >= inner) & (row < 0.6)))
        ball = sorted(inside.nonzero()[:, 0].tolist(), key=row.tolist().__getitem__)
        spare = [-1] * (nsample - len(ball))
        expected = ball + spare if spare else [ball[slot * len(ball) // nsample] for slot in range(nsample)]
        assert index[query].tolist() == expected
        assert len(set(drawn[query, : len(ball)].tolist()) & set(ball)) == nsample - len(spare)
        assert drawn[query, len(ball) :].tolist() == spare
        for found, length in ((index[query], distance[query]), (drawn[query], drawn_distance[query])):
            torch.testing.assert_close(length, torch.where(found < 0, 1e5, row[found]))


def test_random_balls_differ_between_calls():
    xyz, offset = lattice(50), ends(50)
    assert not torch.equal(*(pointops.random_ball_query(4, 2, 0, xyz, offset)[0] for _ in range(2)))


def test_groups_put_offsets_first_and_zeros_in_spare_slots():
    xyz, features = line(0, 3, 7), torch.tensor([[10], [20], [30]], dtype=torch.float16, device=DEVICE)
    arguments = (features, xyz, ends(2, 1), line(2, 9), ends(1, 1))
    groups, index = pointops.knn_query_and_group(*arguments, nsample=2, with_xyz=True)
    assert groups.dtype == torch.float32
    assert groups[..., ::3].tolist() == [[[1, 20], [-2, 10]], [[-2, 30], [0, 0]]]
    assert torch.equal(pointops.grouping2(features, index), groups[..., 3:])
    assert torch.equal(pointops.ball_query_and_group(*arguments, max_radio=5, nsample=2, with_xyz=True)[0], groups)


def test_dilation_shrinks_to_fit_a_small_cloud():
    xyz, queries = line(*range(12)), line(0, 8)
    index = pointops.query_and_group(3, xyz, queries, xyz, None, ends(8, 4), ends(1, 1), dilation=2, with_feat=False)
    assert index.tolist() == [[0, 3, 6], [8, 9, 11]]


def test_interpolation_weights_by_the_distance_and_stays_within_a_cloud():
    features = torch.tensor([[4.0], [8], [1e9]], device=DEVICE, requires_grad=True)
    out = pointops.interpolation(line(0, 4, 1), line(1, 5), features, ends(2, 1), ends(1, 1))
    assert out[:, 0].tolist() == [5, 1e9]
    assert torch.autograd.grad(out.sum(), features)[0][:, 0].tolist() == [0.75, 0.25, 1]


def test_offsets_and_batches_convert():
    batch = pointops.offset2batch(ends(2, 0, 1))
    assert batch.tolist() == [0, 0, 2]
    torch.testing.assert_close(pointops.batch2offset(batch), ends(2, 0, 1))


def test_searches_never_read_the_offsets_on_the_host():
    def step(features, xyz, offset):
        groups, _ = pointops.ball_query_and_group(features, xyz, offset, max_radio=0.5, nsample=3, with_xyz=True)
        return pointops.interpolation(xyz, xyz + 0.1, groups.sum(1), offset, offset.clone())

    inputs = torch.randn(20, 2, device=DEVICE), lattice(20), ends(8, 12)
    torch.testing.assert_close(torch.compile(step, backend="eager", fullgraph=True)(*inputs), step(*inputs))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, wrong offsets fail an assertion that ends the process")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pointops.knn_query(2, x, ends(3)), ValueError, "4 rows, but its packing covers 3"),
        (lambda x: pointops.knn_query(2, x, ends(4), x, ends(2, 2)), ValueError, "as many clouds"),
        (lambda x: pointops.knn_query(2, x[None], ends(4)), ValueError, r"\(total, 3\)"),
        (lambda x: pointops.ball_query(2, 0, 1, x, ends(4)), ValueError, "less than max_radius"),
        (lambda x: pointops.knn_query_and_group(x, x, ends(4)), TypeError, "nsample"),
        (lambda x: pointops.aggregation, AttributeError, "does not provide 'aggregation'"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(lattice(4))
