"""Every format takes further dimensions, and keeps those that it has."""

import laspy
import numpy as np
import pandas as pd
import pytest
from plyfile import PlyData

from pointattn.data import read_cloud
from tests.data.test_ply import write_mesh
from tests.surveys import make_las, village

XYZ = village()[0][:3]
CODES = np.array([2, 6, 5])
NEW = {"share": np.array([-1.1754944e-38, np.nan, 1 / 3], np.float32), "predicted": np.array([-1, 70_000, 2], np.int32)}
OTHER = {name: values[::-1] for name, values in NEW.items()}


def add_twice(source, read):
    """Add the dimensions, and then replace them. `read` gives a file's columns by name."""
    first, second = source.with_stem("first"), source.with_stem("second")
    read_cloud(source).write(first, CODES, NEW)
    with pytest.raises(ValueError, match="already has a dimension named share"):
        read_cloud(first).check_dimensions({"share": NEW["share"].dtype}, overwrite=False)
    read_cloud(first).write(second, None, OTHER)
    for path, expected in ((first, NEW), (second, OTHER)):
        assert np.array_equal(read_cloud(path).xyz, read_cloud(source).xyz)
        assert np.array_equal(read_cloud(path).fields["classification"], CODES)
        for name, values in expected.items():
            assert np.array_equal(np.asarray(read(path)[name]).astype(values.dtype), values, equal_nan=True)
    return read(second)


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 1), ("a.laz", 3), ("a.laz", 8)])
@pytest.mark.parametrize("records", ["one", "two", "none"])
def test_las_keeps_its_own_extra_bytes(tmp_path, name, point_format, records):
    las = make_las(XYZ, point_format=point_format, epsg=25831)
    las.add_extra_dims([laspy.ExtraBytesParams("normal", "3f8"), laspy.ExtraBytesParams("range", "u2")])
    las.normal, las["range"] = XYZ, [7, 8, 9]
    las.write(path := tmp_path / name)
    cloud = read_cloud(path)
    (record,) = [each for each in cloud._file.records if each.owner == b"LASF_Spec"]
    head = record.head[:20] + (192).to_bytes(2, "little") + record.head[22:]
    halves = [record._replace(head=head, content=record.content[at : at + 192]) for at in (0, 192)]
    at = cloud._file.records.index(record)
    cloud._file.records[at : at + 1] = {"one": [record], "two": halves, "none": []}[records]
    cloud.write(path, None)

    written = add_twice(path, laspy.read)
    assert written.header.parse_crs().to_epsg() == 25831
    own, size = las.points.array.view(np.uint8).reshape(3, -1), las.point_format.size
    assert (written.points.array.view(np.uint8).reshape(3, -1)[:, size - 26 : size] == own[:, -26:]).all()
    if records != "none":
        assert (written.normal == XYZ).all()
        with pytest.raises(ValueError, match="range, which cannot hold float32"):
            read_cloud(path).check_dimensions({"range": np.dtype("f4")}, overwrite=True)


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str)
@pytest.mark.parametrize("extra", [[], [("label", "u1")]], ids=str)
def test_ply_keeps_its_faces(tmp_path, options, extra):
    write_mesh(tmp_path / "a.ply", extra, **options)
    assert add_twice(tmp_path / "a.ply", lambda path: PlyData.read(path)["vertex"])["red"].tolist() == [1, 2, 3]
    assert PlyData.read(tmp_path / "second.ply")["face"]["vertex_indices"][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("style", [{"sep": ","}, {"sep": " "}, {"sep": ";", "decimal": ","}], ids=str)
def test_text_keeps_its_style(tmp_path, style):
    pd.DataFrame(XYZ, columns=list("xyz")).assign(note="a").to_csv(tmp_path / "a.csv", index=False, **style)
    assert add_twice(tmp_path / "a.csv", lambda path: pd.read_csv(path, **style))["note"].tolist() == ["a"] * 3


@pytest.mark.parametrize("width", [3, 4, 5, 6, 7])
def test_added_pts_columns_are_not_read_back_as_intensity_or_colour(tmp_path, width):
    np.savetxt(tmp_path / "a.pts", np.c_[XYZ, np.full((3, 4), 9)][:, :width], "%.2f", header="3", comments="")
    source = read_cloud(tmp_path / "a.pts")
    source.write(tmp_path / "b.pts", CODES, {"predicted": NEW["predicted"] + 2})
    for name, values in read_cloud(tmp_path / "b.pts").fields.items():
        assert values.tolist() == [9 if name in source.fields else 0] * 3


@pytest.mark.parametrize("form", ["csv", "ascii", "binary_little_endian"])
def test_a_file_without_points_takes_them_too(tmp_path, form):
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    path = tmp_path / ("a.csv" if form == "csv" else "a.ply")
    path.write_text(
        "x,y,z\n" if form == "csv" else f"ply\nformat {form} 1.0\nelement vertex 0\n{properties}end_header\n"
    )
    read_cloud(path).write(path.with_stem("b"), CODES[:0], {name: values[:0] for name, values in NEW.items()})
    written = read_cloud(path.with_stem("b"))
    assert len(written) == 0
    with pytest.raises(ValueError, match="named predicted"):
        written.check_dimensions({"predicted": np.dtype("i4")}, overwrite=False)
