from concurrent.futures.process import BrokenProcessPool

import pytest

from pointattn import tasks
from pointattn.tasks.launch import Launch, find_launch
from tests.ranks import srun_node, torchrun_node, train_on_nodes
from tests.surveys import CLASSES

SHORT = {"classes": CLASSES, "steps": 14, "points": 64, "batch_size": 1, "device": "cpu", "validation": 0.02}
SHORT["options"] = {"width": 8, "attention": False, "stem_levels": 0}


def test_the_same_command_finishes_after_a_killed_rank_with_the_weights_of_an_unbroken_job(tmp_path, tiles):
    whole = train_on_nodes(srun_node, tiles, [tmp_path / "whole"] * 2, SHORT)
    assert isinstance(whole[0], list), whole
    assert whole[0] == whole[1]

    # Rank 0 reads the even samples, so it dies in step 13, with the folder's lock in its hand.
    killed, left = train_on_nodes(torchrun_node, tiles, [tmp_path / "run"] * 2, SHORT, fatal_sample=24)
    assert isinstance(killed, BrokenProcessPool)
    assert isinstance(left, RuntimeError)
    assert (tmp_path / "run/checkpoint.pt").exists()
    assert train_on_nodes(torchrun_node, tiles, [tmp_path / "run"] * 2, SHORT) == whole
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"config.json", "history.csv", "model.safetensors"}
    assert tasks.load_run(tmp_path / "run").config.training["devices"] == 2


def test_machines_that_do_not_share_the_run_folder_are_refused(tmp_path, tiles):
    for error in train_on_nodes(torchrun_node, tiles, [tmp_path / "a", tmp_path / "b"], SHORT):
        assert "all machines share" in str(error)
    assert [path.name for path in tmp_path.glob("*/*")] == ["config.json"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, Launch()),  # a batch script that does not call srun
        (srun_node(2, 3), Launch("srun", 2, 0, 3, 3)),
        (srun_node(1, 2) | torchrun_node(5, 8) | {"GROUP_WORLD_SIZE": "2"}, Launch("torchrun", 5, 0, 8, 2)),
    ],
)
def test_the_launcher_is_recognised(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert find_launch() == expected


def test_a_launcher_decides_the_number_of_processes(tmp_path, tiles, monkeypatch):
    for name, value in torchrun_node(0, 2).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="leave out --devices"):
        tasks.train(tiles, tmp_path, devices=2, **SHORT)
