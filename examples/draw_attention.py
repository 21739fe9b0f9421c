"""Draw the figure of docs/concepts.md: python examples/draw_attention.py [PICTURE]"""

import sys

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from torch import Tensor

from pointattn import functional as F

POINTS, TOKENS, CHANNELS = 48, 4, 8
COLOURS = torch.tensor(colormaps["tab10"].colors[:TOKENS])


def nearness(xy: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Queries and keys, (1, points, 1, 4), whose products are minus the squared distances in units of `reach`."""
    xy = xy / reach
    squares, ones = xy.square().sum(1, keepdim=True), torch.ones(len(xy), 1)
    return torch.cat([2 * xy, -squares, -ones], 1)[None, :, None], torch.cat([xy, ones, squares], 1)[None, :, None]


def connect(axes: Axes, starts: Tensor, ends: Tensor, weights: Tensor, colours: Tensor) -> None:
    """A line from each start to each end, as strong as its weight among the (starts, ends) weights."""
    lines = torch.stack(torch.broadcast_tensors(starts[:, None], ends[None]), dim=2).flatten(0, 1)
    strength = (weights / weights.max()).flatten()
    shades = torch.cat([colours.repeat_interleave(len(ends), 0), 0.05 + 0.8 * strength[:, None]], dim=1)
    axes.add_collection(LineCollection(lines.numpy(), colors=shades.numpy(), linewidths=0.4 + 1.4 * strength, zorder=0))


torch.manual_seed(0)
turns = torch.linspace(0, 5.6, POINTS)
xy = torch.stack([turns.cos(), turns.sin()], dim=1) * (0.55 + 0.45 * torch.rand(POINTS, 1))
centres = 0.55 * xy.view(TOKENS, -1, 2).mean(1)
(_, keys), (queries, _) = nearness(xy, 0.6), nearness(centres, 0.6)
keep = 0.1 + 0.9 * (torch.rand(POINTS) < 0.5)
features = (torch.randn(POINTS, 3) @ torch.randn(3, CHANNELS) + torch.randn(POINTS, CHANNELS))[None, :, None]

# Attention over the rows of an identity matrix returns its own weights.
among_points = F.point_attention(*nearness(xy, 0.9), torch.eye(POINTS)[None, :, None], scale=1.0)[0, :, 0]
assignment = F.supertoken_pool(queries, keys, keys, scale=2.0)[1].dense()[0, 0]
near_is_positive = torch.zeros(1, POINTS, 1, 4).index_fill(3, torch.tensor(3), -4.0)
gathered = F.weighted_cross_attention(queries, keys + near_is_positive, keys, keep[None], scale=1.0)[1].dense()[0, 0]
mixed = F.channel_attention(features, features, features, scale=1.5, unit_norm=True)
among_channels = torch.linalg.lstsq(features[0, :, 0], mixed[0, :, 0]).solution

figure = Figure(figsize=(12, 6.4), layout=ConstrainedLayoutEngine(h_pad=0.1))
(first, second, third, fourth), matrices = figure.subplots(2, 4, height_ratios=(5, 4))

connect(first, xy[8:9], xy, among_points[8:9], COLOURS[:1])
first.scatter(*xy.T, c="grey", s=22)
first.scatter(*xy[8], color=COLOURS[0].tolist(), s=90)
first.set_title("Point-wise\nEach point looks\nat every point.")

connect(second, centres, xy, assignment.T, COLOURS)
second.scatter(*xy.T, c=(assignment @ COLOURS).numpy(), s=22)
second.scatter(*centres.T, c=COLOURS.numpy(), s=150, marker="s", edgecolors="black")
second.set_title("Supertoken\nEach point chooses\namong the tokens.")

connect(third, centres, xy, gathered, COLOURS)
third.scatter(*xy.T, c="grey", s=45 * keep)
third.scatter(*centres.T, c=COLOURS.numpy(), s=150, marker="s", edgecolors="black")
third.set_title("Weighted cross-attention\nEach token chooses\namong the points.")

inputs, outputs = (torch.stack([torch.full((CHANNELS,), x), torch.linspace(1, -1, CHANNELS)], 1) for x in (-0.7, 0.7))
connect(fourth, inputs, outputs, among_channels, COLOURS[:1].expand(CHANNELS, 3))
fourth.scatter(*torch.cat([inputs, outputs]).T, c="grey", s=70, marker="D")
fourth.set_title("Channel-wise\nAll points mix\ntheir channels alike.")

for axes in (first, second, third, fourth):
    axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal")
    axes.set_axis_off()
weights = [
    (among_points, "N points", "N points", "row"),
    (assignment.T, "S tokens", "N points", "column"),
    (gathered, "S tokens", "N points", "row"),
    (among_channels, "D channels in", "D channels out", "column"),
]
for axes, (matrix, rows, columns, line) in zip(matrices, weights, strict=True):
    axes.imshow(matrix, cmap="Blues", vmin=0)
    axes.set(xlabel=f"{columns}\nEach {line} sums to 1.", ylabel=rows, xticks=[], yticks=[])
    axes.set_aspect(3 if len(matrix) == TOKENS else 1)
picture = sys.argv[1] if len(sys.argv) > 1 else "attention.png"
figure.savefig(picture, dpi=90)
print(f"wrote {picture}")
