import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from pointattn import models, use_backend
from tests.models.tiny import VARIANTS, inputs, scenes, shapes, tiny
from tests.nn.blocks.support import saved_bytes
from tests.support import DEVICE

every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_architecture = pytest.mark.parametrize("variant", ["3dgtn", "dtaformer", "3dlst", "scaa", "ptv3"])
# The number of Point Transformer V3's voxels depends on the data.
every_fixed_size = pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "ptv3"])
both_heads = pytest.mark.parametrize("task", ["classification", "part_segmentation"])


def loss_of(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def step(net, *arguments):
    """The logits and all gradients of one seeded pass."""
    torch.manual_seed(1)
    logits = net(*arguments)
    labels = torch.randint(3, logits.shape[:-1], device=DEVICE)
    names, parameters = zip(*net.named_parameters(), strict=True)
    return logits, dict(zip(names, torch.autograd.grad(loss_of(logits, labels), parameters), strict=True))


@every_variant
@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_overfits_a_task_that_needs_shape(variant, task):
    xyz, labels = shapes(12, 64) if task == "classification" else scenes(3, 96)
    net = tiny(variant, task, dropout=0.0)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-2, fused=True)
    steps = 250 if "sca" in variant else 60  # with no neighbourhoods, SCA must read shape from the whole cloud
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, total_iters=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(net(xyz), labels).backward()
        optimizer.step()
        schedule.step()
    assert (net.eval()(xyz).argmax(dim=-1) == labels).float().mean() > 0.95


@pytest.mark.filterwarnings("ignore:.*float64")
@every_variant
@pytest.mark.parametrize("task", models.TASKS)
def test_every_parameter_gets_a_gradient(variant, task):
    net = tiny(variant, task, in_features=5, width=16).double()
    logits, gradients = step(net, *inputs(net, batch=4, points=128))
    assert logits.shape == ((4, 3) if task == "classification" else (4, 128, 3))
    # In float64, rounding cannot pass for a gradient. Only GFL's output biases have none: its BatchNorm cancels them.
    idle = [name for name, gradient in gradients.items() if not 1e-12 < gradient.abs().max() < torch.inf]
    assert idle == [name for name in gradients if ".enhance." in name and name.endswith("projection.bias")]


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *((variant, {"attention": False}) for variant in ("3dgtn", "dtaformer", "3dlst", "scaa")),
        ("3dgtn", {"point_attention": False}),
        ("3dgtn", {"channel_attention": False}),
        ("3dgtn", {"multi_scale": False}),
        ("3dgtn", {"sampling": "random"}),
        ("3dgtn", {"graph_convolution": False}),
        ("3dgtn", {"edge_layers": 1}),
        ("dtaformer", {"point_attention": False, "channel_attention": False}),
        ("3dlst", {"point_attention": False, "channel_attention": False}),
        ("3dlst", {"stem_levels": 0}),
        ("ptv3", {"attention": False}),
        ("ptv3", {"attention_from": 2, "position": "rotary"}),
        ("ptv3", {"position": "bias"}),
    ],
    ids=str,
)
@both_heads
def test_an_ablation_trains_and_changes_the_network(variant, options, task):
    full, ablated = tiny(variant, task), tiny(variant, task, **options)
    arguments = inputs(full)
    assert all(gradient.isfinite().all() for gradient in step(ablated, *arguments)[1].values())
    if "sampling" in options:
        full.load_state_dict(ablated.state_dict())
        assert not torch.allclose(full.eval()(*arguments), ablated.eval()(*arguments))
    else:
        assert sum(map(torch.numel, ablated.parameters())) != sum(map(torch.numel, full.parameters()))


@every_variant
@both_heads
def test_evaluation_ignores_the_rest_of_the_batch(variant, task):
    net = tiny(variant, task)
    arguments = inputs(net, batch=3, points=100)
    net(*arguments)
    together = net.eval()(*arguments)
    for cloud in range(3):
        torch.testing.assert_close(net(*(argument[cloud, None] for argument in arguments))[0], together[cloud])


@every_variant
def test_a_nan_shows_in_its_own_cloud_alone(variant):
    net = tiny(variant).eval()
    xyz = inputs(net)[0]
    expected = net(xyz)
    xyz[0, 5, 1] = torch.nan
    logits = net(xyz)
    assert logits[0].isnan().all()
    torch.testing.assert_close(logits[1], expected[1])


@every_variant
def test_order_changes_nothing_even_on_a_grid_full_of_ties(variant):
    net, order = tiny(variant).eval(), torch.randperm(144, device=DEVICE)
    xyz = torch.cartesian_prod(*(torch.arange(size, device=DEVICE) * 0.1 for size in (6.0, 6.0, 4.0)))[None]
    torch.testing.assert_close(net(xyz[:, order]), net(xyz)[:, order])


@every_architecture
def test_survey_coordinates_and_units_change_nothing(variant):
    net = tiny(variant).eval()
    xyz = inputs(net)[0]
    torch.testing.assert_close(net(xyz.double() * 8 + 4841948), net(xyz), atol=1e-4, rtol=0)


def test_extent_keeps_the_size_of_a_cloud():
    metres, feet = tiny("3dlst", extent=2).eval(), tiny("3dlst", extent=8).eval()
    feet.load_state_dict(metres.state_dict())
    xyz = inputs(metres)[0]
    torch.testing.assert_close(feet(4 * xyz), metres(xyz))
    assert not torch.allclose(metres(4 * xyz), metres(xyz), atol=1e-3)


