import numpy as np
import pytest
import torch

from pointattn import tasks
from tests.surveys import CLASSES, TINY, rods_and_plates, village, write_hdf5, write_las

pytestmark = pytest.mark.usefixtures("few_charts")
UNTOUCHED = {"steps": 1, "batch_size": 1, "learning_rate": 1e-8, "validation": 0}


def weights_of(run):
    return tasks.load_run(run, "cpu").network.state_dict()


def test_the_new_run_starts_as_the_old_one_ended(tmp_path, tiles, run):
    old, new = tasks.load_run(run).config, tasks.train(tiles, tmp_path, from_run=run, **UNTOUCHED).config
    assert (new.network, new.classes, new.fields, new.points) == (old.network, old.classes, old.fields, old.points)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(run))


def test_classes_keep_their_outputs_by_name_or_code(tmp_path, tiles, run):
    tasks.train(tiles, tmp_path, from_run=run, classes="roof=6,rest=1,crown=5,ground=4", **UNTOUCHED)
    old, new = weights_of(run), weights_of(tmp_path)
    last = [name for name in old if old[name].shape != new[name].shape]
    assert len(last) == 2
    for name in last:
        torch.testing.assert_close(new.pop(name)[[0, 2, 3]], old.pop(name)[[2, 1, 0]])
    torch.testing.assert_close(new, old)


def test_a_new_class_is_learnt_from_a_file_that_lacks_a_field(tmp_path, run):
    xyz, codes = village()
    crop = np.flatnonzero(codes == 2)[::4]
    xyz[crop, 2] += np.random.default_rng(0).uniform(0.6, 1.2, len(crop))
    codes[crop] = 3
    tile = write_las(tmp_path / "tile.las", xyz, codes, point_format=1)
    classes = f"crop=3,{CLASSES}"
    tuned = tasks.train(tile, tmp_path / "run", from_run=run, classes=classes, steps=80, batch_size=2, validation=0)
    assert "colour" in tuned.config.fields
    assert min(scores["iou"] for scores in tasks.evaluate(tuned, tile, passes=1)["classes"].values()) > 80


def test_a_shape_run_takes_other_categories(tmp_path, run):
    xyz, categories, _ = rods_and_plates(6, seed=0)
    two = write_hdf5(tmp_path / "two.h5", data=xyz, label=categories)
    three = write_hdf5(tmp_path / "three.h5", data=xyz, label=torch.arange(6).numpy() % 3)
    tasks.train(two, tmp_path / "a", steps=1, **TINY | {"points": 64})
    tuned = tasks.train(three, tmp_path / "b", from_run=tmp_path / "a", **UNTOUCHED | {"batch_size": 2})
    assert len(tuned.config.classes) == 3
    stems = [tasks.load_run(tmp_path / name).network.stem.parameters() for name in "ab"]
    torch.testing.assert_close(*map(list, stems))
    with pytest.raises(ValueError, match="trained for segmentation"):
        tasks.train(two, tmp_path / "c", from_run=run)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "sca"}, "leave out --model"),
        ({"fields": ["returns"]}, "leave out --fields"),
        ({"options": {"width": 8}}, "width cannot change"),
        ({"from_run": "nowhere"}, "not a run folder"),
    ],
)
def test_what_would_not_fit_the_weights_is_refused(tmp_path, tiles, run, change, cause):
    with pytest.raises(ValueError, match=cause):
        tasks.train(tiles, tmp_path / "new", **{"from_run": run} | change)
    assert not (tmp_path / "new").exists()


def test_no_run_is_overwritten(tmp_path, tiles, run):
    with pytest.raises(ValueError, match="another folder"):
        tasks.train(tiles, run, from_run=run)
    tasks.train(tiles, tmp_path / "a", from_run=run, **UNTOUCHED | {"learning_rate": 0.01})
    tasks.train(tiles, tmp_path / "b", from_run=run, **UNTOUCHED)
    with pytest.raises(ValueError, match="another training"):
        tasks.train(tiles, tmp_path / "b", from_run=tmp_path / "a", **UNTOUCHED)
