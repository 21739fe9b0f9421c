import json
import os
import shutil
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from pointattn import models, tasks
from pointattn.data.scene_samples import SceneSamples
from pointattn.tasks import loop
from tests.surveys import CLASSES, TINY, rods_and_plates, village, write_hdf5, write_las

pytestmark = pytest.mark.usefixtures("few_charts")
SHORT = {"classes": CLASSES, "steps": 24, "device": "cpu", **TINY, "options": TINY["options"] | {"dropout": 0.2}}


def stop_at_sample(monkeypatch, number, signal_number):
    original = SceneSamples.__getitem__

    def sample(self, asked):
        if asked == number:
            os.kill(os.getpid(), signal_number)
        return original(self, asked)

    monkeypatch.setattr(SceneSamples, "__getitem__", sample)


def test_the_run_folder_holds_the_model_its_inputs_and_its_curves(run):
    assert sorted(path.name for path in run.iterdir()) == [
        "config.json",
        "curves.png",
        "history.csv",
        "model.safetensors",
    ]
    config = json.loads((run / "config.json").read_text())
    assert config["format_version"] == 1
    assert config["classes"] == {"ground": [2], "vegetation": [5, 4], "building": [6]}
    assert config["fields"] == ["returns", "intensity", "colour"]
    history = pd.read_csv(run / "history.csv")
    assert history["step"].tolist() == list(range(10, 101, 10))
    assert history["training_loss"].iloc[-1] < history["training_loss"].iloc[0] / 3
    assert imread(run / "curves.png").std() > 0.05


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_very_same_weights(tmp_path, tiles, monkeypatch, capsys, request, signal_number):
    # A suite that runs in the background starts with Ctrl-C ignored, so the test sets the usual handler.
    tasks.train(tiles, tmp_path / "whole", **SHORT)
    handler = signal.default_int_handler
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    with monkeypatch.context() as patch:
        stop_at_sample(patch, 30, signal_number)
        with pytest.raises(KeyboardInterrupt, match="resume"):
            tasks.train(tiles, tmp_path / "stopped", **SHORT)
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(ValueError, match="has not finished"):
        tasks.load_run(tmp_path / "stopped")
    tasks.train(tiles, tmp_path / "stopped", **SHORT)
    assert "Resuming at step 10" in capsys.readouterr().err
    for name in ("model.safetensors", "history.csv"):
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_run_stopped_after_its_last_checkpoint_finishes(tmp_path, tiles, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pointattn.tasks.training.save_weights", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tasks.train(tiles, tmp_path, **SHORT | {"steps": 3})
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["state_dict"]
    weights = tasks.train(tiles, tmp_path, **SHORT | {"steps": 3}).network.state_dict()
    assert all(torch.equal(saved[f"network.{name}"], tensor) for name, tensor in weights.items())


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(tmp_path, tiles, run):
    shutil.copy(run / "config.json", tmp_path)
    torch.save({"history": MakesFolder(tmp_path / "ran")}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="not a checkpoint"):
        tasks.train(tiles, tmp_path, classes=CLASSES, steps=100, **TINY)
    assert not (tmp_path / "ran").exists()


def test_a_finished_run_is_never_overwritten(tiles, run):
    before = {path: path.read_bytes() for path in run.iterdir()}
    tasks.train(tiles, run, classes=CLASSES, steps=100, **TINY)
    with pytest.raises(ValueError, match="steps is 100 and not 101"):
        tasks.train(tiles, run, classes=CLASSES, steps=101, **TINY)
    with pytest.raises(ValueError, match="another training"):
        tasks.train(tiles / "1.laz", run, classes=CLASSES, steps=100, **TINY)
    assert before == {path: path.read_bytes() for path in run.iterdir()}


def test_two_processes_train_together(tmp_path, tiles, monkeypatch):
    """A step of two processes is the mean of the steps that each would take alone, on its own samples."""
    settings = SHORT | {"steps": 1, "batch_size": 1, "recipe": "lu", "options": TINY["options"], "validation": 0}
    together = tasks.train(tiles, tmp_path / "both", devices=2, **settings).network
    alone = []
    for rank in range(2):
        monkeypatch.setattr(
            loop.Learner, "train_dataloader", lambda self, n=rank: DataLoader(self.samples, sampler=[n])
        )
        alone.append(tasks.train(tiles, tmp_path / str(rank), **settings).network)
    first, second, both = (parameters_to_vector(network.parameters()) for network in (*alone, together))
    assert (both - (first + second) / 2).norm() < 0.01 * (first - second).norm()


@pytest.mark.parametrize("model", models.NAMES)
def test_every_network_trains_at_its_small_size(tmp_path, tiles, model):
    trained = tasks.train(tiles, tmp_path, model=model, recipe="small", steps=1, points=128, batch_size=1, validation=0)
    assert list(trained.config.classes) == ["1", "2", "4", "5", "6"]
    assert np.isfinite(pd.read_csv(tmp_path / "history.csv")["training_loss"]).all()


def test_only_fields_that_every_file_has_are_used(tmp_path, tiles):
    plain = write_las(tmp_path / "plain.las", *village(), point_format=1)
    assert tasks.train([tiles, plain], tmp_path / "a", **SHORT | {"steps": 1}).config.fields == ["returns", "intensity"]
    with pytest.raises(ValueError, match=r"plain\.las has no colour"):
        tasks.train([tiles, plain], tmp_path / "b", fields=["colour"], **SHORT)


def test_shapes_are_classified(tmp_path, run):
    for seed, split in enumerate(("train", "test")):
        xyz, categories, _ = rods_and_plates(20, seed=seed)
        write_hdf5(tmp_path / "set" / f"{split}.h5", data=xyz, normal=xyz, label=categories)
    settings = TINY | {"points": 64, "batch_size": 8}
    trained = tasks.train(tmp_path / "set", tmp_path / "run", recipe="lu", epochs=20, **settings)
    assert (trained.config.training["optimizer"], trained.config.training["steps"]) == ("sgd", 45)
    assert trained.config.fields == ["normals"]
    scores = tasks.evaluate(trained.folder, tmp_path / "set")
    assert (scores["count"], scores["overall_accuracy"]) == (20, 100)
    with pytest.raises(ValueError, match="no normals"):
        tasks.evaluate(trained.folder, write_hdf5(tmp_path / "bare.h5", data=xyz, label=categories))
    with pytest.raises(ValueError, match="trained for segmentation"):
        tasks.evaluate(run, tmp_path / "set")
    with pytest.raises(ValueError, match="trained for classification"):
        tasks.predict(trained.folder, write_las(tmp_path / "a.las", *village()))


def test_parts_are_segmented_within_their_category(tmp_path):
    for seed, split in enumerate(("train", "test")):
        xyz, categories, parts = rods_and_plates(10, seed=seed)
        write_hdf5(tmp_path / "set" / f"{split}.h5", data=xyz, label=categories, pid=parts)
    tasks.train(tmp_path / "set", tmp_path / "run", steps=80, **TINY | {"points": 64, "batch_size": 4})
    scores = tasks.evaluate(tmp_path / "run", tmp_path / "set")
    assert scores["count"] == 10 * 96
    assert scores["instance_mean_iou"] > 80
    confusion = np.array(scores["confusion"])
    assert confusion[:2, 2:].sum() == confusion[2:, :2].sum() == 0


def test_batch_norm_keeps_its_statistics_in_the_second_half(run):
    weights = tasks.load_run(run).network.state_dict()
    assert {int(count) for name, count in weights.items() if name.endswith("num_batches_tracked")} == {50}


def test_a_folder_takes_one_training_at_a_time(tmp_path, tiles, monkeypatch):
    monkeypatch.setattr(loop, "fit", lambda *_: tasks.train(tiles, tmp_path, **SHORT | {"classes": "a=6,b=2"}))
    with pytest.raises(ValueError, match="another training is running"):
        tasks.train(tiles, tmp_path, **SHORT)
    assert "ground" in json.loads((tmp_path / "config.json").read_text())["classes"]
