"""The lengths of a LAS file's units, from its coordinate reference system (CRS)."""

from contextlib import suppress

import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr
from pyproj.exceptions import CRSError

from pointattn.data.las_file import Record
from pointattn.data.units import FOOT, degree_lengths, within_degrees

WKT_RECORD, GEO_KEY_RECORD = (b"LASF_Projection", 2112), (b"LASF_Projection", 34735)
# GeoTIFF keys, and the EPSG codes of their units.
MODEL_TYPE_KEY, HORIZONTAL_UNIT_KEY, VERTICAL_CRS_KEY, VERTICAL_UNIT_KEY = 1024, 3076, 4096, 4099
PROJECTED_MODEL = 1
UNIT_LENGTHS = {9001: 1.0, 9002: FOOT, 9003: 1200 / 3937}
EARTH_RADIUS = 6_378_137


def read_units(records: list[Record], xyz: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """The metres per unit along each axis, if the records give them, and whether the axes are geocentric."""
    geo_keys = GeoKeyDirectoryVlr()
    for record in records:
        if record[:2] == GEO_KEY_RECORD:
            with suppress(ValueError):  # a record too short to hold a key says nothing
                geo_keys.parse_record_data(record.content)
    crs = _read_crs(records, geo_keys)
    return _metres_per_unit(geo_keys, crs, xyz), bool(crs and crs.is_geocentric)


def _read_crs(records: list[Record], geo_keys: GeoKeyDirectoryVlr) -> pyproj.CRS | None:
    for record in records:
        if record[:2] == WKT_RECORD:
            with suppress(CRSError):
                return pyproj.CRS.from_wkt(record.content.decode(errors="replace").strip("\0"))
    with suppress(CRSError):
        return geo_keys.parse_crs()
    return None


def _metres_per_unit(geo_keys: GeoKeyDirectoryVlr, crs: pyproj.CRS | None, xyz: np.ndarray) -> np.ndarray | None:
    keys = {key.id: key.value_offset for key in geo_keys.geo_keys}
    axes = list(crs.axis_info) if crs else []
    with suppress(KeyError, CRSError):
        axes += pyproj.CRS.from_epsg(keys[VERTICAL_CRS_KEY]).axis_info
    horizontal = UNIT_LENGTHS.get(keys.get(HORIZONTAL_UNIT_KEY, 0))
    vertical = UNIT_LENGTHS.get(keys.get(VERTICAL_UNIT_KEY, 0))
    vertical = vertical or next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), None)
    if crs and "pseudo-mercator" in crs.name.lower() and len(xyz):  # web tiles are stretched away from the equator
        horizontal, vertical = 1 / np.cosh(np.median(xyz[:, 1]) / EARTH_RADIUS), vertical or 1
    elif crs and not crs.is_geographic:
        horizontal = horizontal or axes[0].unit_conversion_factor
    # For a projection without an EPSG code, laspy reports the geographic system beneath it.
    elif crs and keys.get(MODEL_TYPE_KEY) != PROJECTED_MODEL and within_degrees(xyz):
        return degree_lengths(xyz) * (1, 1, vertical or 1)
    return np.array([horizontal, horizontal, vertical or horizontal]) if horizontal else None
