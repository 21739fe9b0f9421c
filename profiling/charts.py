"""Results as PNG charts."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from pointattn.output.files import atomic_path
from pointattn.output.lettering import literal_text
from pointattn.profiling import summary
from pointattn.profiling.results import (
    FAILED,
    MET,
    MISSED,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    TOO_NOISY,
    Measurement,
    Results,
    Verdict,
)
from pointattn.profiling.tables import percent, title_of, variant_of
from pointattn.profiling.trial import FORWARD, OURS, STEP, Case, is_ours

_BLUE, _RED, _GREY = "#0b62c4", "#d1495b", "#6b7280"
# By the first word of a contender's name. Contenders that share it differ in their dashes and markers.
_COLOURS = {OURS: _BLUE, "eager": _GREY, "compile": "#e69f00", "sdpa": "#009e73", "flex": "#cc79a7"}
_VARIANTS = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]
_MODES = {FORWARD: "forward", STEP: "forward + backward"}
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


def draw(results: Results, folder: Path) -> list[Path]:
    """A chart for each group of targets, or else an overview and one for each sweep over N. Returns their paths."""
    paths = []
    with matplotlib.rc_context(_STYLE | literal_text()):
        for name, figure in _figures(results):
            lines = results.provenance, f"Coordinates: {results.cloud}. {results.date}"
            figure.supxlabel("\n".join(textwrap.fill(line, 160) for line in lines), fontsize=8, color=_GREY)
            paths.append(folder / f"{re.sub(r'[^A-Za-z0-9-]+', '-', name)}.png")
            with atomic_path(paths[-1]) as partial:
                figure.savefig(partial, dpi=130)
    return paths


def _figures(results: Results) -> Iterator[tuple[str, Figure]]:
    if results.verdicts:
        ratios = [verdict for verdict in results.verdicts if verdict.speedup_goal and verdict.value]
        for group in dict.fromkeys(verdict.group for verdict in ratios):
            yield f"targets-{group.lower()}", _targets(group, [each for each in ratios if each.group == group])
        return
    sweeps: dict[Case, list[Measurement]] = {}
    for measurement in results.measurements:
        if measurement.mode in _MODES:
            sweeps.setdefault(measurement.case.series, []).append(measurement)
    if len(sweeps) > 1 and (overview := _overview(results)):
        yield "overview", overview
    for series, measurements in sweeps.items():
        yield f"{series.workload}-{series.dtype}{'-packed' * series.packed}", _sweep(series, measurements)


def _sweep(series: Case, measurements: list[Measurement]) -> Figure:
    modes = [mode for mode in _MODES if any(each.mode == mode for each in measurements)]
    figure = Figure(figsize=(10, 1.9 + 2.9 * len(modes)), layout="constrained")
    figure.suptitle(f"{title_of(series)}\n{_sizes(series)}", x=0.01, ha="left", fontsize=12)
    styles = _styles([each.contender for each in measurements])
    sizes = sorted({each.case.points for each in measurements})
    ticks = sizes[:: 1 + len(sizes) // 8]
    stops = dict.fromkeys(each.status for each in measurements if each.status != OK)
    rows = figure.subplots(len(modes), 2, squeeze=False, sharex=True)
    for mode, (time_axes, memory_axes) in zip(modes, rows, strict=True):
        for place, (contender, style) in enumerate(styles.items()):
            line = [each for each in measurements if (each.contender, each.mode) == (contender, mode)]
            _plot_line(time_axes, memory_axes, sorted(line, key=lambda each: each.case.points), style, place)
        for axes, title in ((time_axes, "Latency (ms)"), (memory_axes, "Peak memory (MB)")):
            axes.set(title=f"{title}, {_MODES[mode]}", xscale="log", yscale="log")
            axes.set_xticks(ticks, [_count(size) for size in ticks])
            axes.set_xlim(sizes[0] / 1.2, sizes[-1] * 1.2)
            axes.xaxis.set_minor_locator(NullLocator())
            has_data = any(line.get_transform() is axes.transData for line in axes.lines)
            bottom, top = axes.get_ylim() if has_data else (1, 10)
            bottom = min(bottom, top / 10)  # less than a decade would magnify noise
            axes.set_ylim(bottom, top * (top / bottom) ** (0.1 if stops else 0))  # with room for their marks
            _plain_log_ticks(axes.yaxis, "")
            axes.grid()
    for axes in rows[-1]:
        axes.set_xlabel("N, points in a cloud")
    handles = [Line2D([], [], label=contender, **style) for contender, style in styles.items()]
    handles += [Line2D([], [], label=status, color="black", **_stop_style(status)) for status in stops]
    figure.legend(handles=handles, loc="outside right center")
    return figure


def _plot_line(time_axes: Axes, memory_axes: Axes, line: list[Measurement], style: dict[str, Any], place: int) -> None:
    timed = [(each.case.points, each.median_ms, each.low_ms or 0, each.high_ms or 0) for each in line if each.median_ms]
    if timed:
        points, medians, lows, highs = zip(*timed, strict=True)
        time_axes.plot(points, medians, **style)
        time_axes.fill_between(points, lows, highs, color=style["color"], alpha=0.18, linewidth=0)
    if weighed := [(each.case.points, each.peak_bytes / 1e6) for each in line if each.peak_bytes]:
        memory_axes.plot(*zip(*weighed, strict=True), **style)
    for axes in (time_axes, memory_axes):  # what did not run is marked along the top edge, side by side
        for each in line:
            if each.status != OK:
                options = {"color": style["color"], "transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(each.case.points * 1.04 ** (place - 1), 0.97, **options, **_stop_style(each.status))


def _overview(results: Results) -> Figure | None:
    """The summary's rows: speed-up and memory saved at the largest N."""
    rows = [row for row in map(summary.headline, summary.sweeps(results)) if row.speedup or row.noisy]
    if not rows:
        return None
    figure = Figure(figsize=(10.5, 1.7 + 0.46 * len(rows)), layout="constrained")
    kind = "a CPU" if results.on_cpu else "a GPU"
    figure.suptitle(f"{summary.title(results)}, on {kind}", x=0.01, ha="left", fontsize=14, weight="bold")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2), gridspec_kw={"wspace": 0.06})
    ratios = [row.speedup or 1 for row in rows]
    texts = [
        f"{row.speedup:.1f}x over {row.rival.contender}" if row.speedup and row.rival else TOO_NOISY for row in rows
    ]
    _bars(speed, [""] * len(rows), ratios, texts, [_BLUE if ratio >= 1 else _RED for ratio in ratios])
    speed.set_title("Speed-up, forward + backward (searches: forward)")
    for place, row in enumerate(rows):
        case, saved = row.ours.case, row.memory_saved
        title = ", ".join(filter(None, (title_of(case), variant_of(row.ours))))
        beside: dict[str, Any] = {"xy": (0, place), "xycoords": speed.get_yaxis_transform(), "ha": "right"}
        speed.annotate(title, xytext=(-6, 1), textcoords="offset points", **beside)
        detail = f"{case.points:,} points, {_sizes(case, least=2)}"
        speed.annotate(detail, xytext=(-6, -10), textcoords="offset points", fontsize=8, color=_GREY, **beside)
        length = max(saved or 0, 0)
        memory.barh(place, length, height=0.6, color=_BLUE)
        text = "not known" if saved is None else percent(saved)
        colour = _GREY if saved is None else "black"
        options: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": 9, "color": colour}
        memory.annotate(text, (length, place), xytext=(5, 0), **options)
    memory.set(title="Peak memory saved", xlim=(0, 1.25), xticks=(0, 0.5, 1), xticklabels=("0%", "50%", "100%"))
    memory.tick_params(axis="y", length=0)
    memory.grid(axis="x")
    return figure


