"""The scores that point-cloud papers report, in per cent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torchmetrics import MetricCollection, classification

from pointattn.data.classes import UNLABELLED


def make_metrics(classes: int) -> MetricCollection:
    shared: dict[str, Any] = {"num_classes": classes, "ignore_index": UNLABELLED, "validate_args": False}
    return MetricCollection(
        {
            "accuracy": classification.MulticlassRecall(average=None, **shared),
            "iou": classification.MulticlassJaccardIndex(average=None, **shared),
            "f1": classification.MulticlassF1Score(average=None, **shared),
            "confusion": classification.MulticlassConfusionMatrix(**shared),
        },
        compute_groups=False,  # it would group them by whether their first batch leaves equal states
    )


def summarize(metrics: MetricCollection, names: Sequence[str]) -> dict[str, Any]:
    """Means leave out a class that neither occurs nor is predicted; mean accuracy, any that does not occur."""
    results = {name: value.cpu().numpy() for name, value in metrics.compute().items()}
    confusion = results["confusion"]
    true, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
    defined = {"accuracy": true > 0, "iou": true + predicted > 0, "f1": true + predicted > 0}
    return {
        "count": int(true.sum()),
        "overall_accuracy": _percent(confusion.trace() / true.sum()),
        **{f"mean_{score}": _percent(results[score][where].mean()) for score, where in defined.items()},
        "classes": {
            name: {
                "count": int(true[label]),
                **{score: _percent(results[score][label]) if defined[score][label] else None for score in defined},
            }
            for label, name in enumerate(names)
        },
        "confusion": confusion.tolist(),
    }


def instance_iou(predicted: np.ndarray, true: np.ndarray, parts: Sequence[int]) -> float:
    """One shape's mean IoU over its category's parts. As is usual, a part that is rightly absent scores 100."""
    is_predicted, is_true = (labels[:, None] == np.array(parts) for labels in (predicted, true))
    union = (is_predicted | is_true).sum(axis=0)
    return _percent(np.where(union, (is_predicted & is_true).sum(axis=0) / np.maximum(union, 1), 1).mean())


def _percent(share: float) -> float:
    return round(100 * float(share), 4)
