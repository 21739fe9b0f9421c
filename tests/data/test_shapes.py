import json

import numpy as np
import pytest

from pointattn.data.shape_samples import ShapeSamples
from pointattn.data.shapes import Shape, holds_shapes, read_shapes
from tests.surveys import rods_and_plates, write_hdf5

XYZ, CATEGORIES, PARTS = rods_and_plates(6)
NORMALS = np.broadcast_to(np.float32([0, 0.6, 0.8]), XYZ.shape)
NAMES = ["rod", "night_stand"]
ROWS = {"train": [0, 1], "val": [2, 3], "test": [4, 5]}


def modelnet_hdf5(folder, **extra):
    for name, rows in zip(("train0", "val0" if extra else "train1", "test0"), ROWS.values(), strict=True):
        columns = {"data": XYZ, "normal": NORMALS, "label": CATEGORIES[:, None].astype(np.uint8), **extra}
        write_hdf5(folder / f"ply_data_{name}.h5", **{key: column[rows] for key, column in columns.items()})
    (folder / ("all_object_categories.txt" if extra else "shape_names.txt")).write_text(
        "rod\t01\r\nnight_stand\t02\n\n"
    )


def shapenet_hdf5(folder):
    modelnet_hdf5(folder, pid=PARTS)


def modelnet_text(folder):
    (folder / "modelnet40_shape_names.txt").write_text("\n".join(NAMES))
    stems = [f"{NAMES[category]}_{row:04}" for row, category in enumerate(CATEGORIES)]
    (folder / "modelnet40_train.txt").write_text("\n".join(stems[:4]))
    (folder / "modelnet40_test.txt").write_text("\n".join(stems[4:]))
    for row, stem in enumerate(stems):
        (folder / stem[:-5]).mkdir(exist_ok=True)
        np.savetxt(folder / stem[:-5] / f"{stem}.txt", np.hstack([XYZ[row], NORMALS[row]]), delimiter=",")


def shapenet_text(folder):
    (folder / "synsetoffset2category.txt").write_text("rod\t00\nnight_stand\t01\n")
    for name in ("00", "01", "train_test_split"):
        (folder / name).mkdir()
    for split, rows in ROWS.items():
        entries = [f"shape_data/0{CATEGORIES[row]}/{row}" for row in rows]
        (folder / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(entries))
    for row, category in enumerate(CATEGORIES):
        np.savetxt(folder / f"0{category}" / f"{row}.txt", np.column_stack([XYZ[row], NORMALS[row], PARTS[row]]))


@pytest.mark.parametrize("layout", [modelnet_hdf5, modelnet_text, shapenet_hdf5, shapenet_text])
@pytest.mark.parametrize(("split", "rows"), [("train", [0, 1, 2, 3]), ("test", [4, 5])])
def test_every_layout_gives_the_same_shapes(tmp_path, layout, split, rows):
    layout(tmp_path)
    assert holds_shapes(tmp_path)
    found = read_shapes([tmp_path], split)
    assert found.names == NAMES
    assert found.task == ("part_segmentation" if "shapenet" in layout.__name__ else "classification")
    for shape, row in zip(found.shapes, rows, strict=True):
        centred = XYZ[row] - XYZ[row].mean(axis=0)
        expected = np.hstack([centred / np.linalg.norm(centred, axis=1).max(), NORMALS[row]])
        np.testing.assert_allclose(shape.points, expected, atol=1e-6)
        assert shape.category == CATEGORIES[row]
        assert shape.parts is None or (shape.parts == PARTS[row]).all()


def test_versions_of_scanobjectnn_are_not_mixed(tmp_path):
    for version in ("", "_augmentedrot_scale75"):
        path = write_hdf5(tmp_path / f"training_objectdataset{version}.h5", data=XYZ, label=CATEGORIES, mask=PARTS)
    with pytest.raises(ValueError, match="several versions"):
        read_shapes([tmp_path], "train")
    found = read_shapes([path], "train")
    assert (len(found.shapes), found.task, found.has_normals) == (6, "classification", False)


@pytest.mark.parametrize(
    ("datasets", "cause"),
    [
        ({"points": XYZ}, "needs the datasets"),
        ({"data": XYZ * np.nan, "label": CATEGORIES}, "finite"),
        ({"data": XYZ, "label": CATEGORIES - 1}, "whole numbers"),
        ({"data": XYZ, "label": CATEGORIES[:4]}, "size 4"),
    ],
)
def test_foreign_hdf5_is_refused(tmp_path, datasets, cause):
    with pytest.raises(ValueError, match=f"a.h5: .*{cause}"):
        read_shapes([write_hdf5(tmp_path / "a.h5", **datasets)], "train")


def test_an_epoch_holds_each_training_shape_once_and_no_validation_shape(tmp_path):
    xyz, categories, _ = rods_and_plates(20)
    numbered = np.broadcast_to(np.arange(20)[:, None], xyz.shape[:2])
    shapes = read_shapes([write_hdf5(tmp_path / "a.h5", data=xyz, label=categories, pid=numbered)], "train").shapes
    samples = ShapeSamples(shapes, normals=False, balanced=True, points=64, validation=0.2, seed=0)
    (batch,) = samples.validation_batches(8)
    assert batch["category"].tolist() == [0, 0, 1, 1]
    seen = [int(samples[number]["labels"][0]) for number in range(samples.per_epoch)]
    assert sorted(seen + batch["labels"][:, 0].tolist()) == list(range(20))


@pytest.mark.parametrize(("balanced", "expected"), [(True, [18, 6]), (False, [18, 2])])
def test_balancing_repeats_a_rare_category_by_the_root_of_its_rarity(balanced, expected):
    shapes = [Shape(XYZ[0], int(row < 2), None) for row in range(20)]
    samples = ShapeSamples(shapes, normals=False, balanced=balanced, points=64, validation=0, seed=0)
    assert np.bincount([samples[number]["labels"] for number in range(samples.per_epoch)]).tolist() == expected
