"""Draw a cloud coloured by supertoken and by decision score: python examples/plot_tokens.py [PICTURE]"""

import sys

import torch
from matplotlib.figure import Figure

from pointattn import functional as F
from pointattn import nn

POINTS, DIM, SUPERTOKENS, KEPT = 3000, 16, 8, 64


def make_scene() -> tuple[torch.Tensor, torch.Tensor]:
    """A made-up plot with a house and a tree: xyz (points, 3) in metres, and which points are not ground."""
    x, y = 20 * torch.rand(2, POINTS) - 10
    roof = (5 - 0.6 * (y + 4).abs()) * ((x + 4).abs() < 4) * ((y + 4).abs() < 3)
    crown = (9 - (x - 5) ** 2 - (y - 4) ** 2).relu().sqrt()
    z = roof + (4 + crown * (2 * torch.rand(POINTS) - 1)) * (crown > 0)
    return torch.stack([x, y, z], dim=1), z > 0


torch.manual_seed(0)
xyz, is_object = make_scene()
points = xyz[None] / 5
embed = torch.nn.Linear(3, DIM)
cluster, select = nn.SupertokenOptimization(DIM, SUPERTOKENS), nn.TokenSparsification(DIM)
layers = torch.nn.ModuleList([embed, cluster, select])

# In a network both learn from its loss. Here a moment of training makes the supertokens compact, and the
# decision scores favour what stands above the ground.
optimizer = torch.optim.Adam(layers.parameters(), lr=0.02)
for _ in range(60):
    features = embed(points)
    weights = cluster(features)[1].dense()[0, 0]  # (points, supertokens)
    centres = weights.T @ points[0] / weights.sum(0)[:, None]
    spread = (weights @ centres - points[0]).square().mean()
    loss = spread + torch.nn.functional.binary_cross_entropy(select(features, KEPT).keep[0], is_object.float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

layers.eval()
with torch.no_grad():
    _, assignment = cluster(embed(points))
    supertoken = assignment.index()[0, :, 0]
    selection = select(embed(points), KEPT)
    score, kept = selection.keep[0], F.group(xyz[None], selection.index)[0]

figure = Figure(figsize=(11, 4.4), layout="constrained")
left, right = figure.subplots(1, 2, subplot_kw={"projection": "3d", "computed_zorder": False})
left.scatter(*xyz.T, c=supertoken, cmap="tab10", vmin=0, vmax=10, s=5, depthshade=False)
dots = right.scatter(*xyz.T, c=score, vmin=0, vmax=1, s=5, depthshade=False)
right.scatter(*kept.T, c="red", s=8, depthshade=False, label=f"the {KEPT} points kept as tokens")
right.legend(loc="upper left")
figure.colorbar(dots, ax=right, shrink=0.7, pad=0.1, label="decision score")
for axes, title in ((left, "Each point's supertoken"), (right, "Each point's decision score")):
    axes.set(title=title, xlabel="x (m)", ylabel="y (m)", zlabel="z (m)", aspect="equal")
    axes.locator_params(nbins=4)
picture = sys.argv[1] if len(sys.argv) > 1 else "tokens.png"
figure.savefig(picture, dpi=110)
print(f"wrote {picture}")
