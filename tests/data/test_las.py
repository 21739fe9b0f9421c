import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.geotiff import GeoKeyEntryStruct
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from pointattn.data import read_cloud
from pointattn.data.units import local_metres
from tests.surveys import make_las, village, write_las

SQUARE = np.array([[0.0, 0, 0], [100, 100, 100]])


@pytest.fixture
def rich_las():
    """Scale 0.0001, the CRS in an extended record, an extra dimension, and every other field filled."""
    las = make_las(*village(count=500))
    las.add_extra_dim(laspy.ExtraBytesParams("amplitude", "f4"))
    las.amplitude = las.gps_time = np.arange(500) / 7
    las.withheld, las.user_data = np.arange(500) % 2, np.arange(500) % 256
    las.vlrs.append(laspy.VLR("surveyor", 7, "notes", b"\x00\xffkept"))
    las.evlrs = VLRList([WktCoordinateSystemVlr(pyproj.CRS(25831).to_wkt())])
    return las


@pytest.mark.parametrize(("source", "target"), [("a.las", "b.laz"), ("a.LAZ", "b.LAS")])
def test_writing_changes_the_classes_alone(tmp_path, rich_las, source, target):
    rich_las.write(tmp_path / source)
    codes = np.arange(500) % 200
    read_cloud(tmp_path / source).write(tmp_path / target, codes)
    written = laspy.read(tmp_path / target)
    rich_las.classification = codes
    assert written.points.array.tobytes() == rich_las.points.array.tobytes()
    assert written.header.are_points_compressed == target.endswith("laz")
    assert (written.header.scales == 0.0001).all()
    assert (written.header.offsets == rich_las.header.offsets).all()
    assert written.evlrs[0].string == rich_las.evlrs[0].string
    assert written.vlrs.get_by_id("surveyor")[0].record_data == b"\x00\xffkept"
    assert list(written.point_format.extra_dimension_names) == ["amplitude"]


def test_flags_that_share_the_class_byte_survive(tmp_path):
    las = make_las(SQUARE, point_format=3)
    las.synthetic, las.withheld = [1, 0], [0, 1]
    las.write(tmp_path / "a.las")
    read_cloud(tmp_path / "a.las").write(tmp_path / "b.las", np.array([31, 2]))
    written = laspy.read(tmp_path / "b.las")
    assert [list(written[name]) for name in ("classification", "synthetic", "withheld")] == [[31, 2], [1, 0], [0, 1]]


def test_a_record_description_outside_ascii_survives(tmp_path, rich_las):
    rich_las.write(tmp_path / "a.las")
    (tmp_path / "a.las").write_bytes((tmp_path / "a.las").read_bytes().replace(b"notes", b"not\xe9s"))
    read_cloud(tmp_path / "a.las").write(tmp_path / "b.las", np.ones(500, int))
    assert b"not\xe9s" in (tmp_path / "b.las").read_bytes()


def test_the_declared_range_of_an_extra_dimension_survives(tmp_path, rich_las):
    rich_las.write(tmp_path / "a.las")
    content = bytearray((tmp_path / "a.las").read_bytes())
    minimum = content.index(b"amplitude") + 60
    content[minimum : minimum + 8] = np.float64(-273).tobytes()
    (tmp_path / "a.las").write_bytes(content)
    read_cloud(tmp_path / "a.las").write(tmp_path / "b.las", np.array(rich_las.classification))
    assert (tmp_path / "b.las").read_bytes() == content


def test_a_copc_index_is_not_copied_stale(tmp_path, rich_las):
    rich_las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    rich_las.write(tmp_path / "a.copc.laz")
    cloud = read_cloud(tmp_path / "a.copc.laz")
    with pytest.raises(ValueError, match="no COPC index"):
        cloud.check_output(tmp_path / "b.copc.laz", 2)
    cloud.write(tmp_path / "b.laz", np.ones(500, int))
    written = laspy.read(tmp_path / "b.laz")
    assert not written.vlrs.get_by_id("copc")
    assert written.header.parse_crs().to_epsg() == 25831


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_file_cut_anywhere_is_refused(tmp_path, rich_las, suffix):
    path = tmp_path / f"a{suffix}"
    rich_las.write(path)
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cannot read .*(cut short|empty)"):
            read_cloud(path)


def test_a_file_cut_between_points_is_refused(tmp_path):
    path = write_las(tmp_path / "a.las", *village(count=100), point_format=0)
    path.write_bytes(path.read_bytes()[: -20 * 30])
    with pytest.raises(ValueError, match="holds 70 of its 100 points"):
        read_cloud(path)


