import struct

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from plyfile import PlyData, PlyElement

from pointattn.data import read_cloud

SMALL_MESH = (
    b"ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\nproperty float z\n"
    b"element face 1\nproperty list uchar int vertex_indices\nend_header\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
)
SPOILERS = [b"", b" ", b"\n", b"\r", b"\x0c", b"\x1c", b"\x85", b"\0", b"-", b"9" * 20, b"#", b"list ", b"nan"]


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


def odd_ply(storage, labels, *, magic=b"ply", newline=b"\n", label_type="int64", declared=3):
    """A camera, then points with a list before their label and a 64-bit time, under a header that is not ASCII."""
    lines = [magic, b"format %s 1.0" % storage.encode(), "comment levé aérien".encode(), b"obj_info H\xf6he"]
    lines += [b"element camera 1", b"property list uchar short view", b"element vertex %d" % declared]
    lines += [b"property double x", b"property float y", b"property float z", b"property uint64 dur\xe9e"]
    lines += [b"property list uchar short near"]
    if labels:
        lines.append(
            b"property int classification" if label_type is None else b"property %s label" % label_type.encode()
        )
    rows = [("Bh", 1, 7)]
    for row, x in enumerate([0.1, float("nan"), 2.5]):
        form = "dffQB" + "h" * (row + 1) + ("i" if label_type is None else "q") * bool(labels)
        rows.append((form, x, 0.5, -1.25, 2**63 + 1, row + 1, *range(row + 1), *labels[row : row + 1]))
    if storage == "ascii":
        body = b"".join(" ".join(map(str, values)).encode() + newline for _, *values in rows)
    else:
        body = b"".join(struct.pack(("<" if "little" in storage else ">") + form, *values) for form, *values in rows)
    return newline.join([*lines, b"end_header", b""]) + body


STORAGES = ["ascii", "binary_little_endian", "binary_big_endian"]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("spelling", [{}, {"magic": b"ply "}, {"newline": b"\r\n"}, {"newline": b"\r"}], ids=str)
def test_a_copy_differs_in_its_classes_alone(tmp_path, storage, spelling):
    (tmp_path / "a.ply").write_bytes(odd_ply(storage, [2, 9, 6], **spelling))
    cloud = read_cloud(tmp_path / "a.ply")
    assert cloud.fields["classification"].tolist() == [2, 9, 6]
    assert cloud.without(cloud.marked_noise()).xyz.tolist() == [[0.1, 0.5, -1.25], [2.5, 0.5, -1.25]]
    cloud.write(tmp_path / "b.ply", np.array([300, -1, 5]))
    assert (tmp_path / "b.ply").read_bytes() == odd_ply(storage, [300, 9, 5], **spelling)

    (tmp_path / "a.ply").write_bytes(odd_ply(storage, [], **spelling))
    read_cloud(tmp_path / "a.ply").write(tmp_path / "b.ply", np.array([300, -1, 5]))
    assert (tmp_path / "b.ply").read_bytes() == odd_ply(storage, [300, -1, 5], label_type=None, **spelling)


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}], ids=str)
@pytest.mark.parametrize("declared", [0, 2])
def test_a_header_that_counts_too_few_is_refused_with_both_counts(tmp_path, options, declared):
    path = tmp_path / "a.ply"
    PlyData([PlyElement.describe(write_mesh(path), "vertex")], **options).write(path)
    path.write_bytes(path.read_bytes().replace(b"vertex 3", b"vertex %d" % declared))
    with pytest.raises(ValueError, match=f"counts {declared} points, but it holds 3"):
        read_cloud(path)


@pytest.mark.parametrize("note", ["COMMENT x", "Obj_Info y", "Created by a scanner"])
@pytest.mark.parametrize("unknown", ["-nan(ind)", "1.#QNAN", "-1.#IND00"])
def test_notes_and_unknown_values_are_kept_however_they_are_spelt(tmp_path, note, unknown):
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "label"))
    text = f"ply\nformat ascii 1.0\n{note}\nelement vertex 2\nCOMMENT z\n{properties}end_header\n"
    text += f"{unknown} 2 3 1\n4 5 6 {{}}\n"
    (tmp_path / "a.ply").write_text(text.format(1))
    cloud = read_cloud(tmp_path / "a.ply")
    assert cloud.without(cloud.marked_noise()).xyz.tolist() == [[4, 5, 6]]
    cloud.write(tmp_path / "b.ply", np.array([-1, 6]))
    assert (tmp_path / "b.ply").read_text() == text.format(6)


def test_an_error_names_the_files_own_property(tmp_path):
    (tmp_path / "a.ply").write_bytes(odd_ply("ascii", [2, 9, 6], label_type="int128"))
    with pytest.raises(ValueError, match="property label has the type int128"):
        read_cloud(tmp_path / "a.ply")
    (tmp_path / "a.ply").write_bytes(odd_ply("ascii", [2, 9, "roof"]))
    with pytest.raises(ValueError, match="'vertex': row 2: property 'label'"):
        read_cloud(tmp_path / "a.ply")


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 190), st.integers(0, 3), st.sampled_from(SPOILERS)), min_size=1, max_size=2))
@example([(SMALL_MESH.index(b" 0 0\n0 1"), 1, b"\x1c")])
@example([(SMALL_MESH.index(b" float z"), 0, b"\x1f")])
@pytest.mark.filterwarnings("ignore:loadtxt")
def test_spoilt_text_is_refused_or_else_labelled_properly(tmp_path_factory, edits):
    content, path = SMALL_MESH, tmp_path_factory.getbasetemp() / "spoilt.ply"
    for at, length, spoiler in edits:
        content = content[:at] + spoiler + content[at + length :]
    path.write_bytes(content)
    try:
        cloud = read_cloud(path)
    except ValueError:
        return
    cloud.write(path.with_stem("labelled"), np.full(len(cloud), 4))
    labelled = read_cloud(path.with_stem("labelled"))
    assert np.array_equal(labelled.xyz, cloud.xyz, equal_nan=True)
    assert (labelled.fields["classification"] == 4).all()
