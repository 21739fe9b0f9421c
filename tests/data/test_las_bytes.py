"""A LAS file's header and records come through as bytes, however odd they are."""

import io
import re
import struct

import laspy
import lazrs
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from laspy.vlrs.vlrlist import VLRList

from pointattn.data import read_cloud
from tests.surveys import make_las, village

XYZ, CODES = village(count=300)
TRAILER = b"Processed by Vendor Tool 3.1, (c) 2009 Vendor Inc."
NEW_CODES = np.arange(300) % 31


def las_bytes(codes=CODES, *, xyz=XYZ, point_format=6, records=(), extended=(), extra=(), compress=False):
    las = make_las(xyz, codes, point_format)
    for name in extra:
        las.add_extra_dim(laspy.ExtraBytesParams(name, "u2"))
        las[name] = np.arange(len(xyz))
    las.vlrs.extend(laspy.VLR(*record) for record in records)
    if extended:
        las.evlrs = VLRList(laspy.VLR(*record) for record in extended)
    stream = io.BytesIO()
    las.write(stream, do_compress=compress)
    return stream.getvalue()


def patched(content, position, form, *values):
    content = bytearray(content)
    struct.pack_into(form, content, position, *values)
    return bytes(content)


def points_start(content):
    return struct.unpack_from("<I", content, 96)[0]


def read_bytes(folder, content):
    (folder / "a.las").write_bytes(content)
    return read_cloud(folder / "a.las")


def with_record(codes, owner, number, content):
    """laspy would rewrite a record that it knows, so the record gets its name only afterwards."""
    head = struct.pack("<16sH", b"placeholder", 1)
    plain = las_bytes(codes, records=[("placeholder", 1, "D" * 31, content)])
    return plain.replace(head, struct.pack("<16sH", owner, number)).replace(b"D" * 31 + b"\0", b"D" * 32)


def with_gap(codes):
    content = las_bytes(codes, point_format=1)
    start = points_start(content)
    return patched(content[:start] + b"\xdd\xcc" + content[start:], 96, "<I", start + 2)


def with_waveforms(codes):
    content = patched(las_bytes(codes, point_format=9, extended=[("LASF_Spec", 65535, "", b"echo" * 99)]), 6, "<H", 2)
    return patched(content, 227, "<Q", struct.unpack_from("<Q", content, 235)[0])


ODD_FILES = {
    "class lookup": lambda codes: with_record(codes, b"LASF_Spec", 0, "\x03veg_<0.5m é".encode().ljust(4096, b"\0")),
    "padded geokeys": lambda codes: with_record(
        codes, b"LASF_Projection", 34735, struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 25832) + bytes(21)
    ),
    "empty geokeys": lambda codes: with_record(codes, b"LASF_Projection", 34735, b""),
    "full-width owner": lambda codes: with_record(codes, b"U" * 16, 1, b"abc"),
    "utf-8 owner": lambda codes: with_record(codes, "vendör".encode(), 1, b"abc"),
    "latin-1 owner": lambda codes: with_record(codes, b"vend\xf6r", 1, b"abc"),
    "full-width software": lambda codes: patched(las_bytes(codes), 58, "32s", b"\xe9" * 32),
    "no date": lambda codes: patched(las_bytes(codes), 90, "<I", 0),
    "legacy count": lambda codes: patched(las_bytes(codes), 107, "<II", 300, 300),
    "legacy count alone": lambda codes: patched(patched(las_bytes(codes), 107, "<I", 300), 247, "<Q", 0),
    "loose bounds": lambda codes: patched(las_bytes(codes), 179, "<d", 1e9),
    "too many records declared": lambda codes: patched(las_bytes(codes), 100, "<I", 3),
    "extra name twice": lambda codes: las_bytes(codes, extra=["amp1", "amp2"]).replace(b"amp2", b"amp1"),
    "extra intensity": lambda codes: las_bytes(codes, extra=["intensitx"]).replace(b"intensitx", b"intensity"),
    "version 1.0": lambda codes: patched(with_gap(codes), 25, "B", 0),
    "waveforms": with_waveforms,
    "trailer": lambda codes: las_bytes(codes, point_format=1) + TRAILER,
    "trailer as long as two points": lambda codes: las_bytes(codes) + TRAILER.ljust(60),
}


