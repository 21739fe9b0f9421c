import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import Packing, models
from tests.models.tiny import VARIANTS, tiny
from tests.support import DEVICE

ARCHITECTURES = ["3dgtn", "dtaformer", "3dlst", "scaa", "ptv3"]


def pack(net, lengths):
    """Clouds of different sizes at different places, and their categories if the network takes any."""
    packing = Packing.from_lengths(lengths)
    cloud = packing.batch_on(DEVICE)[:, None]
    xyz = torch.randn(packing.total, 3, device=DEVICE) * (1 + cloud) + 100 * cloud
    category = torch.arange(packing.clouds, device=DEVICE) % 4 if net.config.num_categories else None
    return xyz, torch.randn(packing.total, net.config.in_features, device=DEVICE), category, packing


def one_by_one(net, xyz, features, category, packing):
    clouds = zip(xyz.split(packing.lengths.tolist()), features.split(packing.lengths.tolist()), strict=True)
    logits = [
        net(points[None], values[None], None if category is None else category[cloud, None]).flatten(0, -2)
        for cloud, (points, values) in enumerate(clouds)
        if len(points)
    ]
    return torch.cat(logits)


def with_statistics(net):
    """Until BatchNorm has seen data, the logits hardly depend on the input."""
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    with torch.no_grad():
        net(*pack(net, [40, 90, 3, 60, 25, 9]))
    return net.eval()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("task", models.TASKS)
def test_each_cloud_of_a_pack_gets_what_it_gets_alone(variant, task):
    net = with_statistics(tiny(variant, task, in_features=2))
    xyz, features, category, packing = pack(net, [1, 333, 2, 7, 41])
    with torch.no_grad():
        logits = net(xyz, features, category, packing=packing)
        torch.testing.assert_close(logits, one_by_one(net, xyz, features, category, packing), atol=2e-4, rtol=2e-4)


@given(st.sampled_from(ARCHITECTURES), st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(any))
def test_a_segmenter_takes_empty_clouds_and_grids_full_of_ties(variant, lengths):
    options = {"3dgtn": {"sampling": "random", "stem_levels": 2}, "dtaformer": {"extent": 3.0}}.get(variant, {})
    net = tiny(variant, "part_segmentation", **options).eval()
    xyz, *rest = pack(net, lengths)
    with torch.no_grad():
        torch.testing.assert_close(net(xyz.round(), *rest), one_by_one(net, xyz.round(), *rest))


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("variant", ARCHITECTURES)
@pytest.mark.parametrize("task", ["classification", "part_segmentation"])
def test_a_pack_of_equal_clouds_trains_like_the_dense_batch(variant, task):
    net = tiny(variant, task).double()
    for name, parameter in net.named_parameters():
        if name.endswith("position_bias.norm.bias"):  # at 0, a point's offset from itself lies on the ReLU's kink
            torch.nn.init.normal_(parameter)
    xyz, features, category, packing = pack(net, [30] * 4)
    xyz = xyz.double().requires_grad_()
    results = []
    for arguments in [(xyz, features, category, packing), (xyz.view(4, 30, 3), features.view(4, 30, 3), category)]:
        torch.manual_seed(1)
        logits = net(*arguments).flatten(0, -2)
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), [xyz, *net.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_unequal_clouds_train_under_autocast(variant):
    net = tiny(variant, "part_segmentation")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        logits = net(*pack(net, [1, 0, 50, 3]))
    logits.float().square().mean().backward()
    assert logits.dtype == torch.bfloat16
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_a_nan_stays_in_its_own_cloud_of_a_pack(variant):
    net = tiny(variant).eval()
    xyz, *rest = pack(net, [20, 30])
    expected = net(xyz, *rest)
    xyz[5, 1] = torch.nan
    logits = net(xyz, *rest)
    assert logits[:20].isnan().all()
    torch.testing.assert_close(logits[20:], expected[20:])


@pytest.mark.parametrize(
    ("task", "lengths", "message"),
    [
        ("segmentation", None, "come with a Packing"),
        ("segmentation", [3, 4], "has 8 rows, but its packing covers 7"),
        ("classification", [3, 0, 5], "at least one point in every cloud"),
    ],
)
def test_a_wrong_pack_is_named(task, lengths, message):
    with pytest.raises(ValueError, match=message):
        tiny("sca", task)(torch.ones(8, 3, device=DEVICE), packing=lengths and Packing.from_lengths(lengths))


def test_a_packed_network_compiles_as_one_graph_in_evaluation():
    torch.compiler.reset()
    net, xyz = tiny("3dlst", attention=False).eval(), torch.rand(79, 3, device=DEVICE)
    compiled, packing = torch.compile(net, fullgraph=True, backend="eager"), Packing.from_lengths([20, 50, 9])
    torch.testing.assert_close(compiled(xyz, packing=packing), net(xyz, packing=packing))
