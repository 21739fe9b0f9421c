"""Networks small enough to test in a moment, and generated shapes for them."""

import torch

from pointattn import models
from tests.support import DEVICE

# A name, then options. Size L differs from S only in its default width.
VARIANTS = {
    "3dgtn": ("3dgtn", {}),
    "dtaformer": ("dtaformer-s", {"normalize": "softmax"}),
    "dtaformer-sum": ("dtaformer-l", {"normalize": "sum"}),
    "3dlst": ("3dlst", {"hard": False}),
    "3dlst-hard": ("3dlst", {"hard": True}),
    "sca": ("sca", {}),
    "scaa": ("scaa", {}),
    "ptv3": ("ptv3", {"voxel_size": 0.15, "depths": (1, 1), "decoder_depth": 1, "patch_size": 16, "mlp_ratio": 1}),
}


def tiny(variant, task="segmentation", **options):
    name, chosen = VARIANTS[variant]
    small = {"width": 8 if name == "3dgtn" else 16, "tokens": (8, 4), "neighbors": 8, "stem_levels": 1}
    settings = {key: value for key, value in small.items() if key in models.options(name)}
    settings |= {"num_classes": 3, "num_categories": 4 if task == "part_segmentation" else 0}
    return models.create(name, task, **settings | chosen | options).to(DEVICE)


def inputs(net, batch=2, points=64):
    arguments = [torch.randn(batch, points, width, device=DEVICE) for width in (3, net.config.in_features)]
    if net.config.num_categories:
        arguments.append(torch.arange(batch, device=DEVICE) % net.config.num_categories)
    return arguments


def shapes(clouds, points):
    """Lines, squares and cubes in turn, each turned at random, and their dimension less one."""
    labels = torch.arange(clouds) % 3
    xyz = (torch.rand(clouds, points, 3) - 0.5) * (torch.arange(3) <= labels[:, None, None])
    return (xyz @ torch.linalg.qr(torch.randn(clouds, 3, 3)).Q).to(DEVICE), labels.to(DEVICE)


def scenes(clouds, points):
    """Clouds of those three shapes, each at any of three places, so that no place tells a point's label."""
    xyz, labels = shapes(3 * clouds, points // 3)
    # Every three clouds hold every shape at every place.
    place = (labels + torch.arange(3 * clouds, device=DEVICE) // 3) % 3
    xyz[..., 0] += 2 * place[:, None]
    return xyz.view(clouds, -1, 3), labels.repeat_interleave(points // 3).view(clouds, -1)
