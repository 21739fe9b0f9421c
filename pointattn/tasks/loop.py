"""The Lightning side of training. Each of its epochs is a round of steps, then validation and a checkpoint."""

import io
import logging
import math
import os
import pickle
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import pandas as pd
import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from pointattn.data.classes import UNLABELLED
from pointattn.data.scene_samples import Sample, SceneSamples
from pointattn.data.shape_samples import ShapeSamples
from pointattn.output.files import atomic_path
from pointattn.tasks.allocator import reusing_memory
from pointattn.tasks.charts import draw_curves
from pointattn.tasks.inference import classify
from pointattn.tasks.launch import Launch
from pointattn.tasks.metrics import make_metrics, summarize
from pointattn.tasks.recipes import Recipe, make_optimizer
from pointattn.tasks.run import CHECKPOINT, CONFIG, CURVES, HISTORY, PREPARED_TILES, RunConfig, uses_bfloat16

ROUNDS, MIN_ROUND_STEPS, MAX_ROUND_STEPS = 12, 10, 1000
MAX_WORKERS = 12
LIGHTNING_LOGGERS = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
LABEL_SMOOTHING = {"classification": 0.2, "part_segmentation": 0.0, "segmentation": 0.0}


class Learner(lightning.LightningModule):
    """Trains a network on a series of samples, and writes the checkpoint, history and curves to the folder `out`."""

    def __init__(
        self, network: torch.nn.Module, samples: SceneSamples | ShapeSamples, config: RunConfig, plan: Recipe, out: Path
    ) -> None:
        super().__init__()
        self.network, self.samples, self.config, self.plan, self.out = network, samples, config, plan, out
        self.steps: int = config.training["steps"]
        self.round_steps = min(max(math.ceil(self.steps / ROUNDS), MIN_ROUND_STEPS), MAX_ROUND_STEPS)
        self.validation_batches = samples.validation_batches(plan.batch_size)
        self.training_loss = MeanMetric(nan_strategy="disable")
        self.validation_loss = MeanMetric(nan_strategy="disable")
        self.metrics = make_metrics(len(config.classes))
        self.history: list[dict[str, float]] = []

    def setup(self, stage: str) -> None:
        _hush_lightning()  # again, because a spawned process starts afresh
        # Rank 0 has written this file by now. Listing the folder, unlike asking for the file, bypasses an NFS cache.
        is_shared = any(path.name == CONFIG for path in self.out.glob("*"))
        if not is_shared:  # rank 0 cannot clean up this machine's folder
            shutil.rmtree(self.out / PREPARED_TILES, ignore_errors=True)
        if not self.trainer.strategy.reduce_boolean_decision(is_shared):
            raise ValueError(f"{self.out} must be one folder that all machines share, but one of them has its own")

    def configure_optimizers(self) -> Any:
        optimizer, schedule = make_optimizer(self.network, self.plan, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        world, per_step = self.trainer.world_size, self.plan.batch_size * self.trainer.world_size
        start, stop = self.global_step, min(self.global_step + self.round_steps, self.steps)
        on_gpu = self.device.type == "cuda"
        # Spawned workers would each import PyTorch again, in every round.
        forks = on_gpu and sys.platform == "linux"
        workers = max(0, min(MAX_WORKERS, len(os.sched_getaffinity(0)) // self.trainer.num_devices - 1)) if forks else 0
        return DataLoader(
            self.samples,  # type: ignore[arg-type]
            self.plan.batch_size,
            sampler=range(start * per_step + self.global_rank, stop * per_step, world),
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            pin_memory=on_gpu,
        )

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation_batches, batch_size=None)  # type: ignore[arg-type]

    def on_train_batch_start(self, batch: Sample, batch_index: int) -> None:
        # Dropout and sampling then draw the same numbers whether or not the run was resumed.
        if batch_index == 0:
            torch.manual_seed(hash((self.config.training["seed"], self.global_step, self.global_rank)))
        for module in self.network.modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                # Its statistics follow the weights while those move fast, and later average over more batches.
                module.momentum = max(10 / (10 + self.global_step), 0.02)
                module.train(self.global_step < (1 - self.plan.frozen_share) * self.steps)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if self.plan.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.plan.max_gradient_norm)

    def training_step(self, batch: Sample, batch_index: int) -> Tensor:
        loss = self._loss(classify(self.network, self.config, batch), batch["labels"])
        self.training_loss.update(loss.detach())
        return loss

    def validation_step(self, batch: Sample, batch_index: int) -> None:
        logits = classify(self.network, self.config, batch)
        self.validation_loss.update(self._loss(logits, batch["labels"]), (batch["labels"] != UNLABELLED).sum())
        self.metrics.update(logits.argmax(-1).flatten(), batch["labels"].flatten())

    def on_train_epoch_end(self) -> None:
        row = {"step": self.global_step, "training_loss": float(self.training_loss.compute())}
        if not math.isfinite(row["training_loss"]):
            raise RuntimeError(f"the loss became {row['training_loss']} by step {row['step']}: lower the learning rate")
        line = f"step {row['step']:,} of {self.steps:,}: loss {row['training_loss']:.3f}"
        if self.validation_loss.update_called:
            scores = summarize(self.metrics, list(self.config.classes))
            row["validation_loss"] = float(self.validation_loss.compute())
            row |= {"validation_oa": scores["overall_accuracy"], "validation_miou": scores["mean_iou"]}
            line += f", validation OA {row['validation_oa']:.1f}, mIoU {row['validation_miou']:.1f}"
        for metric in (self.training_loss, self.validation_loss, self.metrics):
            metric.reset()
        self.history.append(row)
        self.trainer.save_checkpoint(self.out / CHECKPOINT, weights_only=False)
        if self.trainer.is_global_zero:
            history = pd.DataFrame(self.history)
            with atomic_path(self.out / HISTORY) as path:
                history.to_csv(path, index=False, float_format="%.5g")
            draw_curves(history, self.out / CURVES)
            self.print(line, file=sys.stderr)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        if self.trainer.is_global_zero:
            print(f"Resuming at step {checkpoint['global_step']:,}.", file=sys.stderr)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        total = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2),
            labels.flatten(),
            ignore_index=UNLABELLED,
            reduction="sum",
            label_smoothing=LABEL_SMOOTHING[self.config.task],
        )
        return total / (labels != UNLABELLED).sum().clamp(min=1)  # a batch may have no labelled point


