"""spconv's containers, which tell layers that take a sparse tensor from those that take its features."""

from collections import OrderedDict
from typing import Any

from torch import nn

from pointattn.compat.spconv.pytorch.core import SparseConvTensor
from pointattn.compat.unsupported import missing_names

__getattr__ = missing_names("spconv.pytorch.modules")


class SparseModule(nn.Module):
    """The base of the layers that take a whole `SparseConvTensor`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: nn.Module) -> bool:
    """Whether a layer takes a whole `SparseConvTensor`, and not just its features."""
    return isinstance(module, SparseModule)


class SparseSequential(SparseModule):
    """Runs layers in order. Ordinary ones, such as `torch.nn.ReLU`, are applied to the features.

    Args:
        layers: the layers, or one `OrderedDict` of them.
        named: further layers, by name.
    """

    def __init__(self, *layers: Any, **named: nn.Module) -> None:
        super().__init__()
        is_named = len(layers) == 1 and isinstance(layers[0], OrderedDict)
        for name, layer in [*(layers[0].items() if is_named else enumerate(layers)), *named.items()]:
            if str(name) in self._modules:
                raise ValueError(f"two layers have the name {name!r}")
            self.add_module(str(name), layer)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Appends a layer, which by default is named after its position."""
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"a layer already has the name {name!r}")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def forward(self, input: Any) -> Any:
        """Takes and returns a `SparseConvTensor`, unless a layer turns it into something else."""
        layer: Any
        for layer in self._modules.values():
            if is_spconv_module(layer) or not isinstance(input, SparseConvTensor):
                input = layer(input)
            else:
                input = input.replace_feature(layer(input.features))
        return input
