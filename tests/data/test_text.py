import numpy as np
import pytest

from pointattn.data import read_cloud

XYZ = [[512695.25, 4841948.03, 1.5], [512696.5, 4841949.21, -2]]
CLEAN = "x,y,z,intensity\n512695.25,4841948.03,1.5,7\n512696.5,4841949.21,-2,9\n"
SAVED = {
    "clean": CLEAN,
    "capitals": CLEAN.upper(),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": " " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "title": 'Survey of "Delft, 2024\n\n' + CLEAN,
    "title that names the axes": "Points as x y z in metres\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "cloudcompare": "//" + CLEAN.replace("intensity", "Scalar_Intensity"),
    "cloudcompare with a count": "//" + CLEAN.replace("intensity\n", "Intensity\n2\n"),
    "comment header": "# " + CLEAN.replace(",", " "),
    "units in brackets": CLEAN.replace(",", " ").replace("x y z", "X [m] Y [m] Z (m)"),
    "units row": CLEAN.replace("intensity\n", "intensity\nm,m,m,dB\n"),
    "reordered": "Intensity,id,Z,Northing,Easting\n7,a,1.5,4841948.03,512695.25\n9,b,-2,4841949.21,512696.5",
}


def read_text(folder, text):
    (folder / "a.csv").write_bytes(text.encode())
    return read_cloud(folder / "a.csv")


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_reads_and_writes_alike(tmp_path, text):
    cloud = read_text(tmp_path, text)
    cloud.write(tmp_path / "b.csv", np.array([2, 64]))
    again = read_cloud(tmp_path / "b.csv")
    for each in (cloud, again):
        assert each.xyz.tolist() == XYZ
        assert each.fields["intensity"].tolist() == [7, 9]
    assert again.fields["classification"].tolist() == [2, 64]


@pytest.mark.parametrize("above", ["", "2\n", "# from a scanner\n"])
def test_without_a_header_only_the_coordinates_are_assumed(tmp_path, above):
    cloud = read_text(tmp_path, above + "1 2 3 40\n5 6 7 80\n")
    assert (cloud.xyz.tolist(), cloud.fields) == ([[1, 2, 3], [5, 6, 7]], {})
    cloud.write(tmp_path / "b.txt", np.array([2, 6]))
    assert (tmp_path / "b.txt").read_text() == above + "1 2 3 40 2\n5 6 7 80 6\n"


def test_writing_keeps_every_other_cell_as_typed(tmp_path):
    text = 'Title\nx;y;z;Label;note\n1,10;2,000;3e0;{};"a;b"\n4,0;5,0;6,0;{};NA\n7,0;8,0;9,0;{};007\n'
    read_text(tmp_path, text.format(0, 0, 0)).write(tmp_path / "b.csv", np.array([2, 6, 5]))
    assert (tmp_path / "b.csv").read_text() == text.format(2, 6, 5)


def test_a_header_alone_is_a_cloud_of_no_points(tmp_path):
    assert read_text(tmp_path, "x,y,z\n").xyz.shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,z\n1,2,3\n\n4,5", "line 4: z is empty"),
        ("title\nx,y,z\n1,2,3\n4,five,6\n", "line 4: y is 'five'"),
        ("x;y;z\n1.234,5;2,5;3\n", "line 2: x is '1.234,5'"),
        ("x;y;z;intensity\n1,5;2,5;3;1.234\n", "line 2: intensity is '1.234'"),
        ("x,y,z\n1,5,2,5,3,5\n", "more cells than the 3"),
        ("x,y,z\n1,2,inf\n", "z of point 1 is inf"),
        ("id,east,north,up\n1,2,3,4\n", "must name the columns x, y and z"),
        ("x,y,z,X\n1,2,3,4\n", "two columns named x"),
        ("x y z scan angle class intensity\n1 2 3 -5 2 900\n", "7 words above 6 columns"),
        ("1 2 3 4\n5 6 7\n", "line 2 has fewer cells"),
        ("x,y,z\nft,ft,ft\n1,2,3\n", "'ft,ft,ft'"),
        ("x,y,z,class\n1,2,3,roof\n", "classification is 'roof'"),
        ("Dear colleague,\nhere are the tiles.\n", "no UTF-8 table"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"a.csv: .*{cause}"):
        read_text(tmp_path, text)


def test_gaps_among_the_classes_are_unlabelled_points(tmp_path):
    cloud = read_text(tmp_path, "x,y,z,class\n1,2,3,6\n1,2,3,\n1,2,3,NaN\n")
    assert cloud.fields["classification"].tolist() == [6, -1, -1]
