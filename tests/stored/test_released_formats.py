"""What the first release stored still opens, and means the same. The files beside this one came from that release."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from pointattn import models, tasks
from pointattn.data import read_cloud

HERE = Path(__file__).parent
NETWORKS = json.loads((HERE / "networks_v1.json").read_text())
TRAINING = {
    "classes": "ground=2,vegetation=5+4,building=6",
    "steps": 60,
    "points": 256,
    "batch_size": 2,
    "learning_rate": 0.03,
    "options": {"width": 8, "tokens": (4,), "stem_levels": 0},
    "device": "cpu",
}


def numbers(name, *shape):
    """From -0.5 to 0.5, the same for a name on any machine. They stand in for megabytes of weights."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.5, 0.5, shape))


def logits_of(stored):
    network = models.from_dict(stored["config"]).double().eval()
    shapes = {name: map(int, shape.split()) for name, shape in stored["shapes"].items()}
    network.load_state_dict({name: numbers(name, *shape) + ("_var" in name) for name, shape in shapes.items()})
    category = torch.tensor([1]) if network.config.num_categories else None
    return network(numbers("xyz", 1, 128, 3), numbers("features", 1, 128, 3), category).view(-1, 3)[::32].detach()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_stored_network_gives_the_same_logits(name):
    expected = torch.tensor(NETWORKS[name]["logits"], dtype=torch.float64)
    torch.testing.assert_close(logits_of(NETWORKS[name]), expected)


def agreement(run, folder):
    codes = tasks.predict(run, HERE / "tile.laz", folder / "labelled.laz")
    return (codes == read_cloud(HERE / "labelled_v1.laz").fields["classification"]).mean()


def test_a_finished_run_gives_the_same_labels(tmp_path):
    assert agreement(tasks.load_run(HERE / "finished_v1", "cpu"), tmp_path) > 0.995  # rounding may turn a near tie


def test_an_unfinished_run_resumes(tmp_path, capsys):
    run = tasks.train(HERE / "tile.laz", shutil.copytree(HERE / "unfinished_v1", tmp_path / "run"), **TRAINING)
    assert "Resuming at step 50" in capsys.readouterr().err
    assert agreement(run, tmp_path) > 0.98


def test_a_finished_run_is_recognised_and_left_as_it_is(tmp_path, capsys):
    folder = shutil.copytree(HERE / "finished_v1", tmp_path / "run")
    tasks.train(HERE / "tile.laz", folder, **TRAINING)
    assert "already holds this training" in capsys.readouterr().err
    assert (folder / "config.json").read_bytes() == (HERE / "finished_v1" / "config.json").read_bytes()


def test_a_stored_training_of_the_default_length_keeps_that_length(tmp_path):
    folder = shutil.copytree(HERE / "finished_v1", tmp_path / "run")
    config = json.loads((folder / "config.json").read_text())
    config["training"]["steps"] = 1600
    (folder / "config.json").write_text(json.dumps(config))
    assert tasks.train(HERE / "tile.laz", folder, **TRAINING | {"steps": None}).config.training["steps"] == 1600
