import pytest
import torch

from pointattn import models
from pointattn.cli.train import _parse_option
from pointattn.tasks.recipes import choose_recipe
from tests.models.tiny import tiny
from tests.nn.blocks.support import saved_bytes
from tests.support import DEVICE


def test_memory_is_linear_in_the_points_of_a_surface():
    def kept(side):
        net = tiny("ptv3", extent=1.0, voxel_size=1.5)
        return saved_bytes(net, torch.rand(1, side**2, 3, device=DEVICE) * torch.tensor([side, side, 0], device=DEVICE))

    assert kept(80) < 4.1 * kept(40)


def test_evaluation_compiles_as_one_graph_for_any_number_of_voxels():
    torch.compiler.reset()
    net = tiny("ptv3", depths=(1,), attention=False).eval()
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    for spread, stance in [(1, "default"), (0, "fail_on_recompile")]:
        xyz = spread * torch.rand(1, 80, 3, device=DEVICE)
        with torch.compiler.set_stance(stance):
            logits = compiled(xyz)
        torch.testing.assert_close(logits, net(xyz))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multipliers": (1,)}, "a number for each of 2 stages"),
        ({"attention_from": 3}, "a stage from 1 to 2"),
        ({"voxel_size": 0}, "voxel_size"),
        ({"position": "rotary", "width": 4}, "at least 6 channels"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tiny("ptv3", **options)


def test_a_cloud_that_spans_too_many_voxels_is_refused():
    with pytest.raises(ValueError, match="raise voxel_size"):
        tiny("ptv3", extent=1.0).cpu()(1e6 * torch.rand(1, 9, 3))


@pytest.mark.parametrize("recipe", ["small", "full"])
def test_a_recipes_voxels_follow_the_points_unless_the_user_sets_them(recipe):
    def voxel_size(points, **options):
        return choose_recipe(recipe, "ptv3", "segmentation", options, True, points=points).options["voxel_size"]

    assert voxel_size(900) == 2 * voxel_size(3600)
    assert voxel_size(900, voxel_size=0.3) == 0.3


def test_the_command_line_can_ask_for_one_stage():
    options = dict(map(_parse_option, ["depths=2", "multipliers=1", "position=rotary"]))
    assert models.create("ptv3", num_classes=2, **options).config.depths == (2,)
