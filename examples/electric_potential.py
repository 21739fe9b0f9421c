"""Learn the electric potential on charged surfaces, with every cloud split over two processes.

    torchrun --standalone --nproc-per-node 2 examples/electric_potential.py

Each generated surface carries a few spots of charge. The potential at a point depends on all of them, so a network
must look across the whole surface, and half of that surface belongs to the other process. The script trains one
network with attention and one without, prints their errors on new surfaces, and draws both.
"""

import argparse
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

from pointattn import nn

SPOTS, SPOT_RADIUS, SOFTENING = 6, 0.25, 0.2
WIDTH, HEADS, TOKENS, LAYERS = 48, 3, 16, 2
BATCH, POINTS, TEST_SURFACES = 8, 512, 32


class Surfaces(NamedTuple):
    """One process's part of some charged surfaces."""

    inputs: Tensor  # (surfaces, points, 4): the coordinates and the density of charge
    potential: Tensor  # (surfaces, points)


def make_surfaces(count: int, points: int, random: torch.Generator) -> Surfaces:
    """Dented spheres. Every process draws the same ones, and keeps its own slab along the x axis."""
    directions = normalize(torch.randn(count, points, 3, generator=random), dim=2)
    waves, phases = 1.5 * torch.randn(count, 3, 4, generator=random), 7 * torch.rand(count, 1, 4, generator=random)
    xyz = directions * (1 + 0.08 * (directions @ waves + phases).sin().sum(2, keepdim=True))
    spots = (torch.cdist(xyz, xyz[:, :SPOTS]) / SPOT_RADIUS).square().mul(-0.5).exp()
    charge = spots @ torch.randn(count, SPOTS, 1, generator=random)

    mine = xyz[..., :1].argsort(dim=1).tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]
    inputs = torch.cat([xyz, charge], dim=2).take_along_dim(mine, dim=1)
    # Coulomb's law, softened so that a point's own charge stays finite. The factor brings the result near 1.
    potential = [
        (torch.cdist(own[:, :3], everywhere).square_() + SOFTENING**2).rsqrt_() @ charges[:, 0]
        for own, everywhere, charges in zip(inputs, xyz, charge, strict=True)
    ]
    return Surfaces(inputs, torch.stack(potential) * (12 / points))


def perceptron(inputs: int, outputs: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(inputs, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, outputs))


class Layer(torch.nn.Module):
    """A transformer layer. LayerNorm treats each point alone, so only the attention needs to know of the split."""

    def __init__(self, attention: bool) -> None:
        super().__init__()
        self.attention = nn.SupertokenAttention(WIDTH, HEADS, TOKENS) if attention else None
        self.norm = torch.nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.mix = perceptron(WIDTH, WIDTH)

    def forward(self, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        if self.attention is not None:
            x = x + self.attention(self.norm(x), group=group)
        return x + self.mix(self.norm(x))


class Network(torch.nn.Module):
    def __init__(self, attention: bool) -> None:
        super().__init__()
        self.embed, self.head = perceptron(4, WIDTH), torch.nn.Linear(WIDTH, 1)
        self.layers = torch.nn.ModuleList(Layer(attention) for _ in range(LAYERS))

    def forward(self, inputs: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        x = self.embed(inputs)
        for layer in self.layers:
            x = layer(x, group)
        return self.head(x).squeeze(2)


def train(attention: bool, steps: int) -> Network:
    torch.manual_seed(0)
    network, random = DistributedDataParallel(Network(attention)), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps, pct_start=0.15)
    for _ in range(steps):
        surfaces = make_surfaces(BATCH, POINTS, random)
        # The parts are equally large, so DDP's average over the processes gives the mean over all the points.
        loss = (network(surfaces.inputs, dist.group.WORLD) - surfaces.potential).square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    return network.module.eval()


def relative_error(predicted: Tensor, true: Tensor) -> float:
    """The root mean square of the error over that of the potential, across all processes."""
    sums = torch.stack([(predicted - true).square().sum(), true.square().sum()])
    dist.all_reduce(sums)
    return float((sums[0] / sums[1]).sqrt())


def whole(part: Tensor) -> Tensor:
    """The rows of every process, one after the other."""
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts)


def draw(inputs: Tensor, potentials: dict[str, Tensor], picture: str) -> None:
    """The front of one surface, coloured by its charge and by each potential. The first of those sets the scale."""
    (x, y, z, charge), true = inputs.T, next(iter(potentials.values()))
    front = y < 0
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = figure.subplots(1, 1 + len(potentials))
    for axes, (title, values) in zip(panels, {"Input: the charge": charge, **potentials}.items(), strict=True):
        limit = float((charge if axes is panels[0] else true).abs().max())
        mesh = axes.tripcolor(x[front], z[front], values[front], cmap="coolwarm", vmin=-limit, vmax=limit)
        axes.axvline(float(x.median()), color="black", linestyle="--", linewidth=0.8)
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    figure.colorbar(mesh, ax=panels, shrink=0.7, label="potential", extend="both")
    figure.supxlabel("The dashed line divides the points of the two processes.", fontsize="medium")
    figure.savefig(picture, dpi=90)


def compare(steps: int, test_points: int, picture: str) -> dict[str, float]:
    """Train both networks, draw them, and return their errors on new surfaces."""
    attentive, local = train(True, steps), train(False, steps)
    test = make_surfaces(TEST_SURFACES, test_points, torch.Generator().manual_seed(2))
    with torch.no_grad():
        predicted = {
            "With attention": attentive(test.inputs, dist.group.WORLD),
            "Without attention": local(test.inputs, None),
            "With attention, but without group=": attentive(test.inputs, None),
        }
    errors = {name: relative_error(values, test.potential) for name, values in predicted.items()}
    shown = {"True potential": test.potential} | {name: predicted[name] for name in list(predicted)[:2]}
    inputs, potentials = whole(test.inputs[0]), {name: whole(values[0]) for name, values in shown.items()}
    if dist.get_rank() == 0:
        draw(inputs, potentials, picture)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--picture", default="potential.png")
    given = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this script with torchrun --standalone --nproc-per-node 2")
    dist.init_process_group("gloo")
    errors = compare(given.steps, 4096, given.picture)
    if dist.get_rank() == 0:
        for name, error in errors.items():
            print(f"{name}: relative error {error:.1%}")
        print(f"wrote {given.picture}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
