"""The run folder: what training leaves, and all that evaluation and prediction need."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Ge, Interval
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from pointattn import models
from pointattn.backend import choose_device
from pointattn.data.blocks import MIN_POINTS
from pointattn.data.classes import Classes, parse_classes
from pointattn.data.formats import PathLike
from pointattn.data.scene import FIELD_COLUMNS, feature_count
from pointattn.models.config import Task
from pointattn.output.files import atomic_path
from pointattn.validation import validated

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CHECKPOINT, HISTORY, CURVES = FILES = (
    "config.json",
    "model.safetensors",
    "checkpoint.pt",
    "history.csv",
    "curves.png",
)
PREPARED_TILES = "pointattn-prepared-tiles"
SHIPPED_RUNS = {"airborne": Path(__file__).parents[1] / "runs" / "airborne"}


@dataclass(frozen=True)
class RunConfig:
    """The content of config.json.

    Attributes:
        task: "segmentation" for scenes, or "classification" or "part_segmentation" for shapes.
        network: the network's configuration, for `models.from_dict`.
        classes: the classes in the order of the network's outputs, each with its codes in the files.
        fields: the optional inputs that the network takes.
        points: the number of points in a block or a shape.
        training: the recipe and a checksum of the data. A run resumes only if they are unchanged.
        density: for scenes, the points per square metre to which denser files are thinned.
        category_parts: for part segmentation, the parts of each category.
    """

    task: Task
    network: dict[str, Any]
    classes: Classes
    fields: list[str]
    points: Annotated[int, Ge(MIN_POINTS)]
    training: dict[str, Any]
    density: Annotated[float, Interval(ge=0, lt=1e9)] = 0.0
    category_parts: list[list[Annotated[int, Ge(0)]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Check that the fields agree with each other. Their annotations check each one alone."""
        parse_classes(self.classes)
        if self.task == "segmentation" and not (self.density and set(self.fields) <= FIELD_COLUMNS.keys()):
            raise ValueError(f"a run for scenes needs a density above 0, and fields among {', '.join(FIELD_COLUMNS)}")
        inputs = feature_count(self.fields) if self.task == "segmentation" else 3 + 3 * len(self.fields)
        for name, needed in {"task": self.task, "num_classes": len(self.classes), "in_features": inputs}.items():
            if (found := self.network.get(name)) != needed:
                raise ValueError(f"network.{name} is {found}, but the run's task, classes and fields need {needed}")
        if any(part >= len(self.classes) for parts in self.category_parts for part in parts):
            raise ValueError(f"category_parts must be below the number of classes, {len(self.classes)}")

    def save(self, folder: Path) -> None:
        """Write config.json into a run folder."""
        write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **asdict(self)})

    @staticmethod
    def load(folder: Path) -> "RunConfig":
        """Read a run folder's config.json. A damaged one raises a ValueError that names the wrong field."""
        path = folder / CONFIG
        if not path.is_file():
            raise ValueError(
                f"{folder} is not a run folder: it has no {CONFIG}. "
                f"Give the --out of pointattn train, or the name {' or '.join(SHIPPED_RUNS)}"
            )
        try:
            content = dict(json.loads(path.read_bytes()))
            if (version := content.pop("format_version", None)) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}, and this pointattn reads {FORMAT_VERSION}")
            return validated(RunConfig, content)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Run:
    """A trained network and the description of its inputs. Any function that takes a run folder also takes this.

    Attributes:
        folder: the run folder.
        config: the content of its config.json.
        network: the trained network, in evaluation mode.
        device: the device that holds the network.
    """

    folder: Path
    config: RunConfig
    network: torch.nn.Module
    device: torch.device

    def __fspath__(self) -> str:
        return str(self.folder)


def find_run(run: PathLike) -> Path:
    """The folder that a path or the name of a shipped run stands for. A user's own run of that name comes first."""
    folder = Path(run)
    return folder if (folder / CONFIG).exists() else SHIPPED_RUNS.get(str(folder), folder)


def load_run(folder: PathLike, device: str = "auto") -> Run:
    """Load a finished run. It reads JSON and safetensors, and runs no pickle.

    Args:
        folder: a run folder, or "airborne" for the run that ships with pointattn.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    folder, target = find_run(folder), choose_device(device)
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
