"""The spatial index: points sorted along a Hilbert curve, under a tree of bounding boxes.

The host builds it without reading anything back from the GPU. The sort key starts with the cloud's number, so each
cloud keeps its range of rows. A leaf is a run of sorted rows, and a higher node is a run of `FAN` nodes. Runs ignore
where clouds begin: a box that spans two clouds is larger than it need be, but still right.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.segments import Clouds, clouds_of, count_tiles, decode, find_tile, segment_of
from pointattn.scores import count_clouds

FAN = tl.constexpr(32)
INF = tl.constexpr(float("inf"))
NO_ROW = tl.constexpr(2**31 - 1)

_BLOCK = 2**13 if device.INTERPRETED else 2**9


class Curve(NamedTuple):
    """Rows in the order of the curve, counted over the whole batch, and their rising positions on it."""

    codes: Tensor
    rows: Tensor


class Batch:
    """Coordinates as the kernels read them: contiguous, with rows counted over all clouds."""

    def __init__(self, xyz: Tensor, bounds: Tensor | None) -> None:
        self.xyz = (xyz if bounds is None else xyz[None]).contiguous()
        self.clouds = clouds_of(self.xyz, bounds)
        self.count = count_clouds(self.xyz, bounds)
        self.rows = xyz.numel() // 3

    def tiles(self, size: int) -> int:
        return count_tiles(self.xyz, self.clouds.bounds, size)


def measure(batch: Batch) -> Tensor:
    """(clouds, 6): the largest finite x, y, z, -x, -y and -z of each cloud."""
    extent = batch.xyz.new_full((batch.count, 6), -torch.inf)
    device.launch(_extent_kernel, batch.tiles(_BLOCK), extent.device, batch.xyz, batch.clouds, extent, BLOCK=_BLOCK)
    return extent


def sort_along_curve(batch: Batch, extent: Tensor) -> Curve:
    """Sort each cloud along the curve that fills the cube around its `extent`."""
    codes = extent.new_empty(batch.rows, dtype=torch.int64)
    bits = min(20, (63 - batch.count.bit_length()) // 3)
    device.launch(
        _code_kernel, batch.tiles(_BLOCK), extent.device, batch.xyz, batch.clouds, extent, codes, bits, BLOCK=_BLOCK
    )
    return Curve(*codes.sort(stable=True))


def build_tree(xyz: Tensor, curve: Curve, leaf: int, levels: int) -> tuple[Tensor, ...]:
    """The sorted points as planes (x, y, z, row), then each level's boxes as planes (low xyz, lowest row, high xyz).

    Rows are int32, stored by their bits. Boxes leave out points that are not finite.
    """
    tree = [xyz.new_empty(4, len(curve.rows))]
    for level in range(levels):
        children, fan = tree[-1].shape[1], FAN.value if level else leaf
        tree.append(xyz.new_empty(7, math.ceil(children / fan)))
        width = math.gcd(fan, _BLOCK)
        sources = (None, None) if level else (xyz, curve.rows)
        device.launch(
            _box_kernel, math.ceil(tree[-1].shape[1] / (_BLOCK // width)), xyz.device,
            *sources, tree[-2], tree[-1], children, fan, NODES=_BLOCK // width, WIDTH=width,
        )  # fmt: skip
    return tuple(tree)


@triton.jit
def cloud_rows(clouds: Clouds, cloud: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a cloud starts and ends, as int32 rows of the whole batch."""
    segment = segment_of(clouds, cloud, 0)
    start = (segment.batch * decode(clouds.encoded_rows) + segment.start).to(tl.int32)
    return start, start + segment.length


