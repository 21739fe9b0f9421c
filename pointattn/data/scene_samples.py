"""Training blocks and a validation area from labelled scenes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from pointattn.data.blocks import block_inputs, partition, rotation, split_evenly
from pointattn.data.classes import UNLABELLED
from pointattn.data.scene import HEIGHTS, Scene, field_channels
from pointattn.data.strips import misalign

Sample = dict[str, Tensor]

MAX_VALIDATION_BLOCKS = 256
FIELD_DROPOUT = 0.1
SPARSE_SHARE, MAX_SPARSENESS = 0.3, 4.0
STRIP_SHARE, MAX_COPIES = 1 / 3, 3
MAX_SCALE, TILT, FIELD_SHIFT = 1.2, 0.04, 0.15


class _Layer(NamedTuple):
    """The training rows of a scene, or a random share of a dense one's, so that finding a block costs no more."""

    scene: Scene
    labels: np.ndarray
    rows: np.ndarray
    tree: cKDTree
    density: float


class SceneSamples:
    """An endless series of augmented blocks. Block i depends on the seed and i alone, so training resumes exactly.

    Args:
        labels: (points,) for each scene.
        density: denser scenes are thinned to this many points per square metre.
        validation: the share of each scene to hold out.
        strips: whether some blocks imitate overlapping flight strips.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        labels: Sequence[np.ndarray],
        fields: Sequence[str],
        *,
        points: int,
        density: float,
        validation: float,
        seed: int,
        strips: bool = True,
    ) -> None:
        self.scenes, self.labels, self.points, self.density, self.seed = scenes, labels, points, density, seed
        self.channels, self.strips = field_channels(fields), strips
        held_out = [_validation_area(scene, label, validation) for scene, label in zip(scenes, labels, strict=True)]
        self.validation_rows = [np.flatnonzero(mask) for mask in held_out]
        self.layers = [
            layer
            for scene, label, mask in zip(scenes, labels, held_out, strict=True)
            for layer in _deal_layers(scene, label, np.flatnonzero(~mask), points, density)
        ]
        training_labels = np.concatenate([layer.labels[layer.rows] for layer in self.layers])
        self.starts = np.cumsum([0, *(len(layer.rows) for layer in self.layers)])
        self.centres = [np.flatnonzero(training_labels == label) for label in range(training_labels.max() + 1)]
        # Blocks are centred on rare classes more often than their share.
        odds = np.sqrt([len(centres) for centres in self.centres])
        self.class_odds = odds / odds.sum()
        self.per_epoch = math.ceil(len(training_labels) / points)

    def __getitem__(self, number: int) -> Sample:
        random = np.random.default_rng([self.seed, number])
        centre = random.choice(self.centres[random.choice(len(self.centres), p=self.class_odds)])
        which = int(np.searchsorted(self.starts, centre, side="right")) - 1
        turn = rotation(random.uniform(0, 2 * math.pi)).numpy()
        layer = self.layers[which]
        in_strips = self.strips and random.random() < STRIP_SHARE
        copies = int(random.integers(1, MAX_COPIES + 1)) if in_strips else 1
        rows, scene = self._rectangle(layer, centre - self.starts[which], turn, copies, random), layer.scene

        scale = MAX_SCALE ** random.uniform(-1, 1)
        xyz = scene.xyz[rows] @ turn * (scale * random.choice([-1, 1]), scale, scale)
        xyz[:, 2] += xyz[:, :2] @ random.normal(0, TILT, 2)
        features = scene.features[rows].astype(np.float32)
        features[:, :HEIGHTS] *= scale
        if in_strips:
            misalign(xyz, features, self.density, random)
        for field, channels in self.channels.items():
            if random.random() < FIELD_DROPOUT:  # the network learns to do without, for files that lack the field
                features[:, channels] = 0
            elif field != "returns":  # normalising per file shifts these with the land cover
                features[:, channels] += random.normal(0, FIELD_SHIFT)
        return _sample(xyz, features, layer.labels[rows])

    def validation_batches(self, batch_size: int) -> list[Sample]:
        batches = []
        for scene, labels, rows in zip(self.scenes, self.labels, self.validation_rows, strict=True):
            if len(rows):
                blocks = partition(torch.from_numpy(scene.xyz[rows, :2]), self.points, scene.density / self.density, 0)
                step = math.ceil(len(blocks) * len(self.scenes) / MAX_VALIDATION_BLOCKS)
                for index in blocks[::step].split(batch_size):
                    chosen = rows[index.numpy()]
                    batches.append(_sample(scene.xyz[chosen], scene.features[chosen], labels[chosen]))
        return [batch for batch in batches if (batch["labels"] != UNLABELLED).any()]

    def _rectangle(
        self, layer: _Layer, centre: int, turn: np.ndarray, copies: int, random: np.random.Generator
    ) -> np.ndarray:
        """The rows of a block like those that `partition` cuts, sometimes sparser, as another survey would be.

        It is cut from a scene that holds each point `copies` times.
        """
        tree, thinning = layer.tree, max(1.0, copies * layer.density / self.density)
        if random.random() < SPARSE_SHARE:
            thinning *= MAX_SPARSENESS ** random.random()
        count = min(math.ceil(round(self.points * thinning) / copies), tree.n)
        near = np.atleast_1d(tree.query(tree.data[centre], min(count * 3 // 2, tree.n))[1])
        offsets = (tree.data[near] - tree.data[centre]) @ turn[:2, :2] * (1, 2 ** random.uniform(-1, 1))
        inside = near[np.argpartition(np.abs(offsets).max(axis=1), count - 1)[:count]]
        return layer.rows[np.resize(random.permutation(np.tile(inside, copies)), self.points)]


def _deal_layers(scene: Scene, labels: np.ndarray, rows: np.ndarray, points: int, density: float) -> Iterator[_Layer]:
    count = max(1, int(min(scene.density / density, len(rows) / points)))
    for share in map(np.sort, np.array_split(np.random.default_rng(0).permutation(rows), count)):
        tree = cKDTree(scene.xyz[share, :2], leafsize=256, balanced_tree=False)
        yield _Layer(scene, labels, share, tree, scene.density / count)


def _sample(xyz: np.ndarray, features: np.ndarray, labels: np.ndarray) -> Sample:
    inputs = block_inputs(torch.from_numpy(xyz), torch.from_numpy(features))
    return {"xyz": inputs[0], "features": inputs[1], "labels": torch.from_numpy(labels).long()}


def _validation_area(scene: Scene, labels: np.ndarray, share: float) -> np.ndarray:
    """(points,) bool: of the scene's 1 / share equal parts, the one whose mix of classes is most like the whole's."""
    held_out = np.zeros(len(labels), bool)
    parts = round(1 / share) if share else 0
    if not 0 < parts <= len(labels):
        return held_out
    index = torch.arange(len(labels) // parts * parts)
    factors = [2, parts // 2] if parts % 2 == 0 else [parts]
    areas = split_evenly(torch.from_numpy(scene.xyz[:, :2]), index, factors).numpy()
    counts = np.stack([np.bincount(labels[area] - UNLABELLED, minlength=labels.max() + 2)[1:] for area in areas])
    mismatch = np.square(counts / np.maximum(counts.sum(axis=0), 1) - 1 / parts).sum(axis=1)
    # An area without labels validates nothing, unless the alternative is to hold out all there are.
    if np.count_nonzero(counts.any(axis=1)) > 1:
        mismatch[~counts.any(axis=1)] = np.inf
    held_out[areas[mismatch.argmin()]] = True
    return held_out
