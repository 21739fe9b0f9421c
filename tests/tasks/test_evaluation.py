import json

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from pointattn import tasks
from pointattn.tasks.charts import draw_confusion
from pointattn.tasks.metrics import instance_iou, make_metrics, summarize
from tests.surveys import village, write_las


def test_scores_are_those_of_the_predicted_labels_on_every_listed_point(tmp_path, run):
    xyz, codes = village(count=2501)
    codes[:300] = 6
    path = write_las(tmp_path / "a.las", xyz, codes)
    scores = tasks.evaluate(run, path, tmp_path / "out")
    true, predicted = np.where(codes == 4, 5, codes)[codes != 1], tasks.predict(run, path)[codes != 1]
    assert scores["count"] == len(true)
    assert scores["overall_accuracy"] == pytest.approx(100 * (true == predicted).mean(), abs=1e-3)
    assert scores["confusion"] == [[((true == a) & (predicted == b)).sum() for b in (2, 5, 6)] for a in (2, 5, 6)]
    assert json.loads((tmp_path / "out" / "scores.json").read_text()) == scores
    assert imread(tmp_path / "out" / "confusion.png").std() > 0.05


def test_scores_by_hand_with_absent_classes(tmp_path):
    metrics = make_metrics(4)
    metrics.update(torch.tensor([0, 0]), torch.tensor([0, 0]))
    metrics.update(torch.tensor([0, 1, 1, 2, 3]), torch.tensor([0, 0, 1, 1, -1]))
    scores = summarize(metrics, ["a", r"$\nonsense$", "predicted only", "neither"])
    assert [row["iou"] for row in scores["classes"].values()] == pytest.approx([75, 100 / 3, 0, None], abs=1e-3)
    means = [scores[name] for name in ("overall_accuracy", "mean_accuracy", "mean_iou", "mean_f1")]
    assert means == pytest.approx([400 / 6, (75 + 50) / 2, (75 + 100 / 3) / 3, (600 / 7 + 50) / 3], abs=1e-3)
    draw_confusion(scores, tmp_path / "names are text.png")


def test_a_part_that_is_rightly_absent_counts_as_found():
    found = instance_iou(np.array([4, 4, 5, 5]), np.array([4, 5, 5, 5]), parts=[4, 5, 6])
    assert found == pytest.approx(100 * (1 / 2 + 2 / 3 + 1) / 3, abs=1e-3)


def test_files_without_listed_codes_are_refused(tmp_path, run):
    with pytest.raises(ValueError, match="nothing to score"):
        tasks.evaluate(run, write_las(tmp_path / "a.las", village()[0]))
