import pytest
import torch

from pointattn import models, use_backend
from pointattn.tasks.frozen import freeze


@pytest.mark.parametrize(
    ("name", "options", "points"),
    [
        ("3dlst", {"width": 24, "tokens": (5, 3), "neighbors": 10}, 333),
        ("3dlst", {"width": 8, "tokens": (4,), "neighbors": 70, "hard": True}, 64),
        ("dtaformer-s", {"width": 16, "tokens": (8, 8), "stem_levels": 0}, 200),
        ("3dgtn", {"width": 16, "edge_layers": 1, "stem_levels": 1}, 200),
        ("ptv3", {"width": 16, "voxel_size": 0.15, "depths": (1, 1), "decoder_depth": 1, "patch_size": 16}, 100),
        ("scaa", {"width": 16}, 100),
    ],
)
def test_a_frozen_network_gives_the_same_logits(name, options, points):
    network = models.create(name, in_features=5, num_classes=4, **options).eval()
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm1d):  # a negative scale would turn a misplaced maximum into a minimum
            norm.weight.data.uniform_(-1.5, 1.5), norm.bias.data.normal_(0, 0.3)
            norm.running_mean.normal_(0, 0.3), norm.running_var.uniform_(0.5, 2)
    xyz, features = torch.rand(2, points, 3), torch.randn(2, points, 5)
    frozen = freeze(network)
    assert len(list(frozen.parameters())) < len(list(network.parameters()))
    with torch.inference_mode():
        torch.testing.assert_close(frozen(xyz, features), network(xyz, features), rtol=1e-4, atol=2e-5)
    with use_backend("torch"):
        assert freeze(network) is network
