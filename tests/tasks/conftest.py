import pytest

from pointattn import tasks
from tests.surveys import CLASSES, TINY, village, write_las


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    for seed in (1, 2):
        write_las(folder / f"{seed}.laz", *village(seed))
    return folder


@pytest.fixture(scope="session")
def run(tmp_path_factory, tiles):
    """The folder of a network that has learnt the village."""
    return tasks.train(tiles, tmp_path_factory.mktemp("run"), classes=CLASSES, steps=100, **TINY).folder


@pytest.fixture
def few_charts(monkeypatch):
    """Drawing the curves takes longer than these tests' training."""
    monkeypatch.setattr("pointattn.tasks.loop.draw_curves", lambda *_: None)
