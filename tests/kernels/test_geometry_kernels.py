"""The geometry kernels with a GPU's tiles: what they visit, and what the compiler makes of them.

Run as a script, this compiles for the compute capabilities that it is given, and prints each kernel's footprint.
"""

import json
import os
import sys

import pytest
import torch

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.geometry import assert_matches_reference, lattice, on_path
from tests.support import DEVICE, run_python

pytest.importorskip("triton")

from pointattn.kernels.gpu import device, grouping, offline, search, spatial

interpreted = pytest.mark.skipif(not device.INTERPRETED, reason="a GPU runs these tiles in every test")


def leaves_visited(call, xyz, tiles, monkeypatch):
    """The mean number of leaves that one program reads in a search of the cloud's own points, over some programs."""
    batch = spatial.Batch(xyz, None)
    rows = spatial.sort_along_curve(batch, spatial.measure(batch)).rows.view(-1, 8)
    queries = xyz[:, rows[torch.randperm(len(rows))[:tiles]].flatten()]
    take, visits = search._take, []
    with monkeypatch.context() as patch, use_backend("triton"):
        patch.setattr(search, "_TILE_KEYS", 256)
        patch.setattr(search, "_take", lambda *arguments: visits.append(1) or take(*arguments))
        assert_matches_reference(lambda: call(xyz, queries))
    return len(visits) / tiles


@interpreted
@pytest.mark.parametrize("kind", ["knn", "copies", "ball"])
def test_a_search_reads_a_few_of_a_thousand_leaves(kind, monkeypatch):
    xyz = torch.ones(1, 32_768, 3) if kind == "copies" else lattice(1, 32_768, side=1024)
    call = (lambda *x: F.ball_query(*x, 0.05, 32)) if kind == "ball" else (lambda *x: F.knn(*x, 32))
    assert 1 <= leaves_visited(call, xyz, 2, monkeypatch) <= 25


def test_the_curve_steps_between_adjacent_cells():
    axis = torch.arange(8.0, device=DEVICE)
    batch = spatial.Batch(torch.cartesian_prod(axis, axis, axis)[None], None)
    rows = spatial.sort_along_curve(batch, spatial.measure(batch)).rows
    assert (batch.xyz[0, rows].diff(dim=0).abs().sum(1) == 1).all()


@interpreted
@pytest.mark.parametrize("name", ["triton", "triton-indexed"])
def test_several_programs_share_a_cloud(name, monkeypatch):
    monkeypatch.setattr(search, "_TILE_KEYS", 256)
    monkeypatch.setattr(spatial, "_BLOCK", 32)
    monkeypatch.setattr(grouping, "_GROUP_VALUES", 256)
    monkeypatch.setattr(grouping, "_SPREAD_VALUES", 256)
    xyz, packing = lattice(45), Packing.from_lengths([9, 36])
    features = torch.randint(9, (45, 2)).float().requires_grad_()

    def step():
        out = F.neighbor_max(features, F.ball_query(xyz, xyz, 0.5, 3, packing=packing))
        return F.knn(xyz, xyz, 2, packing=packing), out, torch.autograd.grad(out.sum(), features)

    with on_path(name):
        assert_matches_reference(step)


def run_every_kernel(points, packed=False):
    xyz, features = torch.empty(2, points, 3), torch.empty(2, points, 64, dtype=torch.bfloat16, requires_grad=True)
    index = torch.zeros(2, points // 4, 16, dtype=torch.int64)
    F.neighbor_max(features, index).backward(torch.empty(2, points // 4, 64, dtype=torch.bfloat16))
    packing = Packing.from_lengths([points - 5, points + 5]) if packed else None
    points_xyz, queries = xyz.flatten(0, 1) if packed else xyz, xyz[:, : points // 4]
    F.farthest_point_sample(points_xyz, points // 4, start=points % 17, packing=packing)
    F.knn(points_xyz, queries, 32 if packed else 3, packing=packing)
    F.ball_query(points_xyz, queries, 1 / points, 16, packing=packing)


def compile_for(capability):
    with offline.compiling_for(capability) as kernels, use_backend("triton"):
        counts = []
        for sizes in ([1000, 1100], range(1001, 1401, 3)):
            for points in sizes:
                run_every_kernel(points)
            counts.append(len({kernel.hash for kernel in kernels}))
        run_every_kernel(20_000, packed=True)
        F.farthest_point_sample(torch.empty(1, 8192, 3), 8, start=[5])
        F.knn(torch.empty(2, 100, 64), torch.empty(2, 50, 64), 20)
    unique = {kernel.hash: kernel for kernel in kernels}.values()
    return counts, [(kernel.name, *offline.footprint(kernel)) for kernel in unique]


@pytest.mark.parametrize(
    "capability", [75, 80, 86, 89, 90, 100, 120] if os.environ.get("POINTATTN_COMPILE_ALL") else [75, 90]
)
def test_kernels_compile_once_and_fit(capability):
    counts, footprints = json.loads(run_python("-m", "tests.kernels.test_geometry_kernels", str(capability)))
    assert counts[0] == counts[1]
    assert len({name for name, *_ in footprints}) == 10
    for name, shared_bytes, _, spilled_bytes in footprints:
        assert shared_bytes <= 2**14, name
        assert spilled_bytes <= 32, name


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(json.dumps(compile_for(int(argument))))
