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


def test_version_1_is_read_and_survives_being_written_as_version_2(tmp_path):
    results = read_json(VERSION_1)
    assert [(each.case.points, each.contender, each.status) for each in results.measurements] == [
        (1024, "pointattn", "ok"),
        (1024, "eager", "ok"),
        (8192, "pointattn", "ok"),
        (8192, "eager", "out of memory"),
    ]
    write_json(results, tmp_path / "again.json")
    assert read_json(tmp_path / "again.json") == results
    wanted = json.loads(VERSION_1.read_text()) | {"format_version": 2}
    wanted["machine"]["backend"] = "the PyTorch fallback"
    wanted["measurements"] = [each | {"waiting": None} for each in wanted["measurements"]]
    assert json.loads((tmp_path / "again.json").read_text()) == wanted
    assert results.provenance.endswith("on the PyTorch fallback")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: text[:900], "cut short"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[1]", "lacks"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 3'), "version 3"),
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
    assert (rows[3]["note"], rows[3]["points"], rows[3]["format_version"]) == ("'=1+1", "1024", "2")


def test_the_table_gives_the_ratio_to_the_best_rival():
    text = tables.markdown(results_of(*contest()))
    assert "| 1,024 | 2 ±10% | 3e-07 | 1 | flex | 5 ±10% | 3e-07 | 4 | 2.50x |" in text
    assert "| point | 1,024 | 2 | 2.50x | 75% | flex |" in text


def printed(results):
    console = Console(width=200, record=True)
    tables.print_results(results, console)
    return console.export_text().splitlines()


def sweep_of(workload):
    return [
        each for points in range(1024, 9000, 1024) for each in contest(replace(CASE, workload=workload, points=points))
    ]


def test_the_summary_has_a_row_for_each_operator_within_80_columns():
    measurements = [*sweep_of("point"), *sweep_of("point-bias-module")]
    measurements[0].median_ms = 10.0
    lines = printed(results_of(*measurements))
    assert max(map(len, lines)) <= 80
    assert [" ".join(line.split()) for line in lines if "8,192" in line or "1,024" in line] == [
        "point 8,192 2 2.50x 0.50x 75% flex",
        "point-bias-module 8,192 2 2.50x 2.50x 75% flex",
    ]


@pytest.mark.parametrize(
    ("index", "change", "is_noisy"),
    [
        (0, {"waiting": 0.4}, True),
        (1, {"waiting": 0.4}, True),
        (0, {"waiting": 0.1}, False),
        (2, {"high_ms": 9.0}, True),
        (1, {"high_ms": 90.0}, False),
    ],
)
def test_a_noisy_contest_has_no_ratio(index, change, is_noisy):
    measurements = contest()
    measurements[index] = replace(measurements[index], **change)
    results = results_of(*measurements)
    for text in ("\n".join(printed(results)), tables.markdown(results)):
        assert ("too noisy to judge 1 of 1 cases" in text) == ("2.50x" not in text) == is_noisy
        assert ("75%" not in text) == is_noisy
    drawn = [text.get_text() for text in charts._overview(results).axes[0].texts]
    assert ("too noisy" if is_noisy else "2.5x over flex") in drawn
    target = goals.Target("Step", Trial(CASE), goals.faster(2), (Trial(CASE, "eager"), Trial(CASE, "flex")))
    assert goals.judge([target], results)[0].outcome == ("not measured" if is_noisy else "met")


def test_the_summary_says_which_rivals_were_absent():
    results = results_of(*contest(replace(CASE, workload="knn"))[:2])
    results.machine |= {"fpsample": "not installed", "pykdtree": "not installed", "matmul": "tf32"}
    text = "\n".join(printed(results))
    assert "the fastest uncompiled rival" in text
    assert "pip install pykdtree\n" in text
    assert "float32 products in tf32" in text
    assert "the fastest rival" in "\n".join(printed(results_of(*contest())))


def test_the_overview_draws_the_summarys_figures():
    name, figure = next(charts._figures(results_of(*sweep_of("point"), *sweep_of("offset"))))
    speed, memory = figure.axes
    assert name == "overview"
    assert [bar.get_x() + bar.get_width() for bar in speed.patches] == [2.5, 2.5]
    assert [bar.get_width() for bar in memory.patches] == [0.75, 0.75]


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
