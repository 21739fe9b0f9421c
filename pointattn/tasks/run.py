"""The run folder: what training leaves, and all that evaluation and prediction need."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from pointattn import models
from pointattn.backend import choose_device
from pointattn.data.classes import Classes
from pointattn.data.formats import PathLike
from pointattn.output.files import atomic_path

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CHECKPOINT, HISTORY, CURVES = FILES = (
    "config.json",
    "model.safetensors",
    "checkpoint.pt",
    "history.csv",
    "curves.png",
)


@dataclass(frozen=True)
class RunConfig:
    """The content of config.json.

    Attributes:
        network: for `models.from_dict`.
        classes: in the order of the network's outputs, each with its codes in the files.
        fields: the optional inputs that the network takes.
        points: in a block or a shape.
        training: the recipe and a checksum of the data. A run resumes only if they are unchanged.
        density: for scenes, the points per square metre to which denser files are thinned.
        category_parts: for part segmentation, the parts of each category.
    """

    task: str
    network: dict[str, Any]
    classes: Classes
    fields: list[str]
    points: int
    training: dict[str, Any]
    density: float = 0.0
    category_parts: list[list[int]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **asdict(self)})

    @staticmethod
    def load(folder: Path) -> "RunConfig":
        path = folder / CONFIG
        if not path.is_file():
            raise ValueError(f"{folder} is not a run folder: it has no {CONFIG}. Give the --out of pointattn train")
        try:
            content = dict(json.loads(path.read_bytes()))
            if (version := content.pop("format_version", None)) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}, and this pointattn reads {FORMAT_VERSION}")
            return RunConfig(**content)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Run:
    """A trained network, in evaluation mode, and how to feed it."""

    folder: Path
    config: RunConfig
    network: torch.nn.Module
    device: torch.device

    def __fspath__(self) -> str:
        """A run may stand for its folder."""
        return str(self.folder)


def load_run(folder: PathLike, device: str = "auto") -> Run:
    """Load a finished run. It reads JSON and safetensors, and runs no pickle."""
    folder, target = Path(folder), choose_device(device)
    config = RunConfig.load(folder)
    if not (folder / WEIGHTS).is_file():
        raise ValueError(f"{folder} has no {WEIGHTS}: its training has not finished. Repeat the command to resume it")
    network = models.from_dict(config.network)
    try:
        network.load_state_dict(load_file(folder / WEIGHTS))
    except SafetensorError as error:
        raise ValueError(f"cannot read {folder / WEIGHTS}: it is damaged or cut short ({error})") from error
    except RuntimeError as error:
        raise ValueError(f"{folder / WEIGHTS} holds another network than {CONFIG} describes") from error
    return Run(folder, config, network.to(target).eval(), target)


def save_weights(network: torch.nn.Module, folder: Path) -> None:
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in network.state_dict().items()}
    with atomic_path(folder / WEIGHTS) as path:
        path.write_bytes(save(weights))


def write_json(target: Path, content: dict[str, Any]) -> None:
    with atomic_path(target) as path:
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def uses_bfloat16(device: torch.device) -> bool:
    """Mixed precision is for GPUs that have bfloat16. Most CPUs emulate it slowly."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
