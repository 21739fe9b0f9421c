"""Small made-up surveys and shape sets, and files of them."""

import h5py
import laspy
import numpy as np
import pyproj

from pointattn.data.scene_samples import SceneSamples, TileSummary
from pointattn.data.training_tiles import arrange_tile, save_tile

ORIGIN = np.array([512_000.0, 4_841_000.0, 300.0])
CLASSES = "ground=2,vegetation=5+4,building=6"
TINY = {
    "points": 256,
    "batch_size": 2,
    "learning_rate": 0.03,
    "options": {"width": 16, "tokens": (4,), "stem_levels": 1},
}


def village(seed=0, count=3000, side=30):
    """Flat ground (2), a roof (6), a tree of two codes (4, 5) and a few unclassified points (1)."""
    random = np.random.default_rng(seed)
    xyz = random.uniform(0, (side, side, 0.05), (count, 3))
    codes = np.full(count, 2)
    roof = (np.abs(xyz[:, :2] - random.uniform(7, 9, 2)) < 6).all(axis=1)
    tree = np.linalg.norm(xyz[:, :2] - random.uniform(21, 23, 2), axis=1) < 7
    xyz[roof, 2] += 5
    xyz[tree, 2] += random.uniform(2, 12, tree.sum())
    codes[roof], codes[tree] = 6, np.where(xyz[tree, 2] > 6, 5, 4)
    codes[::50] = 1
    return (xyz + ORIGIN).round(2), codes


def with_noise(xyz, codes, heights, clump=1, seed=0):
    """2% more points, of class 0, in clumps that lie within the range `heights` of the ground."""
    random = np.random.default_rng(seed)
    centres = random.choice(xyz[codes == 2], len(xyz) // 50 // clump)
    centres[:, 2] += random.uniform(*heights, len(centres))
    noise = centres.repeat(clump, axis=0) + random.normal(0, 0.2, (len(centres) * clump, 3))
    return np.vstack([xyz, noise]), np.append(codes, np.zeros(len(noise), int))


def in_strips(xyz, codes, count):
    """Each point `count` times, as strips that are up to 15 cm out of line would measure it."""
    random = np.random.default_rng(0)
    copies = xyz + random.uniform(-0.15, 0.15, (count, 1, 3)) + random.normal(0, 0.03, (count, *xyz.shape))
    return copies.reshape(-1, 3), np.tile(codes, count)


def make_las(xyz, codes=None, point_format=7, epsg=None, scales=(0.0001,) * 3):
    header = laspy.LasHeader(point_format=point_format, version="1.4" if point_format > 5 else "1.2")
    header.scales, header.offsets = np.array(scales), xyz[0].round() if len(xyz) else np.zeros(3)
    if epsg:
        header.add_crs(pyproj.CRS(epsg))
    las = laspy.LasData(header)
    las.xyz = xyz
    random = np.random.default_rng(0)
    for name in {"intensity", "red", "green", "blue"} & set(header.point_format.dimension_names):
        las[name] = np.random.default_rng(len(name)).integers(1, 256, len(xyz))
    las.return_number, las.number_of_returns = np.ones(len(xyz), int), random.integers(1, 3, len(xyz))
    if codes is not None:
        las.classification = codes
    return las


def write_las(path, *arguments, **options):
    path.parent.mkdir(exist_ok=True)
    make_las(*arguments, **options).write(path)
    return path


def rods_and_plates(count, points=96, seed=0):
    """Shapes (count, points, 3), their categories, and parts: rods have 0 and 1, plates 2 and 3, split at x = 0."""
    categories = np.arange(count) % 2
    sizes = np.array([[1, 0.05, 0.05], [1, 1, 0.05]])[categories, None]
    xyz = np.random.default_rng(seed).uniform(-1, 1, (count, points, 3)) * sizes
    return xyz.astype(np.float32), categories, 2 * categories[:, None] + (xyz[..., 0] > 0)


def write_hdf5(path, **datasets):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def samples_of(scene, labels, folder, *, density, validation):
    """Training blocks of 256 points from one scene whose only class is 0."""
    arrays = arrange_tile(scene, labels, points=256, density=density, validation=validation)
    save_tile(folder / "tile", arrays, {})
    sizes = int(arrays["training_points"]), len(arrays["validation_labels"]), [len(arrays["by_class"])]
    tile = TileSummary(folder / "tile", scene.density, [], *sizes, classes=[0])
    return SceneSamples([tile], [], points=256, density=density, seed=0)