class _SafeCheckpoints(TorchCheckpointIO):
    """Saves atomically. Lightning's own class moves a file from the system's temporary folder, which may not be."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # in memory first, because torch hides the cause of a failed write
        torch.save(checkpoint, buffer)
        with atomic_path(path) as partial:
            partial.write_bytes(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged or not a checkpoint: delete it to train from the start") from error


def fit(
    network: torch.nn.Module,
    samples: SceneSamples | ShapeSamples,
    config: RunConfig,
    plan: Recipe,
    out: Path,
    device: torch.device,
    launch: Launch,
) -> None:
    """Train `network` in place, from the checkpoint in `out` if there is one."""
    learner = Learner(network, samples, config, plan, out)
    devices, first = config.training["devices"] // launch.nodes, device.index or 0
    with _undisturbed(), reusing_memory():
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=list(range(first, first + devices)) if device.type == "cuda" else devices,
            num_nodes=launch.nodes,
            # Without a launcher, plain "ddp" would run the caller's whole script again in each process.
            strategy="ddp" if launch.launcher else "ddp_spawn" if devices > 1 else "auto",
            precision="bf16-mixed" if uses_bfloat16(device) else "32-true",
            plugins=[_SafeCheckpoints(), _cluster_environment(launch)],
            max_epochs=math.ceil(learner.steps / learner.round_steps),
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=sys.stdout.isatty(),
            default_root_dir=out,
        )
        try:
            trainer.fit(learner, ckpt_path=out / CHECKPOINT if (out / CHECKPOINT).exists() else None)
        except SystemExit as stop:  # what Lightning makes of Ctrl-C and SIGTERM, the latter with status 0
            raise KeyboardInterrupt("repeat the command to resume from the last checkpoint") from stop
        except torch.multiprocessing.ProcessRaisedException as error:  # its message is a whole traceback
            raise RuntimeError(f"a training process failed: {str(error).strip().splitlines()[-1]}") from error


def _cluster_environment(launch: Launch) -> ClusterEnvironment:
    if launch.launcher == "srun":
        return SLURMEnvironment(auto_requeue=False)  # its requeueing would save and look for checkpoints of its own
    return TorchElasticEnvironment() if launch.launcher else LightningEnvironment()


def _hush_lightning() -> None:
    """Lightning's warnings are about Trainer settings, which our users cannot change."""
    for logger in LIGHTNING_LOGGERS:
        logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Silence Lightning for the block. Afterwards restore the Ctrl-C handler, which Lightning disables on Ctrl-C."""
    levels, on_interrupt = {logger: logger.level for logger in LIGHTNING_LOGGERS}, signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings():
            _hush_lightning()
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