@pytest.mark.parametrize("make", ODD_FILES.values(), ids=ODD_FILES)
def test_a_copy_differs_in_its_classes_alone_even_by_way_of_laz(tmp_path, make):
    cloud = read_bytes(tmp_path, make(CODES))
    np.testing.assert_allclose(cloud.xyz, XYZ, rtol=0, atol=1e-6)
    assert (cloud.fields["intensity"] == make_las(XYZ).intensity).all()
    cloud.write(tmp_path / "b.las", NEW_CODES)
    cloud.write(tmp_path / "b.laz", CODES)
    read_cloud(tmp_path / "b.laz").write(tmp_path / "c.las", NEW_CODES)
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "c.las").read_bytes() == make(NEW_CODES)


def test_the_waveforms_are_found_again_in_a_compressed_copy(tmp_path):
    read_bytes(tmp_path, with_waveforms(CODES)).write(tmp_path / "b.laz", CODES)
    start = laspy.read(tmp_path / "b.laz").header.start_of_waveform_data_packet_record
    assert (tmp_path / "b.laz").read_bytes()[start + 60 :] == b"echo" * 99


def test_zeros_behind_the_points_are_padding(tmp_path):
    read_bytes(tmp_path, las_bytes() + bytes(500)).write(tmp_path / "b.las", NEW_CODES)
    assert (tmp_path / "b.las").read_bytes() == las_bytes(NEW_CODES) + bytes(500)


def in_chunks(content, size):
    """The same LAZ file in chunks of `size` points or, without a size, as the single stream of LASzip 1."""
    start, at = points_start(content), content.index(b"laszip encoded") + 52
    head = patched(content[:start], at + 12, "<I", size or 50_000)
    stream = io.BytesIO(head)
    stream.seek(start)
    compressor = lazrs.LasZipCompressor(stream, lazrs.LazVlr(head[at:]))
    compressor.compress_many(laspy.read(io.BytesIO(content)).points.array.tobytes())
    compressor.done()
    if size:
        return stream.getvalue()
    (table,) = struct.unpack_from("<q", stream.getvalue(), start)
    return patched(patched(head, at, "<H", 1), at + 12, "<I", 2**32 - 1) + stream.getvalue()[start + 8 : table]


@given(
    st.integers(1, 300),
    st.floats(0, 1),
    st.sampled_from([(1, "plain"), (6, "plain"), (6, "records"), (3, 100), (3, None), (6, 100)]),
)
@example(101, 1, (3, 100))
@example(300, 0.999, (3, 100))
@example(300, 0, (3, None))
@example(200, 0.5, (6, 100))
@example(300, 0.999, (6, "records"))
def test_a_header_that_counts_too_few_is_refused_with_both_counts(tmp_path_factory, held, share, kind):
    (point_format, storage), declared = kind, int(share * held)
    options = {"xyz": XYZ[:held], "point_format": point_format}
    if isinstance(storage, str):
        content = las_bytes(None, extended=[("notes", 1, "", b"x" * 99)] * (storage == "records"), **options)
    else:
        content = in_chunks(las_bytes(None, compress=True, **options), storage)
    folder = tmp_path_factory.mktemp("count")
    np.testing.assert_allclose(read_bytes(folder, content).xyz, XYZ[:held], rtol=0, atol=1e-6)
    if declared < held:
        with pytest.raises(ValueError, match=f"counts {declared} points, but it holds {held}:"):
            read_bytes(folder, patched(content, *((247, "<Q") if point_format == 6 else (107, "<I")), declared))


