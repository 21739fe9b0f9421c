import numpy as np
import pytest

from pointattn.data import find_clouds, read_cloud
from pointattn.data.classes import parse_classes, to_labels


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.ply", "a.txt", "a.e57"])
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n", np.random.default_rng(0).bytes(5000)], ids=len)
def test_empty_and_foreign_files_are_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        read_cloud(tmp_path / name)


def test_a_folder_gives_its_tiles_once_without_notes_or_hidden_files(tmp_path):
    for name in ("b.LAZ", "a.ply", "._b.laz", "licence.txt", "b.lax"):
        (tmp_path / name).touch()
    assert [path.name for path in find_clouds([tmp_path, tmp_path / "a.ply"])] == ["a.ply", "b.LAZ"]


def test_a_folder_without_clouds_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no point cloud"):
        find_clouds(tmp_path)


def test_codes_merge_into_classes_and_unlisted_ones_stay_unlabelled():
    classes = parse_classes("ground=2, high vegetation = 5 + 3,")
    assert (
        classes == parse_classes({"ground": 2, "high vegetation": (5, 3)}) == {"ground": [2], "high vegetation": [5, 3]}
    )
    assert to_labels(np.array([3, 2, 4, 5], np.uint8), classes).tolist() == [1, 0, -1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a=1,b=2+1", "code 1 is listed twice"),
        ("a=1,a=2", "name a is listed twice"),
        ("a=1,2,b=3", "written as"),
        ("a=1", "2 to 256 classes"),
        ("a=1,b=70000", "0 to 65535"),
    ],
)
def test_unclear_classes_are_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_classes(text)
