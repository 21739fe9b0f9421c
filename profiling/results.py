"""What a run found, and its JSON and CSV files."""

import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval

from pointattn.output.files import atomic_path
from pointattn.profiling.machine import FALLBACK, FULL_PRECISION
from pointattn.profiling.trial import OURS, Case, Count, Trial, is_ours
from pointattn.validation import validated

FORMAT = "pointattn-profile"
FORMAT_VERSION = 2
MAX_FILE_BYTES = 64 * 2**20

Figure = Annotated[float, Interval(ge=0, lt=1e100)]  # a chart's axis must be able to reach past it

OK = "ok"
OUT_OF_MEMORY = "out of memory"
TIMED_OUT = "timed out"
FAILED = "failed"
NOT_RUN = "not run"

MET = "met"
MISSED = "missed"
NOT_MEASURED = "not measured"
TOO_NOISY = "too noisy"

# A time is not trusted if a thread waited for a core for a larger share of it, or if its quartiles lie further apart.
MOST_WAITING = 0.15
_MOST_SPREAD = 0.25


@dataclass
class Measurement:
    """The outcome of one trial. docs/profiling.md defines the fields."""

    case: Case
    contender: str
    mode: str
    status: str = OK
    median_ms: Figure | None = None
    low_ms: Figure | None = None
    high_ms: Figure | None = None
    calls: Count | None = None
    waiting: Figure | None = None
    first_call_ms: Figure | None = None
    peak_bytes: Count | None = None
    input_bytes: Count | None = None
    result_bytes: Count | None = None
    error: Figure | None = None
    tflop_per_s: Figure | None = None
    gb_per_s: Figure | None = None
    launches: Count | None = None
    recompiled: Count | None = None
    note: str = ""

    @property
    def trial(self) -> Trial:
        return Trial(self.case, self.contender, self.mode)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        return ((self.high_ms or 0) - (self.low_ms or 0)) / 2 / (self.median_ms or 1)


@dataclass
class Verdict:
    """How one target came out. Where the goal is a speed-up, `speedup_goal` is the `value` to reach."""

    group: str
    subject: str
    goal: str
    outcome: str
    value: Figure | None = None
    speedup_goal: Figure | None = None
    found: str = ""


@dataclass
class Results:
    command: str
    date: str
    machine: dict[str, str]
    cloud: str
    interrupted: bool = False
    ceilings: dict[str, Figure] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def on_cpu(self) -> bool:
        return self.machine["device"] == "cpu"

    @property
    def provenance(self) -> str:
        """One line that says what the figures are figures of."""
        names = [name for name in (OURS, "torch", "numba", "triton", "cuda") if name in self.machine]
        parts = [self.machine["hardware"], ", ".join(f"{name} {self.machine[name]}" for name in names)]
        if (precision := self.machine.get("matmul", FULL_PRECISION)) != FULL_PRECISION:
            parts.append(f"float32 products in {precision}")
        if "backend" in self.machine:
            parts.append(f"on {self.machine['backend']}")
        return "; ".join(parts)

    def contests(self) -> dict[tuple[Case, str], list[Measurement]]:
        """The measurements by case and mode, in the order in which they were made."""
        grouped: dict[tuple[Case, str], list[Measurement]] = {}
        for measurement in self.measurements:
            grouped.setdefault((measurement.case, measurement.mode), []).append(measurement)
        return grouped


def best_rival(measurements: Iterable[Measurement]) -> Measurement | None:
    """The fastest of those that are not ours."""
    rivals = [each for each in measurements if not is_ours(each.contender) and each.median_ms]
    return min(rivals, key=lambda each: each.median_ms or 0, default=None)


def too_noisy(ours: Measurement, rivals: Sequence[Measurement]) -> bool:
    """Whether the ratio of the fastest rival's time to ours says more about the machine than about either."""
    # Any rival that had to wait for a core might otherwise have been the fastest.
    has_waited = any((each.waiting or 0) > MOST_WAITING for each in (ours, *rivals))
    fastest = min((each for each in rivals if each.median_ms), key=lambda each: each.median_ms or 0, default=ours)
    return has_waited or max(ours.spread, fastest.spread) > _MOST_SPREAD


def rounded(value: float | None) -> str:
    """About three digits, for reading."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}" if value >= 0.1 else f"{value:.2g}"


def write_json(results: Results, path: Path) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(results)}
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(results: Results, path: Path) -> None:
    """A row for each measurement."""
    common = {"hardware": results.machine["hardware"], "format_version": FORMAT_VERSION}
    columns = [column.name for column in (*fields(Case), *fields(Measurement)) if column.name != "case"]
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*columns, *common])
        writer.writeheader()
        for measurement in results.measurements:
            row = asdict(measurement)
            writer.writerow({name: _inert(value) for name, value in (row.pop("case") | row | common).items()})


def read_json(path: Path) -> Results:
    """Results as `write_json` stored them. Anything else raises a ValueError that says what is wrong."""
    with path.open("rb") as file:
        stored = file.read(MAX_FILE_BYTES + 1)
    foreign = f"{path} is not a results.json from pointattn profile"
    if len(stored) > MAX_FILE_BYTES:
        raise ValueError(f"{foreign}: it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        content = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{foreign}: it is not JSON, or is cut short ({error})") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise ValueError(f'{foreign}: it lacks "format": "{FORMAT}"')
    if (version := content.pop("format_version", None)) not in (1, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}, and this pointattn reads 1 to {FORMAT_VERSION}")
    try:
        results = validated(Results, content)
        if not results.measurements:
            raise ValueError("it holds no measurements")
        if any(each.case.points == 0 for each in results.measurements):
            raise ValueError("points cannot be 0")
        if version == 1 and results.on_cpu:  # that release had no CPU kernels
            results.machine["backend"] = FALLBACK
        _ = results.provenance  # it needs the device and the hardware
    except (KeyError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}") from error
    return results


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from reading text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