@given(st.sampled_from(list(VARIANTS)), st.integers(1, 300), st.integers(0, 3), st.integers(0, 3))
def test_takes_any_size_and_degenerate_clouds(variant, points, dimensions, levels):
    net = tiny(variant, **({} if variant in ("sca", "scaa", "ptv3") else {"stem_levels": levels}))
    xyz = torch.randn(1, points, 3, device=DEVICE) * (torch.arange(3, device=DEVICE) < dimensions)
    logits, gradients = step(net, xyz)
    assert logits.shape == (1, points, 3)
    assert all(values.isfinite().all() for values in (logits, net.eval()(xyz), *gradients.values()))


@every_architecture
def test_labels_a_hundred_thousand_points(variant):
    # Attention among 3DGTN's 25,000 centres would be the slowest test on a CPU.
    lighter = {"point_attention": False} if variant == "3dgtn" and DEVICE.type == "cpu" else {}
    net = tiny(variant, width=4, **lighter).eval()
    with torch.inference_mode():
        logits = net(torch.rand(1, 100_003, 3, device=DEVICE))
    assert logits.shape == (1, 100_003, 3)
    assert logits.isfinite().all()


@pytest.mark.parametrize("variant", ["3dgtn", "dtaformer", "dtaformer-sum", "3dlst", "3dlst-hard", "ptv3"])
def test_backends_agree_with_the_reference(variant, backend):
    net = tiny(variant).eval()
    arguments = inputs(net, batch=1)
    actual = step(net, *arguments)
    with use_backend("reference"):
        torch.testing.assert_close(actual, step(net, *arguments), atol=1e-5, rtol=1e-4)


@every_variant
@both_heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trains_under_autocast(variant, task, dtype):
    net = tiny(variant, task)
    arguments = inputs(net, batch=4)
    with torch.autocast(DEVICE.type, dtype):
        logits = net(*arguments)
    logits.float().square().mean().backward()
    assert logits.dtype == dtype
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@every_architecture
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_runs_in_the_dtype_of_its_weights(variant, dtype):
    net = tiny(variant, "part_segmentation").eval()
    arguments = inputs(net)
    expected = net(*arguments)
    logits = net.to(dtype)(*arguments)
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float(), expected, atol=0.05 if dtype == torch.bfloat16 else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("3dgtn", {"stem_levels": 0, "multi_scale": False, "task": "classification"}),
        ("dtaformer", {"stem_levels": 0, "tokens": (24,)}),
        ("3dlst", {"tokens": (8,)}),
        ("scaa", {"num_categories": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compiles_as_one_graph_for_any_size(variant, options):
    torch.compiler.reset()
    net = tiny(variant, **options)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    for points, stance in [(80, "default"), (131, "fail_on_recompile")]:
        arguments = inputs(net, points=points)
        for argument in arguments[:2]:
            torch._dynamo.maybe_mark_dynamic(argument, 1)
        with torch.compiler.set_stance(stance):
            logits, gradients = step(compiled, *arguments)
        expected, expected_gradients = step(net, *arguments)
        torch.testing.assert_close([logits, *gradients.values()], [expected, *expected_gradients.values()])


@every_fixed_size
@both_heads
def test_inference_reads_no_value_on_the_host(variant, task):
    # A fake tensor holds no values, so anything that would wait for a GPU raises.
    net = tiny(variant, task).eval()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        category = torch.ones(2, 4, device=DEVICE) if net.config.num_categories else None
        assert net(torch.empty(2, 64, 3, device=DEVICE), category=category).shape[-1] == 3


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@every_fixed_size
def test_inference_captures_into_a_cuda_graph(variant):
    net, graph = tiny(variant, "part_segmentation").eval(), torch.cuda.CUDAGraph()
    captured, fresh = inputs(net, points=512), inputs(net, points=512)
    with torch.no_grad():
        expected = net(*fresh)
        with torch.cuda.graph(graph):
            logits = net(*captured)
    torch._foreach_copy_(captured[:2], fresh[:2])
    graph.replay()
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("hard", [False, True])
def test_3dlst_keeps_under_18_kb_a_point_for_backward(hard):
    net = models.create("3dlst", num_classes=8, hard=hard).to(DEVICE)
    small, large = (saved_bytes(net, torch.rand(1, points, 3, device=DEVICE)) for points in (2000, 4000))
    assert (large - small) / 2000 < 18_000


def test_a_category_is_an_index_or_one_hot_and_matters():
    net = tiny("3dlst", "part_segmentation").eval()
    xyz, _, category = inputs(net)
    logits = net(xyz, category=category)
    assert torch.equal(net(xyz, category=torch.nn.functional.one_hot(category, 4)), logits)
    assert not torch.allclose(net(xyz, category=category + 1), logits)


def test_zero_features_need_no_tensor():
    net = tiny("3dlst", in_features=0).eval()
    xyz, empty = inputs(net)
    assert torch.equal(net(xyz), net(xyz, empty))


XYZ = torch.ones(2, 64, 3)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (XYZ.mT,), r"xyz must have shape \(batch, points, 3\)"),
        ({}, (XYZ[:, :0],), "at least one point"),
        ({}, (XYZ.long(),), "xyz must be float32"),
        ({"in_features": 5}, (XYZ,), "in_features=5"),
        ({"in_features": 6}, (XYZ, XYZ), r"in_features=6, must have shape \(2, 64, 6\)"),
        ({}, (XYZ, None, torch.tensor([0, 1])), "without num_categories"),
        ({"num_categories": 4}, (XYZ,), "category is missing"),
        ({"num_categories": 4}, (XYZ, None, torch.tensor([0, 4])), "from 0 to 3"),
        ({"num_categories": 4}, (XYZ, None, torch.tensor([0.0, 1.0])), "integers"),
    ],
)
def test_bad_input_is_named(options, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny("sca", **options).cpu()(*arguments)
