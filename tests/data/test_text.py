import re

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


def read_text(folder, text, columns=None, name="a.csv"):
    (folder / name).write_bytes(text.encode())
    return read_cloud(folder / name, columns)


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
        ("1,0.5,2.5,3\n2,0.6,2.4,3\n3,0.7,2.1,3\n", "point numbers.*--columns"),
        ("907 10.5 2 3\n15 10.6 2 3\n44 10.7 2 3\n", "point numbers.*--columns"),
        ("0;500;200;3\n1;600;200;3\n2;700;200;3\n", "point numbers.*--columns"),
        ("P1,0.5,2.5,3\nP2,0.6,2.4,3\n", "--columns"),
        ("id,east,north,up\n1,2,3,4\n", "must name the columns x, y and z"),
        ("x,y,z,X\n1,2,3,4\n", "two columns named x"),
        ("x y z scan angle class intensity\n1 2 3 -5 2 900\n", "7 words above 6 columns"),
        ("1 2 3 4\n5 6 7\n", "line 2 has fewer cells"),
        ("x,y,z\nft,ft,ft\n1,2,3\n", "'ft,ft,ft'"),
        ("x,y,z,intensity\n1,2,3,7\n1,2,3,high\n", "line 3: intensity is 'high'"),
        (",,\n1.0,2.0\n1.5,2,3\n", "line 2, '1.0,2.0', looks like a point"),
        ("7.25\n# strip 2\n1.5 2 3\n", "line 1, '7.25', looks like a point"),
        ("1,2,3\nx,y,z\n4,5,6\n", "line 1, '1,2,3', looks like a point"),
        ("id,note,x,y,z\n1,a\n2,b,4,5,6\n", "line 2: z is empty"),
        ('1,2,3,"\n1,2,3,"\n1,2,3,"a,b"\n', 'line 1 has a lone ", and line 3'),
        ("Dear colleague,\nhere are the tiles.\n", "no UTF-8 table"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"a.csv: .*{cause}"):
        read_text(tmp_path, text)


def test_gaps_among_the_classes_are_unlabelled_points(tmp_path):
    cloud = read_text(tmp_path, "x,y,z,class\n1,2,3,6\n1,2,3,\n1,2,3,NaN\n")
    assert cloud.fields["classification"].tolist() == [6, -1, -1]


@pytest.mark.parametrize("shift", [0, 0.5])
def test_a_grid_of_whole_coordinates_is_no_list_of_point_numbers(tmp_path, shift):
    assert len(read_text(tmp_path, "".join(f"{x} {y + shift} 0.5 9\n" for y in range(3) for x in range(3)))) == 9


@pytest.mark.parametrize("above", ["", "Survey 7\n", "name;east;north;up;kind\n", "name;x;y;z;kind\n"])
def test_columns_can_be_named(tmp_path, above):
    text = above + "P1;1,5;2,5;3;{}\nP2;4,5;5,5;6;{}\n"
    cloud = read_text(tmp_path, text.format(2, 6), "id, X, Y, Z, label")
    assert (cloud.xyz.tolist(), cloud.fields["classification"].tolist()) == ([[1.5, 2.5, 3], [4.5, 5.5, 6]], [2, 6])
    cloud.write(tmp_path / "b.csv", np.array([5, 9]))
    assert (tmp_path / "b.csv").read_text() == text.format(5, 9)


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("1 2 3\n", "x,y,label", "must name x, y and z"),
        ("1 2 3\n", "x,y,z,label", "names 4 columns, and line 1 has 3"),
        ("x y z\n1 2 3\n", "x,y,z,label", "names 4 columns, and it has 3"),
        ("1 2 3\n", "id,x,y,z", "no numbers where --columns"),
        ("id,x,y,z\n1,2,3,4\n", "x,y,z", "elsewhere than --columns"),
    ],
)
def test_names_that_do_not_fit_the_columns_are_refused(tmp_path, text, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path, text, columns)


