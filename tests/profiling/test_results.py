import csv
import json
from dataclasses import replace

import pytest
from rich.console import Console

from pointattn.profiling import charts, goals, tables
from pointattn.profiling.results import read_json, write_csv, write_json
from pointattn.profiling.trial import Case, Trial
from tests.profiling.samples import VERSION_1, measured, results_of

CASE = Case("point", 2, heads=1, points=1024, width=16)


def contest(case=CASE):
    def timed(contender, ms, megabytes):
        spread = {"low_ms": 0.9 * ms, "high_ms": 1.1 * ms}
        return measured(Trial(case, contender), median_ms=ms, **spread, peak_bytes=megabytes * 10**6, error=3e-7)

    return [timed("pointattn", 2.0, 1), timed("eager", 9.0, 50), timed("flex", 5.0, 4)]


def test_version_1_is_read_and_written_unchanged(tmp_path):
    results = read_json(VERSION_1)
    assert [(each.case.points, each.contender, each.status) for each in results.measurements] == [
        (1024, "pointattn", "ok"),
        (1024, "eager", "ok"),
        (8192, "pointattn", "ok"),
        (8192, "eager", "out of memory"),
    ]
    write_json(results, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: text[:900], "cut short"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[1]", "lacks"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
        (lambda text: text.replace('"hardware"', '"gear"'), "'hardware' is missing"),
        (lambda text: text.replace('"points": 1024', '"points": "many"'), "points cannot be 'many'"),
        (lambda text: text.replace('"points": 1024', '"points": 0'), "points cannot be 0"),
        (lambda text: text.replace('"points": 1024', f'"points": {10**400}'), "points cannot be 1000"),
        (lambda text: json.dumps(json.loads(text) | {"measurements": []}), "no measurements"),
        (lambda text: text.replace('"median_ms": null', '"median_ms": NaN'), "median_ms cannot be nan"),
        (lambda text: text.replace('"measurements": [', '"measurements": [3, '), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, change, cause):
    (tmp_path / "bad.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=cause):
        read_json(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert read_json(tmp_path / "saved.json") == read_json(VERSION_1)


def test_the_csv_has_a_row_for_each_trial_and_no_formula(tmp_path):
    write_csv(results_of(*contest(), measured(Trial(CASE), status="failed", note="=1+1")), tmp_path / "results.csv")
    with open(tmp_path / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["median_ms"] for row in rows] == ["2.0", "9.0", "5.0", ""]
    assert (rows[3]["note"], rows[3]["points"], rows[3]["format_version"]) == ("'=1+1", "1024", "1")


def test_the_table_gives_the_ratio_to_the_best_rival():
    text = tables.markdown(results_of(*contest()))
    assert "| 1,024 | 2 ±10% | 3e-07 | 1 | flex | 5 ±10% | 3e-07 | 4 | 2.50x |" in text
    assert "CPU figures" in text


def test_a_narrow_terminal_keeps_the_ratio_and_whole_lines():
    console = Console(width=60, record=True)
    tables.print_results(results_of(*contest()), console)
    assert "1,024 2 ±10% 3e-07 1 flex 5 ±10% 2.50x" in [
        " ".join(line.split()) for line in console.export_text().split("\n")
    ]


def test_charts_are_log_log_and_mark_what_did_not_fit():
    ((name, figure),) = charts._figures(read_json(VERSION_1))
    assert name == "point-float32"
    for axes, quantity, unit in zip(figure.axes, ("median_ms", "peak_bytes"), (1, 1e6), strict=True):
        ours, eager, mark = axes.lines
        wanted = [getattr(each, quantity) / unit for each in read_json(VERSION_1).measurements[:3]]
        assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
        assert [ours.get_ydata()[0], *eager.get_ydata(), ours.get_ydata()[1]] == wanted
        assert (mark.get_marker(), *mark.get_xdata()) == ("X", 8192)


def test_text_from_a_file_stays_text_and_inside_the_folder(tmp_path):
    strange = replace(CASE, workload=r"../$\nosuch{$")
    nothing_ran = measured(Trial(replace(CASE, workload="wca")), status="failed")
    results = replace(results_of(*contest(strange), nothing_ran), cloud=r"$\frac{$.laz")
    paths = charts.draw(results, tmp_path / "charts")
    assert sorted(paths) == sorted((tmp_path / "charts").iterdir())
    assert [path.name for path in paths] == ["overview.png", "-nosuch--float32.png", "wca-float32.png"]


def test_targets_have_a_table_and_a_chart_that_survive_storage(tmp_path):
    results = results_of(*contest())
    rivals = (Trial(CASE, "eager"), Trial(CASE, "flex"))
    results.verdicts = goals.judge([goals.Target("Step", Trial(CASE), goals.faster(3), rivals)], results)
    write_json(results, tmp_path / "results.json")
    stored = read_json(tmp_path / "results.json")
    row = "| point 2x1x1024x16 float32 | speed >= 3x | 2.50x flex (ours 2 ms, error 3e-07) | missed |"
    assert row in tables.markdown(stored)
    assert charts.draw(stored, tmp_path) == [tmp_path / "targets-step.png"]
