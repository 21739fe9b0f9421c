"""Training and validation blocks, read from prepared tiles on the disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pointattn.data.blocks import block_inputs, rotation
from pointattn.data.classes import UNLABELLED
from pointattn.data.scene import HEIGHTS, field_channels
from pointattn.data.strips import misalign
from pointattn.data.training_tiles import MAX_VALIDATION_BLOCKS, layer_count, open_tile, spread

Sample = dict[str, Tensor]

FIELD_DROPOUT = 0.1
SPARSE_SHARE, MAX_SPARSENESS = 0.3, 4.0
STRIP_SHARE, MAX_COPIES = 1 / 3, 3
MAX_SCALE, TILT, FIELD_SHIFT = 1.2, 0.04, 0.15


@dataclass(frozen=True)
class TileSummary:
    """All that stays in memory of a prepared tile.

    Attributes:
        file: where `save_tile` stored it.
        density: its points per occupied square metre.
        fields: the optional inputs among its stored features.
        training_points: the number of its points that are not held out.
        validation_blocks: the number of its validation blocks.
        class_counts: the number of training points with each of its stored labels.
        classes: the run's class for each of its stored labels. They differ if the run's classes were found in the
            files, since a tile is labelled before the others are read.
    """

    file: Path
    density: float
    fields: list[str]
    training_points: int
    validation_blocks: int
    class_counts: list[int]
    classes: list[int]


class SceneSamples:
    """An endless series of augmented blocks. Block i depends on the seed and i alone, so training resumes exactly.

    No tile stays open between blocks, so memory does not grow with the number of tiles.

    Args:
        tiles: the prepared tiles.
        fields: the optional inputs that a block holds.
        points: the number of points in a block.
        density: denser tiles are thinned to this many points per square metre.
        seed: seeds the whole series.
        strips: whether some blocks imitate overlapping flight strips.
    """

    def __init__(
        self,
        tiles: Sequence[TileSummary],
        fields: Sequence[str],
        *,
        points: int,
        density: float,
        seed: int,
        strips: bool = True,
    ) -> None:
        self.tiles, self.points, self.density, self.seed = tiles, points, density, seed
        self.channels, self.strips = field_channels(fields), strips
        # Each stored label of each tile is a group of points on which a block can be centred.
        self.groups = [(number, label) for number, tile in enumerate(tiles) for label in range(len(tile.classes))]
        counts = np.concatenate([tile.class_counts for tile in tiles])
        classes = np.concatenate([tile.classes for tile in tiles]).astype(int)
        # A class is chosen by the square root of its size, so rare classes come up more often than their share.
        odds = np.cumsum(counts / np.sqrt(np.bincount(classes, counts).clip(min=1))[classes])
        self.cumulative_odds = odds / odds[-1]
        self.per_epoch = math.ceil(sum(tile.training_points for tile in tiles) / points)

    def __getitem__(self, number: int) -> Sample:
        random = np.random.default_rng([self.seed, number])
        which, label = self.groups[np.searchsorted(self.cumulative_odds, random.random(), side="right")]
        tile = self.tiles[which]
        arrays = open_tile(tile.file)
        centre = arrays["by_class"][sum(tile.class_counts[:label]) + random.integers(tile.class_counts[label])]
        turn = rotation(random.uniform(0, 2 * math.pi)).numpy()
        in_strips = self.strips and random.random() < STRIP_SHARE
        copies = int(random.integers(1, MAX_COPIES + 1)) if in_strips else 1
        rows = self._rectangle(tile, arrays, int(centre), turn, copies, random)
        xyz, features, labels = (_take(arrays[name], rows) for name in ("xyz", "features", "labels"))

        scale = MAX_SCALE ** random.uniform(-1, 1)
        xyz = xyz @ turn * (scale * random.choice([-1, 1]), scale, scale)
        xyz[:, 2] += xyz[:, :2] @ random.normal(0, TILT, 2)
        features = self._chosen_features(tile, features)
        features[:, :HEIGHTS] *= scale
        if in_strips:
            misalign(xyz, features, self.density, random)
        for field, channels in self.channels.items():
            if random.random() < FIELD_DROPOUT:  # the network learns to do without, for files that lack the field
                features[:, channels] = 0
            elif field != "returns":  # normalising per file shifts these with the land cover
                features[:, channels] += random.normal(0, FIELD_SHIFT) * features[:, channels].any()
        return _sample(tile, xyz, features, labels)

    def validation_batches(self, batch_size: int) -> list[Sample]:
        """Blocks of the held-out areas, without augmentation: at most MAX_VALIDATION_BLOCKS, spread over the tiles."""
        starts = np.cumsum([0, *(tile.validation_blocks for tile in self.tiles)])
        chosen, batches = spread(starts[-1], MAX_VALIDATION_BLOCKS), []
        for tile, start in zip(self.tiles, starts, strict=False):
            own = chosen[(start <= chosen) & (chosen < start + tile.validation_blocks)] - start
            for first in range(0, len(own), batch_size):
                arrays, blocks = open_tile(tile.file), own[first : first + batch_size]
                xyz, features, labels = (arrays[f"validation_{name}"][blocks] for name in ("xyz", "features", "labels"))
                batches.append(_sample(tile, xyz, self._chosen_features(tile, features), labels))
        return batches

    def _chosen_features(self, tile: TileSummary, features: np.ndarray) -> np.ndarray:
        stored = field_channels(tile.fields)
        parts = [features[..., part] for part in (slice(HEIGHTS), *(stored[field] for field in self.channels))]
        return np.concatenate(parts, axis=-1, dtype=np.float32)

    def _rectangle(
        self,
        tile: TileSummary,
        arrays: dict[str, np.ndarray],
        centre: int,
        turn: np.ndarray,
        copies: int,
        random: np.random.Generator,
    ) -> np.ndarray:
        """The flat positions of a block like those that `partition` cuts, sometimes sparser, as other surveys are.

        The block is cut as if the tile held each point `copies` times.
        """
        xyz, circles = arrays["xyz"], arrays["circles"]
        size, origin = xyz.shape[1], _take(xyz, centre)[:2]
        # Of a dense tile, only a share of each chunk is read, so that finding a block costs no more.
        width = max(1, size // layer_count(tile.density / self.density, tile.training_points, self.points))
        start = min(centre % size // width * width, size - width)
        thinning = max(1.0, copies * tile.density * width / size / self.density)
        if random.random() < SPARSE_SHARE:
            thinning *= MAX_SPARSENESS ** random.random()
        count = min(math.ceil(round(self.points * thinning) / copies), len(circles) * width)

        # Only the chunks that touch a circle around the block are read. It is sure to hold 1.5 blocks' worth of points.
        distances, needed = np.hypot(*(circles[:, :2] - origin).T), min(math.ceil(1.5 * count / width), len(circles))
        reach = np.partition(distances + circles[:, 2], needed - 1)[needed - 1]
        near = np.flatnonzero(distances - circles[:, 2] <= reach)
        offsets = (xyz[near, start : start + width, :2].reshape(-1, 2) - origin) @ turn[:2, :2]
        across = np.maximum(np.abs(offsets[:, 0]), np.abs(offsets[:, 1]) * 2 ** random.uniform(-1, 1))
        chunk, place = np.divmod(np.argpartition(across, count - 1)[:count], width)
        # argpartition's order depends on the processor, and the samples must not.
        inside = np.sort(near[chunk] * size + start + place)
        return np.resize(random.permutation(np.tile(inside, copies)), self.points)


def _take(chunks: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    return chunks.reshape(-1, *chunks.shape[2:]).take(rows, axis=0)


def _sample(tile: TileSummary, xyz: np.ndarray, features: np.ndarray, labels: np.ndarray) -> Sample:
    inputs = block_inputs(torch.from_numpy(xyz), torch.from_numpy(features))
    classes = np.array([*tile.classes, UNLABELLED])[labels]  # UNLABELLED is -1, which picks the last
    return {"xyz": inputs[0], "features": inputs[1], "labels": torch.from_numpy(classes).long()}