@pytest.mark.parametrize("size", [100, None])
def test_a_trailer_behind_compressed_points_is_kept(tmp_path, size):
    content = in_chunks(las_bytes(point_format=1, compress=True), size) + TRAILER
    read_bytes(tmp_path, content).write(tmp_path / "b.las", NEW_CODES)
    assert (tmp_path / "b.las").read_bytes() == las_bytes(NEW_CODES, point_format=1) + TRAILER


@pytest.mark.parametrize(("trailer", "held"), [(b"", "300:"), (bytes(99), "300:"), (TRAILER, "more,")])
@pytest.mark.parametrize("declared", [0, 1, 299])
def test_points_beyond_stale_bounds_are_no_trailer(tmp_path, declared, trailer, held):
    content = las_bytes(point_format=1)
    content = patched(content, 179, "48s", las_bytes(None, xyz=XYZ[:1], point_format=1)[179:227])
    with pytest.raises(ValueError, match=f"counts {declared} points, but it holds {held}"):
        read_bytes(tmp_path, patched(content, 107, "<I", declared) + trailer)


def grid_laz(return_number, count=10_000, width=200):
    """So regular that its last byte holds many points."""
    las = laspy.LasData(laspy.LasHeader(point_format=1, version="1.2"))
    las.xyz = np.stack([np.arange(count) % width, np.arange(count) // width, np.zeros(count)], axis=1) / 2
    las.return_number = np.full(count, return_number)
    stream = io.BytesIO()
    las.write(stream, do_compress=True)
    return stream.getvalue()


@pytest.mark.parametrize("error", [-1000, -20, -5, -1, 1, 5])
def test_the_counts_by_return_give_the_true_count_of_a_compressed_grid(tmp_path, caplog, error):
    assert len(read_bytes(tmp_path, grid_laz(1))) == 10_000
    assert not caplog.text
    with pytest.raises(ValueError, match=r"holds 10,000\b"):
        read_bytes(tmp_path, patched(grid_laz(1), 107, "<I", 10_000 + error))


@pytest.mark.parametrize("width", [200, 10_000])
@pytest.mark.parametrize("missing", [1, 2, 5, 20, 1000])
def test_a_compressed_grid_without_returns_loses_no_point_in_silence(tmp_path, caplog, width, missing):
    content = grid_laz(0, width=width)
    assert len(read_bytes(tmp_path, content)) == 10_000
    assert not caplog.text
    try:
        read_bytes(tmp_path, patched(content, 107, "<I", 10_000 - missing))
        message = caplog.text
    except ValueError as error:
        message = str(error)
    # In a single row, the bounds show that the last point is missing.
    assert re.search("but it holds (more,|10,000:)" + "|may hold a few more" * (width == 200), message)


def test_an_unchunked_file_is_written_so_that_laspy_reads_it(tmp_path):
    read_bytes(tmp_path, in_chunks(las_bytes(point_format=1, compress=True), None)).write(tmp_path / "b.laz", NEW_CODES)
    assert laspy.read(tmp_path / "b.laz").points.array.tobytes() == make_las(XYZ, NEW_CODES, 1).points.array.tobytes()


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (0, 9, "LAZ compressor 9"),
        (38, 9, "lazrs cannot read"),
        (36, 7, "header gives a point"),
        (12, 0, "0 of its 300"),
    ],
)
def test_a_compression_that_cannot_be_read_is_named_without_a_panic(tmp_path, capfd, offset, value, cause):
    content = las_bytes(point_format=1, compress=True)
    with pytest.raises(ValueError, match=cause):
        read_bytes(tmp_path, patched(content, content.index(b"laszip encoded") + 52 + offset, "<H", value))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_and_noise_classes_are_marked_unless_their_code_is_learnt(tmp_path, point_format):
    las = make_las(XYZ[:6], [2, 7, 18, 12, 2, 7], point_format)
    las.withheld = [0, 0, 0, 0, 1, 1]
    las.write(tmp_path / "a.las")
    cloud = read_cloud(tmp_path / "a.las")
    assert cloud.marked_noise().tolist() == [0, 1, 1, 0, 1, 1]
    assert cloud.marked_noise([2, 7]).tolist() == [0, 0, 1, 0, 1, 1]
