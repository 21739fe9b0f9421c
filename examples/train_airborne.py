"""Train the `airborne` run that ships with pointattn, or one like it on other labelled LAS tiles in metres.

    python examples/train_airborne.py AHN3/train IGN/train --out my-airborne

A few flat, dense tiles say little about other surveys. So the network also trains on varied copies of each site, which
are sparser, hillier and stretched, and whose intensities and returns come from an imagined other scanner. Whole sites
are varied, and not single blocks, because the heights above the terrain must be computed after the change.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import laspy
import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from pointattn import tasks

COLUMNS = ["x", "y", "z", "intensity", "return_number", "number_of_returns", "classification"]
# For each site: the points in its unchanged copies, and the number of varied copies and the points in each.
PLAIN_POINTS, VARIED_COPIES, VARIED_POINTS = 1_200_000, 14, 130_000
LEAST_DENSITY = 0.5  # points per square metre
# Smaller than the network of the `small` recipe, because this run is to label whole surveys on a CPU.
NETWORK = {"width": 24, "neighbors": 10, "tokens": (32,)}
SETTINGS = {
    "classes": {"ground": 2, "building": 6, "other": [1, 3, 4, 5]},
    "fields": ["returns", "intensity"],
    "units": "metres",
    "density": 16,
    "recipe": "small",
    "batch_size": 4,
    "options": NETWORK,
}


def read_sites(folders: list[Path]) -> list[pd.DataFrame]:
    """One table for each group of adjoining tiles, with its lower corner at the origin."""
    tiles = [laspy.read(path) for folder in folders for path in sorted(folder.glob("*.la[sz]"))]
    low, high = (np.array([getattr(tile.header, end)[:2] for tile in tiles]) for end in ("mins", "maxs"))
    count, site_of_tile = connected_components(((low[:, None] <= high + 1) & (low <= high[:, None] + 1)).all(axis=2))
    tables = [pd.DataFrame({name: np.asarray(tile[name]) for name in COLUMNS}) for tile in tiles]
    sites = [pd.concat(itertools.compress(tables, site_of_tile == number)) for number in range(count)]
    return [site.assign(x=site.x - site.x.min(), y=site.y - site.y.min()) for site in sites]


def thin(site: pd.DataFrame, share: float, points: int, random: np.random.Generator) -> pd.DataFrame:
    """About `points` points that are `share` times as dense as the site, which is mirrored to cover more land."""
    size = np.array([site.x.max(), site.y.max()])
    span = np.sqrt(points / (share * len(site)))
    start = random.uniform(0, np.ceil(span) - span, 2)
    parts = []
    for cell in map(np.array, itertools.product(range(int(np.ceil(span))), repeat=2)):
        part = site.iloc[random.choice(len(site), round(share * len(site)), replace=False)]
        place = part[["x", "y"]].to_numpy() / size
        place = cell + np.where(cell % 2, 1 - place, place) - start
        inside = ((place >= 0) & (place <= span)).all(axis=1)
        parts.append(part.assign(x=place[:, 0] * size[0], y=place[:, 1] * size[1])[inside])
    return pd.concat(parts)


def waves(xy: np.ndarray, lengths: tuple[float, float], slope: float, random: np.random.Generator) -> np.ndarray:
    """A smooth random surface with waves of such lengths, whose typical slope is `slope`."""
    frequencies, angles = 2 * np.pi / np.exp(random.uniform(*np.log(lengths), 8)), random.uniform(0, np.pi, 8)
    phases = xy @ (frequencies * np.stack([np.cos(angles), np.sin(angles)])) + random.uniform(0, 2 * np.pi, 8)
    return np.sin(phases) @ (slope / 2 / frequencies)


def vary(site: pd.DataFrame, sparseness: float, points: int, random: np.random.Generator) -> pd.DataFrame:
    """The site as another survey of other land might show it. `sparseness` runs from 0 to 1."""
    if random.random() < 0.12:  # a scanner that records one return for each pulse
        site = site[site.return_number == 1].assign(number_of_returns=1)
    wider, taller = np.exp(random.uniform(-0.2, 0.4, 2))
    site = site.assign(x=site.x * wider, y=site.y * wider, z=site.z * taller)
    density = len(site) / (site.x.max() * site.y.max())
    site = thin(site, min(1, LEAST_DENSITY / density) ** sparseness, points, random)

    xy, kind = site[["x", "y"]].to_numpy(), site.classification.to_numpy()
    z = site.z + random.normal(0, random.uniform(0, 0.04), len(site))
    if random.random() < 0.7:
        # Hills bend everything. Banks and hollows keep clear of the buildings, whose roofs should stay flat.
        clearance = cKDTree(xy[kind == 6]).query(xy, distance_upper_bound=8)[0].clip(max=8) / 8
        z += waves(xy, (60, 600), random.uniform(0, 0.5), random)
        z += waves(xy, (6, 40), random.uniform(0, 0.25), random) * clearance

    # How bright roofs, soil and leaves are depends on the wavelength and the season. A constant means "unknown".
    gains = random.normal(0, 0.7, 3)[np.select([kind == 2, kind == 6], [0, 1], 2)]
    intensity = site.intensity * np.exp(gains + random.normal(0, random.uniform(0, 0.5), len(site)))
    return site.assign(z=z, intensity=(intensity.rank(pct=True) * 60_000 * (random.random() < 0.7) + 1).astype(int))


def write_turned(site: pd.DataFrame, path: Path, random: np.random.Generator) -> None:
    turned = (site.x + 1j * site.y).to_numpy() * np.exp(1j * random.uniform(0, 2 * np.pi))
    tile = laspy.create(point_format=6)
    tile.header.scales = np.full(3, 0.001)
    tile.x, tile.y, tile.z = turned.real, turned.imag, site.z.to_numpy()
    for name in COLUMNS[3:]:
        tile[name] = site[name].to_numpy()
    tile.write(path)


def write_copies(sites: list[pd.DataFrame], folder: Path, size: float = 1.0) -> None:
    """Write the training tiles. `size` scales their number of points."""
    random = np.random.default_rng(0)
    for number, site in enumerate(sites):
        for copy in range(max(1, round(size * PLAIN_POINTS / len(site)))):
            write_turned(site, folder / f"site{number}-plain{copy}.las", random)
        for copy, sparseness in enumerate(np.linspace(0, 1, VARIED_COPIES) ** 1.5):
            varied = vary(site, sparseness, round(size * VARIED_POINTS), random)
            write_turned(varied, folder / f"site{number}-varied{copy}.las", random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="folders of labelled LAS or LAZ tiles")
    parser.add_argument("--out", type=Path, required=True, help="the run folder")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--size", type=float, default=1.0, help="scales the number of points in the copies")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as copies:
        write_copies(read_sites(given.folders), Path(copies), given.size)
        # No area can be held out, since every area is in many copies.
        tasks.train(copies, given.out, steps=given.steps, validation=0, **SETTINGS)


if __name__ == "__main__":
    main()
