"""Results as tables, for a terminal and as Markdown."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from pointattn.profiling.results import MET, MISSED, NOT_MEASURED, OK, Measurement, Results, best_rival, rounded
from pointattn.profiling.trial import FORWARD, OURS, STEP, Case, is_ours
from pointattn.profiling.workloads import WORKLOADS

_TEXT_COLUMNS = ("run as", "best rival", "case", "goal", "found", "outcome")
# What a narrow terminal goes without, in this order.
_OPTIONAL_COLUMNS = ("first call ms", "launches", "GB/s", "TFLOP/s", "its error", "forward", "its MB", "error")
_STYLES = {MET: "green", MISSED: "bold red", NOT_MEASURED: "yellow"}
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


def print_results(results: Results, console: Console) -> None:
    for table in _tables(results):
        columns = table.columns
        for optional in _OPTIONAL_COLUMNS:
            if sum(max(len(name), *(len(row[name]) for row in table.rows)) + 2 for name in columns) > console.width:
                columns = [name for name in columns if name != optional]
        shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in columns:
            shown.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", overflow="fold")
        for row in table.rows:
            shown.add_row(*(Text(row[name], _STYLES.get(row[name], "")) for name in columns))
        console.print(Text(f"\n{table.title}", "bold"), shown)
    console.print()
    for line in _footnotes(results):
        console.print(Text(line), soft_wrap=True)


def markdown(results: Results) -> str:
    parts = [f"`{results.command}`, {results.date}"]
    for table in _tables(results):
        columns = table.columns
        alignment = ["---" if name in _TEXT_COLUMNS else "--:" for name in columns]
        cells = [columns, alignment, *([row[name] for name in columns] for row in table.rows)]
        parts += [f"### {table.title}", "\n".join(f"| {' | '.join(line)} |" for line in cells)]
    return "\n\n".join([*parts, *_footnotes(results)]) + "\n"


def _tables(results: Results) -> list[Table]:
    tables: dict[str, list[dict[str, str]]] = {}
    for verdict in results.verdicts:
        row = {"case": verdict.subject, "goal": verdict.goal, "found": verdict.found, "outcome": verdict.outcome}
        tables.setdefault(verdict.group, []).append(row)
    contests = {} if results.verdicts else results.contests()
    for (case, mode), contest in contests.items():
        trained = [each.contender for each in contests.get((case, STEP), [])]
        for ours in contest:
            if is_ours(ours.contender) and (mode == STEP or ours.contender not in trained):
                title = f"{title_of(case)}, {case.series.label}: {'forward + backward' if mode == STEP else mode}"
                forward = contests.get((case, FORWARD), []) if mode == STEP else []
                tables.setdefault(title, []).append(_row(ours, contest, forward))
    return [Table(title, sorted(rows, key=lambda row: row.get("run as", ""))) for title, rows in tables.items()]


def _row(ours: Measurement, contest: list[Measurement], forward: list[Measurement]) -> dict[str, str]:
    rival = best_rival(contest)
    losers = [each.status for each in contest if not is_ours(each.contender)]
    return {
        "N": f"{ours.case.points:,}",
        "run as": ours.contender.removeprefix(OURS).lstrip("-"),
        "ms": _time(ours),
        "error": _error(ours),
        "MB": _megabytes(ours),
        "best rival": rival.contender if rival else "".join(losers[:1]),
        "its ms": _time(rival) if rival else "",
        "its error": _error(rival) if rival else "",
        "its MB": _megabytes(rival) if rival else "",
        "speed-up": _speedup(ours.contender, contest),
        "forward": _speedup(ours.contender, forward),
        "TFLOP/s": rounded(ours.tflop_per_s),
        "GB/s": rounded(ours.gb_per_s),
        "launches": rounded(ours.launches),
        "first call ms": rounded(ours.first_call_ms),
    }


def _footnotes(results: Results) -> Iterator[str]:
    if results.verdicts:
        counts = Counter(verdict.outcome for verdict in results.verdicts)
        yield f"Targets: {', '.join(f'{counts[outcome]} {outcome}' for outcome in (MET, MISSED, NOT_MEASURED))}."
    else:
        yield "Speed-up is the best rival's time over ours, and forward is the same for the forward pass alone."
    troubles = {
        (each.case.workload, each.contender, each.status): each
        for each in reversed(results.measurements)
        if each.status != OK or each.note
    }
    for each in list(reversed(troubles.values()))[:_MOST_NOTES]:
        yield f"{each.case.workload} {each.case.label}, {each.contender}: {each.status} ({each.note})"
    if len(troubles) > _MOST_NOTES:
        yield f"The JSON and CSV files hold {len(troubles) - _MOST_NOTES} more such notes."
    if results.ceilings:
        reached = (name.replace(" ", f" {rounded(value)} ", 1) for name, value in results.ceilings.items())
        yield f"Measured ceilings: {', '.join(reached)}."
    if results.interrupted:
        yield "The run was interrupted."
    yield f"{results.provenance}."


def _speedup(contender: str, contest: list[Measurement]) -> str:
    ours_ms = next((each.median_ms for each in contest if each.contender == contender), None)
    rival = best_rival(contest)
    return f"{rival.median_ms / ours_ms:.2f}x" if rival and rival.median_ms and ours_ms else ""


def _time(measurement: Measurement) -> str:
    median, low, high = measurement.median_ms, measurement.low_ms, measurement.high_ms
    if not (median and low and high):
        return measurement.status
    return f"{rounded(median)} ±{(high - low) / 2 / median:.0%}"


def _error(measurement: Measurement) -> str:
    return "" if measurement.error is None else f"{measurement.error:.0e}".replace("0e+00", "0")


def _megabytes(measurement: Measurement) -> str:
    return rounded(measurement.peak_bytes and measurement.peak_bytes / 1e6)
