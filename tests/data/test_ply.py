import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from pointattn.data import read_cloud


def write_mesh(path, extra=(), **options):
    vertices = np.zeros(3, [("x", "f8"), ("y", "f8"), ("z", "f4"), ("red", "u1"), ("nx", "f4"), *extra])
    vertices["x"], vertices["red"], vertices["nx"] = 4841948 + np.array([0, 0.03, 0.1]), [1, 2, 3], 0.1
    faces = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = [PlyElement.describe(vertices, "vertex"), PlyElement.describe(faces, "face")]
    PlyData(elements, comments=["EPSG:25831"], **options).write(path)
    return vertices


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str)
@pytest.mark.parametrize("label", [None, "scalar_Label"])
def test_writing_keeps_other_properties_faces_and_comments(tmp_path, options, label):
    vertices = write_mesh(tmp_path / "a.ply", [(label, "f4")] if label else [], **options)
    cloud = read_cloud(tmp_path / "a.ply")
    assert (cloud.xyz[:, 0] == vertices["x"]).all()
    cloud.write(tmp_path / "b.ply", np.array([2, 6, 300]))
    written = PlyData.read(tmp_path / "b.ply")
    assert written["vertex"][label or "classification"].tolist() == [2, 6, 300]
    assert all((written["vertex"][name] == vertices[name]).all() for name in ("x", "red", "nx"))
    assert written["face"]["vertex_indices"][0].tolist() == [0, 1, 2]
    assert (written.comments, written.text) == (["EPSG:25831"], "text" in options)


def test_a_code_too_large_for_the_label_property_is_refused(tmp_path):
    write_mesh(tmp_path / "a.ply", [("class", "u1")])
    with pytest.raises(ValueError, match="256 does not fit"):
        read_cloud(tmp_path / "a.ply").check_output(tmp_path / "b.ply", 256)


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b.replace(b"vertex 3", b"vertex 90000000000")])
def test_a_file_with_fewer_points_than_it_declares_is_refused(tmp_path, text, damage):
    path = tmp_path / "a.ply"
    write_mesh(path, text=text)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"cut short|declares"):
        read_cloud(path)


def test_the_points_need_not_be_named_vertex(tmp_path):
    write_mesh(tmp_path / "a.ply", [("sem_class", "i4")])
    (tmp_path / "a.ply").write_bytes((tmp_path / "a.ply").read_bytes().replace(b"element vertex", b"element testing"))
    read_cloud(tmp_path / "a.ply").write(tmp_path / "b.ply", np.array([1, 2, 8]))
    assert PlyData.read(tmp_path / "b.ply")["testing"]["sem_class"].tolist() == [1, 2, 8]
