"""The size and shape of each point's neighbourhood, as `describe_neighborhoods` of the networks' stem defines them.

Lanes run over points, so the formula reads as it would for a single one.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.launch import BAD_INDEX, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, size
from pointattn.kernels.cpu.vectors import LANES, Vector, full, load, maximum, square_root, store_first

_TASK_POINTS = 8 * LANES
PLANES = 13


class Call(NamedTuple):
    xyz: Tensor  # (clouds, points, 3) float32
    neighbors: Tensor  # (clouds, points, k) int64, with no empty slot
    out: Tensor  # (PLANES, clouds * points)


def describe(xyz: Tensor, neighbors: Tensor) -> Tensor:
    """(PLANES, clouds, points): the shape's 12 values, the last still without its logarithm, and the radius."""
    assert neighbors.shape[:2] == xyz.shape[:2]
    out = xyz.new_empty((PLANES, *xyz.shape[:2]))
    _describe(Call(xyz.contiguous(), neighbors.contiguous(), out.flatten(1)), 8 * neighbors.numel(), out)
    return out


@Kernel
def _describe(call: Call) -> None:
    worker, rows, k = join(call), size(call.out, 1), size(call.neighbors, 2)
    offsets = take(worker, 3 * k * LANES, np.float32)
    for task in tasks(worker, (rows + _TASK_POINTS - 1) // _TASK_POINTS):
        for first in range(task * _TASK_POINTS, min((task + 1) * _TASK_POINTS, rows), LANES):
            for lane in range(LANES):
                _gather_offsets(worker, call, min(first + lane, rows - 1), offsets + lane)
            _write_shapes(offsets, k, elements(call.out, np.float32) + first, rows, rows - first)


@inline
def _gather_offsets(worker: Worker, call: Call, row: int, offsets: Pointer) -> None:
    points, k, xyz = size(call.xyz, 1), size(call.neighbors, 2), elements(call.xyz, np.float32)
    index, cloud = elements(call.neighbors, np.int64) + row * k, xyz + row // points * points * 3
    x, y, z = xyz[3 * row], xyz[3 * row + 1], xyz[3 * row + 2]
    for slot in range(k):
        other, to = index[slot], offsets + 3 * slot * LANES
        if not 0 <= other < points:
            fail(worker, BAD_INDEX)
            other = 0
        to[0], to[LANES], to[2 * LANES] = cloud[3 * other] - x, cloud[3 * other + 1] - y, cloud[3 * other + 2] - z


@inline
def _offset(offsets: Pointer, slot: int) -> tuple[Vector, Vector, Vector]:
    at = 3 * slot * LANES
    return load(offsets, at), load(offsets, at + LANES), load(offsets, at + 2 * LANES)


@inline
def _write_shapes(offsets: Pointer, k: int, out: Pointer, pitch: int, count: int) -> None:
    mean_x = mean_y = mean_z = squares = xx = yy = zz = yz = zx = xy = full(0, np.float32)
    for slot in range(k):
        x, y, z = _offset(offsets, slot)
        mean_x, mean_y, mean_z, squares = mean_x + x, mean_y + y, mean_z + z, squares + (x * x + y * y + z * z)
    mean_x, mean_y, mean_z, radius = mean_x / k, mean_y / k, mean_z / k, square_root(squares / k + 1e-16)
    for slot in range(k):
        x, y, z = _offset(offsets, slot)
        x, y, z = x - mean_x, y - mean_y, z - mean_z
        xx, yy, zz, yz, zx, xy = xx + x * x, yy + y * y, zz + z * z, yz + y * z, zx + z * x, xy + x * y
    unit = radius * radius * k
    xx, yy, zz, yz, zx, xy = xx / unit, yy / unit, zz / unit, yz / unit, zx / unit, xy / unit

    # The adjugate of the covariance.
    a_xx, a_yy, a_zz = zz * yy - yz * yz, xx * zz - zx * zx, yy * xx - xy * xy
    a_yz, a_zx, a_xy = xy * zx - xx * yz, yz * xy - yy * zx, zx * yz - zz * xy
    area = a_xx + a_yy + a_zz + 1e-3
    volume = (xx * a_xx + yy * a_yy + zz * a_zz + 2 * (yz * a_yz + zx * a_zx + xy * a_xy)) / 3
    thickness = 8 * square_root(maximum(full(0, np.float32), volume) / area + 1e-4)
    along, normal = 3 / radius, 3 / area
    values = (
        mean_x * along, mean_y * along, mean_z * along,
        a_xx * normal, a_yy * normal, a_zz * normal, a_yz * normal, a_zx * normal, a_xy * normal,
        6 * square_root(area), thickness, thickness, radius,
    )  # fmt: skip
    for plane in range(PLANES):
        store_first(out, plane * pitch, count, values[plane])
