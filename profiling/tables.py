"""Results as tables: a summary for the terminal, and everything as Markdown."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from pointattn.profiling import summary
from pointattn.profiling.machine import NOT_INSTALLED
from pointattn.profiling.results import MET, MISSED, NOT_MEASURED, NOT_RUN, OK, TOO_NOISY, Measurement, Results, rounded
from pointattn.profiling.summary import Row
from pointattn.profiling.trial import FORWARD, OURS, STEP, Case, is_ours
from pointattn.profiling.workloads import WORKLOADS
from pointattn.profiling.workloads.geometry import STRONGEST_ON_CPU

_TEXT_COLUMNS = ("operator", "run as", "best rival", "case", "goal", "found", "outcome")
_STYLES = {MET: "green", MISSED: "bold red", NOT_MEASURED: "yellow", TOO_NOISY: "yellow"}
_SUMMARY_WIDTH = 80
_MOST_ROWS = 12  # for a summary that lists every N
_MOST_NOTES = 12


class Table(NamedTuple):
    title: str
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        """Those that are not empty."""
        return [name for name in self.rows[0] if any(row[name] for row in self.rows)]


def title_of(case: Case) -> str:
    return WORKLOADS[case.workload].title if case.workload in WORKLOADS else case.workload


def variant_of(measurement: Measurement) -> str:
    """Such as "compile" for "pointattn-compile"."""
    return measurement.contender.removeprefix(OURS).lstrip("-")


def print_results(results: Results, console: Console) -> None:
    """The targets if there are any, or else the summary."""
    width = None if results.verdicts else _SUMMARY_WIDTH
    for table in _targets(results) or _summary(results):
        columns = table.columns
        shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in columns:
            shown.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", overflow="fold")
        for row in table.rows:
            shown.add_row(*(Text(row[name], _STYLES.get(row[name], "")) for name in columns))
        console.print(Text(f"\n{table.title}", "bold"), shown, width=width)
    console.print()
    for line in _footnotes(results):
        console.print(Text(line), width=width)


def markdown(results: Results) -> str:
    parts = [f"`{results.command}`, {results.date}"]
    for table in _targets(results) or [*_summary(results), *_sweeps(results)]:
        columns = table.columns
        alignment = ["---" if name in _TEXT_COLUMNS else "--:" for name in columns]
        cells = [columns, alignment, *([row[name] for name in columns] for row in table.rows)]
        parts += [f"### {table.title}", "\n".join(f"| {' | '.join(line)} |" for line in cells)]
    if results.ceilings:
        reached = (name.replace(" ", f" {rounded(value)} ", 1) for name, value in results.ceilings.items())
        parts.append(f"Measured ceilings: {', '.join(reached)}.")
    return "\n\n".join([*parts, *_footnotes(results)]) + "\n"


def _targets(results: Results) -> list[Table]:
    groups: dict[str, list[dict[str, str]]] = {}
    for verdict in results.verdicts:
        row = {"case": verdict.subject, "goal": verdict.goal, "found": verdict.found, "outcome": verdict.outcome}
        groups.setdefault(verdict.group, []).append(row)
    return [Table(*group) for group in groups.items()]


def _summary(results: Results) -> list[Table]:
    sweeps = summary.sweeps(results)
    if sum(map(len, sweeps)) <= _MOST_ROWS:
        sweeps = [[row] for sweep in sweeps for row in sweep]
    is_mixed = len({sweep[0].ours.case.dtype for sweep in sweeps}) > 1
    rows = []
    for sweep in sweeps:
        row, ratios = summary.headline(sweep), [each.speedup for each in sweep if each.speedup]
        case = row.ours.case
        rows.append(
            {
                "operator": " ".join(filter(None, (case.workload, variant_of(row.ours), case.dtype * is_mixed))),
                "N": f"{case.points:,}",
                "ms": rounded(row.ours.median_ms) or row.ours.status,
                "speed-up": _speedup(row),
                "worst N": f"{min(ratios):.2f}x" if len(ratios) > 1 else "",
                "memory saved": "" if row.memory_saved is None else percent(row.memory_saved),
                "best rival": row.rival.contender if row.rival and not row.noisy else "",
            }
        )
    return [Table(summary.title(results), rows)] if rows else []


def percent(saved: float) -> str:
    """Whole per cent, and never 100 for less than everything."""
    return f"{min(round(100 * saved), 99)}%"


def _sweeps(results: Results) -> list[Table]:
    tables: dict[str, list[dict[str, str]]] = {}
    contests = results.contests()
    for row in (row for sweep in summary.sweeps(results) for row in sweep):
        case, mode = row.ours.case, row.ours.mode
        title = f"{title_of(case)}, {case.series.label}: {'forward + backward' if mode == STEP else mode}"
        forward = contests.get((case, FORWARD), []) if mode == STEP else []
        tables.setdefault(title, []).append(_details(row, contests[case, mode], forward))
    return [Table(*table) for table in tables.items()]


def _details(row: Row, contest: list[Measurement], forward: list[Measurement]) -> dict[str, str]:
    ours, rival = row.ours, row.rival
    losers = [each.status for each in contest if not is_ours(each.contender)]
    alone = [_speedup(summary.row_of(each, forward)) for each in forward if each.contender == ours.contender]
    return {
        "N": f"{ours.case.points:,}",
        "run as": variant_of(ours),
        "ms": _time(ours),
        "error": _error(ours),
        "MB": _megabytes(ours),
        "best rival": rival.contender if rival else "".join(losers[:1]),
        "its ms": _time(rival) if rival else "",
        "its error": _error(rival) if rival else "",
        "its MB": _megabytes(rival) if rival else "",
        "speed-up": _speedup(row),
        "forward": "".join(alone),
        "TFLOP/s": rounded(ours.tflop_per_s),
        "GB/s": rounded(ours.gb_per_s),
        "launches": rounded(ours.launches),
        "first call ms": rounded(ours.first_call_ms),
    }


def _footnotes(results: Results) -> Iterator[str]:
    if results.verdicts:
        counts = Counter(verdict.outcome for verdict in results.verdicts)
        yield f"Targets: {', '.join(f'{counts[outcome]} {outcome}' for outcome in (MET, MISSED, NOT_MEASURED))}."
        noisy = [verdict.found == TOO_NOISY for verdict in results.verdicts]
    else:
        yield "Speed-up is the rival's time over ours, with the backward pass if there is one."
        noisy = [row.noisy for sweep in summary.sweeps(results) for row in sweep if row.ours.median_ms]
    if any(noisy):
        advice = "Close other programs, or try fewer --threads."
        yield f"The machine was too noisy to judge {sum(noisy)} of {len(noisy)} cases, which have no ratio. {advice}"
    workloads = {each.case.workload for each in results.measurements}
    wanted = [rival for name, rival in STRONGEST_ON_CPU.items() if name in workloads or results.verdicts]
    if absent := [rival for rival in wanted if results.machine.get(rival) == NOT_INSTALLED]:
        yield f"For the strongest rivals in sampling and search: pip install {' '.join(absent)}"
    yield from _troubles(results)
    if results.interrupted:
        yield "The run was interrupted."
    yield f"{results.provenance}."


def _troubles(results: Results) -> Iterator[str]:
    if skipped := sum(each.status == NOT_RUN for each in results.measurements):
        yield f"Time ran out before {skipped} of {len(results.measurements)} trials; --minutes sets a longer limit."
    troubles = {
        (each.case.workload, each.contender, each.status): each
        for each in reversed(results.measurements)
        if each.status != NOT_RUN and (each.status != OK or each.note)
    }
    for each in list(reversed(troubles.values()))[:_MOST_NOTES]:
        yield f"{each.case.workload} {each.case.label}, {each.contender}: {each.status} ({each.note})"
    if len(troubles) > _MOST_NOTES:
        yield f"The JSON and CSV files hold {len(troubles) - _MOST_NOTES} more such notes."


def _speedup(row: Row) -> str:
    return f"{row.speedup:.2f}x" if row.speedup else TOO_NOISY if row.noisy else ""


def _time(measurement: Measurement) -> str:
    median = measurement.median_ms
    return f"{rounded(median)} ±{measurement.spread:.0%}" if median else measurement.status


def _error(measurement: Measurement) -> str:
    return "" if measurement.error is None else f"{measurement.error:.0e}".replace("0e+00", "0")


def _megabytes(measurement: Measurement) -> str:
    return rounded(measurement.peak_bytes and measurement.peak_bytes / 1e6)