@pytest.mark.parametrize("counts", [("2\n", "0\n1\n"), ("", "")])
@pytest.mark.parametrize(
    ("cells", "written", "fields"),
    [
        ("", " 0", {}),
        (" -900", " -900", {"intensity": -900}),
        (" -900 5", " -900 0 0 0 5", {"intensity": -900}),
        (" 10 20 30", " 0 10 20 30", {"red": 10, "green": 20, "blue": 30}),
        (" 0.6 -0.8 0", " 0 0.6 -0.8 0", {}),
        (" -900 10 20 30", " -900 10 20 30", {"intensity": -900, "red": 10, "green": 20, "blue": 30}),
    ],
)
def test_pts_has_scans_and_columns_of_its_own(tmp_path, counts, cells, written, fields):
    text = f"{counts[0]}1 2 3.50{{}}\n4 5 6{{}}\n{counts[1]}7 8 9{{}}\n"
    cloud = read_text(tmp_path, text.format(cells, cells, cells), name="a.pts")
    assert cloud.xyz.tolist() == [[1, 2, 3.5], [4, 5, 6], [7, 8, 9]]
    assert {name: set(values) for name, values in cloud.fields.items()} == {name: {v} for name, v in fields.items()}
    cloud.write(tmp_path / "b.pts", np.array([2, 6, 5]))
    assert (tmp_path / "b.pts").read_text() == text.format(*(f"{written} {code}" for code in (2, 6, 5)))
    again = read_cloud(tmp_path / "b.pts").fields
    assert {name: values[0] for name, values in again.items() if values.any()} == fields


def test_point_numbers_in_a_pts_file_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"point numbers.*--columns"):
        read_text(tmp_path, "3\n1 0.5 2.5 3\n2 0.6 2.4 3\n3 0.7 2.1 3\n", name="a.pts")


@pytest.mark.parametrize("separator", " ,\t")
@pytest.mark.parametrize("notes", ['a"b"c', 'a""bc', 'a"bcd', 'abcd"', '"""""'])
@pytest.mark.parametrize(("row", "columns"), [("{x} 2 3 {note}", "x,y,z"), ("{note} {x} 2 3", "id,x,y,z")])
def test_lone_quotation_marks_swallow_no_points(tmp_path, separator, notes, row, columns):
    rows = [row.format(x=x, note=note).replace(" ", separator) for x, note in enumerate(notes)]
    cloud = read_text(tmp_path, "\n".join(rows), columns)
    assert cloud.xyz[:, 0].tolist() == [0, 1, 2, 3, 4]
    cloud.write(tmp_path / "b.csv", np.full(5, 6))
    assert (tmp_path / "b.csv").read_text().splitlines() == [f"{row}{separator}6" for row in rows]


def test_a_quoted_note_may_span_lines(tmp_path):
    text = 'x,y,z,note,class\n1,2,3,"old\nwall, 2 m",{}\n4,5,6,b,{}\n'
    read_text(tmp_path, text.format(0, 0)).write(tmp_path / "b.csv", np.array([2, 6]))
    assert (tmp_path / "b.csv").read_text() == text.format(2, 6)


@pytest.mark.parametrize(
    ("name", "word", "added"),
    [("label", "roof", "classification"), ("Classification", "True", "class"), ("i", "roof", "classification")],
)
def test_a_column_of_words_is_reported_and_kept(tmp_path, caplog, name, word, added):
    cloud = read_text(tmp_path, f"x,y,z,{name}\n1,2,3,{word}\n")
    assert not cloud.fields
    assert re.search(f"line 2: .* is '{word}'.*not used", caplog.text)
    cloud.write(tmp_path / "b.csv", np.array([6]))
    assert (tmp_path / "b.csv").read_text() == f"x,y,z,{name},{added}\n1,2,3,{word},6\n"
    assert read_cloud(tmp_path / "b.csv").fields["classification"].tolist() == [6]


@pytest.mark.parametrize(("count", "cause"), [(1, "counts 1 points, but it holds 2"), (3, "holds 2 of its 3")])
def test_a_scan_must_hold_what_it_counts(tmp_path, count, cause):
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path, f"1\n1 2 3\n{count}\n4 5 6\n7 8 9\n", name="a.pts")


@pytest.mark.parametrize("unknown", ["", "nan", "NaN", "-inf", "NA", "-nan(ind)", "1.#QNAN"])
@pytest.mark.parametrize("header", ["x,y,z,i\n", ""])
def test_an_unknown_value_is_read_and_kept(tmp_path, header, unknown):
    text = f"4.5,5,6,{unknown}{{}}\n1.5,2,{unknown},7{{}}\n"
    cloud = read_text(tmp_path, header + text.format("", ""))
    assert cloud.without(cloud.marked_noise()).xyz.tolist() == [[4.5, 5, 6]]
    cloud.write(tmp_path / "b.csv", np.array([2, -1]))
    assert (tmp_path / "b.csv").read_text().endswith(text.format(",2", ",-1"))


def test_a_first_row_with_a_gap_or_an_error_is_not_skipped_as_a_title(tmp_path):
    assert len(read_text(tmp_path, "1,,2.5,3\n2,4.5,5.5,6\n", "id,x,y,z")) == 2
    with pytest.raises(ValueError, match="line 1: x is '#DIV/0!'"):
        read_text(tmp_path, "1,#DIV/0!,2.5,3\n2,4.5,5.5,6\n", "id,x,y,z")
