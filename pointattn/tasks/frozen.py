"""A faster copy of a trained network, for labelling on a CPU.

The networks are narrow, so in evaluation they spend more time on the passes over memory between their products than on
the products. Here each BatchNorm is folded into the weights before it, and each layer is one call of a fused kernel.
The copy takes dense float32 clouds and has no gradients. Its logits differ from the network's only by rounding.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.backend import current_backend, resolve_backend
from pointattn.models.stem import Stem
from pointattn.nn import LinearNormReLU, SupertokenUpsampling
from pointattn.nn.blocks.layers import PointBatchNorm


@torch.no_grad()
def freeze(network: nn.Module) -> nn.Module:
    """The faster copy, or the network itself where the CPU kernels would not run."""
    weight = next(network.parameters())
    if not weight.is_cpu or resolve_backend(current_backend(), weight.device, weight.dtype)[0] != "numba":
        return network
    return _replace(copy.deepcopy(network))


def _replace(module: nn.Module) -> nn.Module:
    if type(module) in _FROZEN:
        return _FROZEN[type(module)](module)
    for name, child in module.named_children():
        setattr(module, name, _replace(child))
    return module


class _Layer:
    """`[x, more] @ cat(matrices)`, then a BatchNorm and a ReLU if there is a `norm`.

    Attributes:
        scale: what the norm multiplies by. Whatever is added to the product must be multiplied by it first.
    """

    def __init__(self, matrices: list[Tensor], norm: PointBatchNorm | None = None, is_padded: bool = False) -> None:
        from pointattn.kernels.cpu import layer

        matrix = torch.cat(matrices)
        self.scale, shift = _affine(norm) if norm else (torch.ones_like(matrix[0]), torch.zeros_like(matrix[0]))
        padding = (0, -len(shift) % layer.LANES)
        parts = (nn.functional.pad(part, padding).contiguous() for part in (matrix * self.scale, shift, self.scale))
        self._kernel, self._weights, self._is_rectified = layer, layer.Weights(*parts), norm is not None
        self._width = len(shift) + is_padded * padding[1]

    def __call__(
        self,
        x: Tensor,
        more: Tensor | None = None,
        added: Tensor | None = None,
        pooled: Tensor | None = None,
        neighbors: Tensor | None = None,
    ) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self._width))
        added = None if added is None else added.expand_as(out).contiguous()
        more, added, pooled = (None if each is None else each.flatten(0, -2) for each in (more, added, pooled))
        call = self._weights, x.flatten(0, -2), more, added, pooled, neighbors, self._is_rectified, out.flatten(0, -2)
        self._kernel.layer(self._kernel.Call(*call))
        return out


def _affine(norm: PointBatchNorm) -> tuple[Tensor, Tensor]:
    stored: Any = norm.norm
    scale = stored.weight * (stored.running_var + stored.eps).rsqrt()
    return scale, stored.bias - stored.running_mean * scale


class _LinearNormReLU(nn.Module):
    def __init__(self, block: LinearNormReLU) -> None:
        super().__init__()
        self.layer = _Layer([block.linear.weight.T], block.norm)

    def forward(self, x: Tensor, joined: Tensor | None = None) -> Tensor:
        return self.layer(x, added=None if joined is None else joined * self.layer.scale)


class _Upsampling(nn.Module):
    def __init__(self, block: SupertokenUpsampling) -> None:
        super().__init__()
        scale, self.shift = _affine(block.norm)
        self.first, self.second = _Layer([block.first.weight.T * scale]), _Layer([block.second.weight.T])

    def forward(self, x: Tensor, supertokens: Tensor, assignment: F.Assignment) -> Tensor:
        spread = F.supertoken_unpool(assignment, self.first(supertokens).unsqueeze(-2)).squeeze(-2)
        return self.second(spread.add_(self.shift).relu_(), added=x)


class _Edges:
    """A residual edge convolution. The coordinates are three more channels of each product."""

    def __init__(self, block: Any) -> None:
        edges = block.edges
        neighbor = edges.neighbor.weight.T
        self._source = _Layer([neighbor, edges.offset], is_padded=True)
        self._target = _Layer([edges.centre.weight.T - neighbor, -edges.offset], edges.norm)
        self._mix = _Layer([block.mix.weight.T])

    def __call__(self, x: Tensor, xyz: Tensor, neighbors: Tensor) -> Tensor:
        return self._mix(self._target(x, xyz, pooled=self._source(x, xyz), neighbors=neighbors), added=x)


class _Stem(nn.Module):
    def __init__(self, stem: Any) -> None:
        super().__init__()
        self.neighbors, self.thinned = stem.neighbors, stem._thinned
        pairs = zip(stem.embed, stem.shape, strict=True)
        self.embed = [_Layer([embed.linear.weight.T, shape.weight.T], embed.norm) for embed, shape in pairs]
        self.fine = [_Layer([join.fine.linear.weight.T], join.fine.norm) for join in stem.join]
        self.coarse = [_Layer([a.coarse.weight.T * b.scale]) for a, b in zip(stem.join, self.fine, strict=True)]
        self.down, self.up = list(map(_Edges, stem.down)), list(map(_Edges, stem.up))

    def forward(self, x: Tensor, xyz: Tensor, packing: None = None) -> Tensor:
        assert packing is None
        levels = []
        for level, (embed, edges) in enumerate(zip(self.embed, self.down, strict=True)):
            if level:
                count = self.thinned(xyz.shape[1])
                x, xyz = x[:, :count], xyz[:, :count].contiguous()
            graph = F.knn(xyz, xyz, min(self.neighbors, xyz.shape[1])).index
            scaled, shape = _describe(xyz, graph)
            x = edges(embed(x, shape), scaled, graph)
            levels.append((x, xyz, scaled, graph))
        for level in reversed(range(len(self.up))):
            skip, xyz, scaled, graph = levels[level]
            spread = F.interpolate(self.coarse[level](x), levels[level + 1][1], xyz)
            x = self.up[level](self.fine[level](skip, added=spread), scaled, graph)
        return x


def _describe(xyz: Tensor, graph: Tensor) -> tuple[Tensor, Tensor]:
    """One level's coordinates in units of its spacing, and the shape around each point."""
    from pointattn.kernels.cpu.neighborhoods import describe

    planes = describe(xyz, graph)
    thickness, radius = planes[-2:]
    spacing = radius.sqrt().mean(dim=1, keepdim=True).square()
    thickness.log_()
    radius.div_(spacing).add_(0.1).log_()
    return xyz / spacing[..., None], planes.movedim(0, -1)


_FROZEN: dict[type, Any] = {Stem: _Stem, LinearNormReLU: _LinearNormReLU, SupertokenUpsampling: _Upsampling}
