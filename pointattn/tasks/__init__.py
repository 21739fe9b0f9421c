"""Train, evaluate and predict. Needs the `train` extra."""

from pointattn.tasks.evaluation import evaluate
from pointattn.tasks.many_tiles import Summary
from pointattn.tasks.prediction import predict
from pointattn.tasks.run import Run, load_run
from pointattn.tasks.training import train

__all__ = ["Run", "Summary", "evaluate", "load_run", "predict", "train"]
