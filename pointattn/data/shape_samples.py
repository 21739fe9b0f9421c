"""Training samples and a validation split from shapes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import default_collate

from pointattn.data.scene_samples import Sample
from pointattn.data.shapes import Shape

MAX_STRETCH = 1.2


def cover(total: int, points: int, random: np.random.Generator) -> np.ndarray:
    """(subsets, points): random subsets of a shape's points that together hold them all."""
    return np.resize(random.permutation(total), (math.ceil(total / points), points))


def shape_sample(shape: Shape, rows: np.ndarray, normals: bool, stretch: np.ndarray | float = 1.0) -> Sample:
    """The points `rows` of a shape. These sets are upright and mostly aligned, so coordinates are features too."""
    xyz = torch.from_numpy(shape.points[rows, :3] * stretch).float()
    sample = {"xyz": xyz, "features": xyz, "labels": torch.tensor(shape.category)}
    if normals:
        directions = torch.nn.functional.normalize(torch.from_numpy(shape.points[rows, 3:] / stretch).float(), dim=-1)
        sample["features"] = torch.cat([xyz, directions], dim=-1)
    if shape.parts is not None:
        sample |= {"category": sample["labels"], "labels": torch.from_numpy(shape.parts[rows]).long()}
    return sample


class ShapeSamples:
    """An endless series of augmented shapes, epoch after epoch. Sample i depends on the seed and i alone."""

    def __init__(
        self, shapes: Sequence[Shape], *, normals: bool, balanced: bool, points: int, validation: float, seed: int
    ) -> None:
        self.normals, self.points, self.seed = normals, points, seed
        # Every n-th shape of each category, so that none loses more than its share.
        ordered = sorted(shapes, key=lambda shape: shape.category)
        counts = np.bincount([shape.category for shape in ordered])
        ranks = np.concatenate([np.arange(count) for count in counts])
        held_out = (ranks + 1) % round(1 / validation) == 0 if validation else np.zeros(len(ranks), bool)
        self.validation = [ordered[row] for row in np.flatnonzero(held_out)]
        repeats = np.repeat(np.sqrt(counts.max() / counts.clip(min=1)).round().astype(int), counts) if balanced else 1
        self.training = [ordered[row] for row in np.repeat(np.arange(len(ordered)), ~held_out * repeats)]
        self.per_epoch = len(self.training)

    def __getitem__(self, number: int) -> Sample:
        epoch, position = divmod(number, self.per_epoch)
        shape = self.training[np.random.default_rng([self.seed, epoch, 1]).permutation(self.per_epoch)[position]]
        random = np.random.default_rng([self.seed, number])
        return self._sample(shape, random, MAX_STRETCH ** random.uniform(-1, 1, 3))

    def validation_batches(self, batch_size: int) -> list[Sample]:
        random = np.random.default_rng(0)
        samples = [self._sample(shape, random, 1.0) for shape in self.validation]
        return [default_collate(samples[start : start + batch_size]) for start in range(0, len(samples), batch_size)]

    def _sample(self, shape: Shape, random: np.random.Generator, stretch: np.ndarray | float) -> Sample:
        return shape_sample(shape, cover(len(shape.points), self.points, random)[0], self.normals, stretch)
