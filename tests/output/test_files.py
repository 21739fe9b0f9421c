import pytest

from pointattn.output.files import atomic_path, make_writable_folder
from tests.support import run_python


def test_the_target_changes_only_when_the_block_ends(tmp_path):
    target = tmp_path / "new" / "tile.laz"
    with atomic_path(target) as partial:
        partial.write_text("whole")
        assert partial.name == target.name
        assert not target.exists()
    assert target.read_text() == "whole"
    assert list(target.parent.iterdir()) == [target]


def test_an_interrupt_leaves_the_old_content_and_nothing_else(tmp_path):
    target = tmp_path / "results.json"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as partial:  # noqa: PT012
        partial.write_text("ha")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_a_place_that_cannot_be_written_is_named_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(IsADirectoryError), atomic_path(tmp_path):
        pytest.fail("the block ran")
    with pytest.raises(OSError, match="it is a file") as caught:
        make_writable_folder(tmp_path / "file")
    assert caught.value.filename == str(tmp_path / "file")


@pytest.mark.parametrize(
    "name", [".partial-download", ".pointattn-partial-old", ".pointattn-partial-20240101-20241231"]
)
def test_a_users_folder_of_a_similar_name_is_left_alone(tmp_path, name):
    (tmp_path / name).mkdir()
    for file in (f"{name}/tile.laz", f"{name}.lock"):
        (tmp_path / file).write_text("mine")
    make_writable_folder(tmp_path)
    assert (tmp_path / name / "tile.laz").read_text() == (tmp_path / f"{name}.lock").read_text() == "mine"


def test_the_next_write_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    script = "import os, sys; from pointattn.output.files import atomic_path\n"
    script += "with atomic_path(sys.argv[1]) as partial: partial.write_text('ha'); os._exit(0)"
    run_python("-c", script, str(tmp_path / "a.laz"))
    (left,) = tmp_path.glob(".pointattn-partial-*/a.laz")
    (tmp_path / ".partial-notes").mkdir()
    with atomic_path(tmp_path / "b.laz") as running:
        running.write_text("whole")
        make_writable_folder(tmp_path)
        assert not left.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-notes", "b.laz"]
