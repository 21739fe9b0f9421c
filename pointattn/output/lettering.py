"""How charts show the names of users' files, classes and hardware."""

from typing import Any

import matplotlib
from matplotlib.font_manager import get_font_names

# Matplotlib's own font has no Chinese, Japanese or Korean. These come with Linux, Windows and macOS.
_WIDE_FONTS = ("Noto Sans CJK JP", "WenQuanYi Micro Hei", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")


def literal_text() -> dict[Any, Any]:
    """Settings for `matplotlib.rc_context` under which a name is drawn as it is written."""
    installed = set(get_font_names())
    fonts = [*matplotlib.rcParams["font.family"], *filter(installed.__contains__, _WIDE_FONTS)]
    return {"text.parse_math": False, "text.usetex": False, "font.family": fonts}
