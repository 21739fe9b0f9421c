"""Work on the edges from centres to their neighbours, without keeping them for the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pointattn.torch_internals import is_exporting, is_transformed


def in_chunks(
    function: Callable[..., Tensor],
    table: Tensor,
    index: Tensor,
    *per_centre: Tensor,
    elements: int,
    may_draw: bool = False,
) -> Tensor:
    """`function(table, index, *per_centre)`, some centres at a time, and again in backward.

    Args:
        table: (batch, points, channels), which `function` reads at `index`. Packed tensors drop the batch axis.
        index: (batch, centres, neighbours).
        per_centre: (batch, centres, ...).
        elements: of a chunk's (centres, neighbours, channels).
        may_draw: whether `function` may draw random numbers, which backward must then draw again.
    """
    if torch.compiler.is_compiling() and not is_exporting():  # a traced loop would fix N
        return checkpoint(function, table, index, *per_centre, use_reentrant=False)
    if is_exporting() or is_transformed():  # neither can checkpoint
        return function(table, index, *per_centre)
    # Each chunk makes a gradient as large as the table, so smaller chunks than that would cost quadratic time.
    step = max(1, max(elements, 2 * table.numel()) // max(1, index[..., :1, :].numel() * table.shape[-1]))
    axis = index.ndim - 2
    chunks = zip(*(tensor.split(step, axis) for tensor in (index, *per_centre)), strict=True)
    results = [
        checkpoint(function, table, *chunk, use_reentrant=False, preserve_rng_state=may_draw) for chunk in chunks
    ]
    return torch.cat(results, axis)