@pytest.mark.parametrize("count", [40_000_000, 4_000_000_000])
def test_an_absurd_point_count_is_refused_before_reading(tmp_path, count):
    content = bytearray(write_las(tmp_path / "a.laz", SQUARE, point_format=0).read_bytes())
    content[107:111] = count.to_bytes(4, "little")
    (tmp_path / "a.laz").write_bytes(content)
    with pytest.raises(ValueError, match=f"declares {count:,} points"):
        read_cloud(tmp_path / "a.laz")


@pytest.mark.parametrize(
    ("epsg", "point_format", "metres"),
    [(25831, 6, [100] * 3), (2263, 6, [30.48] * 3), (2263, 1, [30.48] * 3), ("EPSG:26915+6360", 6, [100, 100, 30.48])],
)
def test_lengths_follow_the_crs(tmp_path, epsg, point_format, metres):
    cloud = read_cloud(write_las(tmp_path / "a.las", SQUARE, epsg=epsg, point_format=point_format))
    assert np.ptp(local_metres(cloud), axis=0) == pytest.approx(metres, rel=1e-5)
    assert np.ptp(local_metres(cloud, "metres"), axis=0) == pytest.approx([100] * 3)


@pytest.mark.parametrize(
    ("keys", "metres"),
    [
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}, [0.3048] * 3),  # a projection of its own is not degrees
        ({1024: 1, 3072: 26918, 4096: 6360}, [1, 1, 0.3048]),
        ({1024: 1, 3072: 2263, 4096: 5703}, [0.3048, 0.3048, 1]),
    ],
)
def test_lengths_follow_the_geotiff_keys(tmp_path, keys, metres):
    las, record = make_las(SQUARE / 10, point_format=1), GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(id=key, count=1, value_offset=value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    las.vlrs.append(record)
    las.write(tmp_path / "a.las")
    assert read_cloud(tmp_path / "a.las").metres_per_unit == pytest.approx(metres, rel=1e-5)


def test_degrees_are_converted_or_questioned(tmp_path):
    xyz = np.array([[10.0, 60, 0], [10.001, 60.001, 20]])
    tagged, bare = (read_cloud(write_las(tmp_path / f"{epsg}.las", xyz, epsg=epsg)) for epsg in (4326, None))
    for metres in (local_metres(tagged), local_metres(bare, "degrees")):
        assert np.ptp(metres, axis=0) == pytest.approx([55.8, 111.4, 20], rel=0.005)
    with pytest.raises(ValueError, match="--units degrees"):
        local_metres(bare)


def test_the_most_compressible_file_is_not_taken_for_a_damaged_one(tmp_path):
    las = laspy.LasData(laspy.LasHeader(point_format=6, version="1.4"))
    las.xyz = np.zeros((500_000, 3))
    las.write(tmp_path / "a.laz")
    assert len(read_cloud(tmp_path / "a.laz")) == 500_000


def test_web_mercator_is_shrunk_and_geocentric_axes_are_refused(tmp_path):
    at_60_north = read_cloud(write_las(tmp_path / "a.las", SQUARE + np.array([0, 8_399_738, 0]), epsg=3857))
    assert at_60_north.metres_per_unit == pytest.approx([0.5, 0.5, 1], rel=1e-3)
    with pytest.raises(ValueError, match="geocentric"):
        local_metres(read_cloud(write_las(tmp_path / "b.las", SQUARE, epsg=4978)))


def test_a_crs_in_latin_1_still_gives_its_units(tmp_path):
    path = write_las(tmp_path / "a.las", SQUARE, epsg=2263)
    path.write_bytes(path.read_bytes().replace(b"Island", b"Isl\xe4nd"))
    assert read_cloud(path).metres_per_unit == pytest.approx([0.3048] * 3, rel=1e-5)


def test_wave_packets_of_several_channels_are_not_compressed(tmp_path):
    las = make_las(SQUARE, point_format=9)
    las.scanner_channel, las.wavepacket_index = [0, 1], [1, 1]
    las.write(tmp_path / "a.las")
    read_cloud(tmp_path / "a.las").check_output(tmp_path / "b.las", 2)
    with pytest.raises(ValueError, match=r"write \.las"):
        read_cloud(tmp_path / "a.las").check_output(tmp_path / "b.laz", 2)