def _targets(group: str, verdicts: list[Verdict]) -> Figure:
    figure = Figure(figsize=(10, 1.4 + 0.26 * len(verdicts)), layout="constrained")
    figure.suptitle(f"{group}: the best rival's time over ours", x=0.01, ha="left", fontsize=12)
    axes = figure.subplots()
    colours = {MET: _BLUE, MISSED: _RED}
    _bars(
        axes,
        [verdict.subject for verdict in verdicts],
        [verdict.value or 1 for verdict in verdicts],
        [verdict.found.partition(" (")[0] for verdict in verdicts],
        [colours.get(verdict.outcome, _GREY) for verdict in verdicts],
        [verdict.speedup_goal or 1 for verdict in verdicts],
    )
    handles = [Line2D([], [], color=colour, linewidth=7, label=outcome) for outcome, colour in colours.items()]
    handles.append(Line2D([], [], color="black", marker="|", markersize=11, linestyle="", label="goal"))
    figure.legend(handles=handles, loc="outside upper right", ncols=3)
    return figure


def _bars(
    axes: Axes,
    labels: Sequence[str],
    ratios: Sequence[float],
    texts: Sequence[str],
    colours: Sequence[str],
    goals: Sequence[float] = (),
) -> None:
    """Ratios as bars that start at 1, on a logarithmic axis."""
    rows = range(len(labels))
    axes.barh(rows, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    axes.plot(goals, rows[: len(goals)], "|", color="black", markersize=11, markeredgewidth=1.5)
    ends = [max(1, ratios[row], *goals[row : row + 1]) for row in rows]
    for row, end, text in zip(rows, ends, texts, strict=True):
        axes.annotate(text, (end, row), xytext=(5, 0), textcoords="offset points", va="center", fontsize=9)
    low = min(1, *ratios, *goals) / 1.15
    axes.set(xscale="log", xlim=(low, max(ends) * max(max(ends) / low, 2) ** 0.45), ylim=(len(labels) - 0.4, -0.6))
    axes.set_yticks(rows, labels, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    _plain_log_ticks(axes.xaxis, "x")
    axes.grid(axis="x")


def _plain_log_ticks(axis: Any, unit: str) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{unit}"))
    axis.set_minor_locator(NullLocator())


def _styles(contenders: list[str]) -> dict[str, dict[str, Any]]:
    styles: dict[str, dict[str, Any]] = {}
    for contender in dict.fromkeys(contenders):
        colour = _COLOURS.get(contender.partition("-")[0], _RED)
        dashes, marker = _VARIANTS[sum(style["color"] == colour for style in styles.values()) % len(_VARIANTS)]
        weight = {"linewidth": 2.4, "zorder": 3} if is_ours(contender) else {"linewidth": 1.4}
        styles[contender] = {"color": colour, "linestyle": dashes, "marker": marker, "markersize": 4.5, **weight}
    return styles


def _stop_style(status: str) -> dict[str, Any]:
    return {
        "marker": {OUT_OF_MEMORY: "X", TIMED_OUT: "^", FAILED: "v"}.get(status, "_"),
        "markersize": 8,
        "linestyle": "",
    }


def _count(points: int) -> str:
    """In full, or as 16K for 16,384."""
    for unit, suffix in ((2**20, "M"), (2**10, "K")):
        if points % unit == 0:
            return f"{points // unit}{suffix}"
    return f"{points:,}"


def _sizes(case: Case, least: int = 1) -> str:
    named = {
        "batch": case.batch,
        "heads": case.heads,
        "queries": case.queries,
        "width": case.width,
        "k": case.neighbors,
    }
    sizes = [f"{name} {size:,}" for name, size in named.items() if size >= least]
    return ", ".join([*sizes, case.dtype, *["packed"] * case.packed])
