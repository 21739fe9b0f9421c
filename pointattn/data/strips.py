"""Makes a training block look as if several flight strips had scanned it, each a little out of line."""

import numpy as np

from pointattn.data.scene import HEIGHTS

MAX_STRIPS = 6
# In metres, for surveys up to this many points per square metre. Denser scans are more exact in proportion.
MAX_SHIFT, MAX_JITTER, AIRBORNE_DENSITY = 0.2, 0.04, 30.0


def misalign(xyz: np.ndarray, features: np.ndarray, density: float, random: np.random.Generator) -> None:
    """Deal a block's points out to strips and shift those. It changes `xyz` and the heights among `features`."""
    size = min(1.0, (AIRBORNE_DENSITY / density) ** 0.5)
    count = random.integers(2, MAX_STRIPS + 1)
    shifts = random.uniform(-1, 1, (count, 3)) * random.uniform(0.4, 1) * MAX_SHIFT * size
    jitter = random.uniform(0, MAX_JITTER) * size
    moves = shifts[random.choice(count, len(xyz), p=random.dirichlet(np.full(count, 4)))]
    moves += random.normal(0, jitter, moves.shape)
    xyz += moves
    # The terrain follows the lowest strip, and the top of the canopy the highest.
    features[:, : HEIGHTS - 1] += moves[:, 2:] - shifts[:, 2].min() + jitter
    features[:, HEIGHTS - 1] += shifts[:, 2].max() + jitter - moves[:, 2]
    np.maximum(features[:, :HEIGHTS], 0, out=features[:, :HEIGHTS])