@triton.jit
def tile_rows(clouds: Clouds, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's cloud, its first row and the cloud's end."""
    segment, first = find_tile(clouds, tl.program_id(0), 0, TILE)
    start, end = cloud_rows(clouds, segment.cloud)
    return segment.cloud, start + first, end


@triton.jit
def load_xyz(xyz: tl.tensor, row: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """Rows of contiguous (rows, 3) coordinates. Those not `inside` are infinite."""
    xyz += 3 * row.to(tl.int64)
    return tl.load(xyz, inside, INF), tl.load(xyz + 1, inside, INF), tl.load(xyz + 2, inside, INF)


@triton.jit
def load_points(planes: tl.tensor, size: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first four planes of a level of the tree: x, y, z and the row."""
    planes += at
    size = size.to(tl.int64)
    x, y, z = tl.load(planes, inside, INF), tl.load(planes + size, inside, INF), tl.load(planes + 2 * size, inside, INF)
    return x, y, z, tl.load(planes + 3 * size, inside, 0).to(tl.int32, bitcast=True)


@triton.jit
def load_boxes(planes: tl.tensor, size: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    """All seven planes of a level of boxes. Those not `inside` are empty."""
    x, y, z, row = load_points(planes, size, at, inside)
    planes += at + 4 * size.to(tl.int64)
    high_x, high_y = tl.load(planes, inside, -INF), tl.load(planes + size, inside, -INF)
    return x, y, z, row, high_x, high_y, tl.load(planes + 2 * size, inside, -INF)


@triton.jit
def is_finite(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return (tl.abs(x) < INF) & (tl.abs(y) < INF) & (tl.abs(z) < INF)


@triton.jit
def without_nan(point: tl.tuple) -> tuple[tl.tensor, ...]:
    """Coordinates that are not finite become +inf, which is infinitely far from all that is finite."""
    x, y, z = point
    return tl.where(tl.abs(x) < INF, x, INF), tl.where(tl.abs(y) < INF, y, INF), tl.where(tl.abs(z) < INF, z, INF)


@triton.jit
def squared_distance(point: tl.tuple, other: tl.tuple) -> tl.tensor:
    """The multiply-adds are spelled out, so that rounding never makes a point seem nearer than the box around it."""
    x, y, z = point[0] - other[0], point[1] - other[1], point[2] - other[2]
    return tl.fma(z, z, tl.fma(y, y, x * x))


@triton.jit
def squared_gap(point: tl.tuple, box: tl.tuple) -> tl.tensor:
    """The squared distance to the nearest point of a box, which is infinite if the box is empty."""
    x = tl.minimum(tl.maximum(point[0], box[0]), box[4])
    y = tl.minimum(tl.maximum(point[1], box[1]), box[5])
    z = tl.minimum(tl.maximum(point[2], box[2]), box[6])
    return squared_distance(point, (x, y, z))


@triton.jit
def _extent_kernel(xyz: tl.tensor, clouds: Clouds, extent: tl.tensor, BLOCK: tl.constexpr) -> None:
    cloud, first, end = tile_rows(clouds, BLOCK)
    row = first + tl.arange(0, BLOCK)
    point = load_xyz(xyz, row, row < end)
    finite = is_finite(point[0], point[1], point[2])
    if first < end:
        for axis in tl.static_range(3):  # a maximum is the same in any order
            tl.atomic_max(extent + 6 * cloud + axis, tl.max(tl.where(finite, point[axis], -INF)), sem="relaxed")
            tl.atomic_max(extent + 6 * cloud + 3 + axis, tl.max(tl.where(finite, -point[axis], -INF)), sem="relaxed")


@triton.jit(do_not_specialize=["bits"])
def _code_kernel(
    xyz: tl.tensor, clouds: Clouds, extent: tl.tensor, codes: tl.tensor, bits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    cloud, first, end = tile_rows(clouds, BLOCK)
    row = first + tl.arange(0, BLOCK)
    x, y, z = load_xyz(xyz, row, row < end)
    finite = is_finite(x, y, z)
    extent += 6 * cloud
    back_x, back_y, back_z = tl.load(extent + 3), tl.load(extent + 4), tl.load(extent + 5)
    side = tl.maximum(tl.maximum(tl.load(extent) + back_x, tl.load(extent + 1) + back_y), tl.load(extent + 2) + back_z)
    x, y, z = _cell((x + back_x) / side, bits), _cell((y + back_y) / side, bits), _cell((z + back_z) / side, bits)
    # Skilling's transform: from the top bit down, turn and mirror the lower bits into the frame of their octant.
    code = tl.full((BLOCK,), 0, tl.int64)
    for level in range(bits):
        bit = 1 << (bits - 1 - level)
        high_x, high_y, high_z = (x & bit) != 0, (y & bit) != 0, (z & bit) != 0
        code = 8 * code + (4 * high_x.to(tl.int32) + 2 * high_y.to(tl.int32) + high_z.to(tl.int32))
        x = tl.where(high_x, ~x, x)
        x, y = tl.where(high_y, ~x, y), tl.where(high_y, y, x)
        x, z = tl.where(high_z, ~x, z), tl.where(high_z, z, x)
    for doubling in tl.static_range(6):  # from a Gray code to its number
        code ^= code >> (1 << doubling)
    cells = tl.full((), 1, tl.int64) << (3 * bits)
    tl.store(codes + row, cloud * cells + tl.where(finite, code, cells - 1), row < end)


@triton.jit
def _cell(fraction: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (tl.where(fraction > 0, tl.minimum(fraction, 1.0), 0) * ((1 << bits) - 1)).to(tl.int32)


@triton.jit(do_not_specialize=["size"])
def _box_kernel(
    xyz: tl.tensor, rows: tl.tensor, children: tl.tensor, boxes: tl.tensor, size: tl.tensor, fan: tl.tensor,
    NODES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Bounds each run of `fan` children. Given `xyz`, the children are points, and it writes them too."""
    size = size.to(tl.int64)
    nodes = tl.cdiv(size, fan)
    node = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    low_x = tl.full((NODES, WIDTH), INF, tl.float32)
    low_y, low_z, high_x, high_y, high_z = low_x, low_x, -low_x, -low_x, -low_x
    lowest = tl.full((NODES, WIDTH), NO_ROW, tl.int32)
    for offset in range(0, fan, WIDTH):
        child = node[:, None] * fan + offset + tl.arange(0, WIDTH)[None, :]
        if xyz is None:
            box = load_boxes(children, size, child, child < size)
        else:
            row = tl.load(rows + child, child < size, 0).to(tl.int32)
            x, y, z = load_xyz(xyz, row, child < size)
            box = (x, y, z, row, x, y, z)
            for plane in tl.static_range(4):
                tl.store(children + plane * size + child, box[plane].to(tl.float32, bitcast=True), child < size)
        real = is_finite(box[0], box[1], box[2])
        low_x, high_x = _widen(low_x, high_x, box[0], box[4], real)
        low_y, high_y = _widen(low_y, high_y, box[1], box[5], real)
        low_z, high_z = _widen(low_z, high_z, box[2], box[6], real)
        lowest = tl.minimum(lowest, tl.where(real, box[3], NO_ROW))
    merged = (low_x, low_y, low_z, lowest, high_x, high_y, high_z)
    for plane in tl.static_range(7):
        bound = tl.min(merged[plane], 1) if plane < 4 else tl.max(merged[plane], 1)
        tl.store(boxes + plane * nodes + node, bound.to(tl.float32, bitcast=True), node < nodes)


@triton.jit
def _widen(
    low: tl.tensor, high: tl.tensor, new_low: tl.tensor, new_high: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(real & (new_low < low), new_low, low), tl.where(real & (new_high > high), new_high, high)
