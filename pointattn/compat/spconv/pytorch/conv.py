"""spconv's submanifold convolution."""

from collections.abc import Hashable, Sequence

from torch.nn.functional import linear

from pointattn.compat.spconv.pytorch.core import SharedTable, SparseConvTensor
from pointattn.compat.spconv.pytorch.modules import SparseModule
from pointattn.compat.unsupported import check_options, missing_names
from pointattn.functional.convolution import read_axes, submanifold_conv, table_of_labelled_voxels
from pointattn.nn.convolution import SubmanifoldConv3d

__getattr__ = missing_names("spconv.pytorch.conv")


class SubMConv3d(SubmanifoldConv3d, SparseModule):
    """A submanifold convolution with spconv's arguments, `state_dict` and initial weights.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        kernel_size: an odd number, or one for each of x, y and z.
        padding: has no effect, as in spconv, because the output has the voxels of the input.
        dilation: how many voxels apart the kernel's slots lie: a number, or one for each of x, y and z.
        bias: whether to add a learned bias.
        indice_key: layers with the same key share one neighbour table.
        fp32_accum: sums are always kept in float32, so this may be None or True.
        name: a label for the layer.

    The other arguments are spconv's, and must keep their defaults.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int | Sequence[int], stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: int = 1, bias: bool = True,
        indice_key: Hashable = None, algo: object = None, fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False, name: str | None = None,
    ) -> None:  # fmt: skip
        check_options(
            "spconv.pytorch.SubMConv3d", stride=(stride, 1, (1, 1, 1)), groups=(groups, 1), algo=(algo, None),
            fp32_accum=(fp32_accum, None, True), large_kernel_fast_algo=(large_kernel_fast_algo, False),
        )  # fmt: skip
        super().__init__(in_channels, out_channels, kernel_size, bias)
        self.padding, self.dilation = padding, read_axes("dilation", dilation)
        self.indice_key, self.name = indice_key, name

    def forward(  # type: ignore[override]
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """Convolves `input`, whose features are (total, in_channels), and adds `add_input` to the result."""
        if not isinstance(input, SparseConvTensor):
            raise TypeError(f"input must be a SparseConvTensor; got {type(input).__name__}")
        if self.kernel_size == [1, 1, 1]:
            check_options("spconv.pytorch.SubMConv3d with kernel_size=1", add_input=(add_input, None))
            # For this size alone, spconv reads the weight's memory as (in, out). Its checkpoints depend on that.
            return input.replace_feature(linear(input.features, self.weight.reshape(self.in_channels, -1).T, self.bias))
        shared = self._find_table(input)
        out = input.replace_feature(submanifold_conv(input.features, self.weight, shared.table, self.bias))
        if self.indice_key is not None:
            out.indice_dict = {**input.indice_dict, self.indice_key: shared}
        return out if add_input is None else out + add_input

    def _find_table(self, input: SparseConvTensor) -> SharedTable:
        """A key's table is reused only if it was made for these very indices and for this kernel."""
        indices, known = input.indices, input.indice_dict.get(self.indice_key)
        if (
            known is not None
            and known.indices is indices
            and (list(known.table.kernel_size), known.dilation) == (self.kernel_size, self.dilation)
        ):
            return known
        table = table_of_labelled_voxels(indices[:, 1:], indices[:, 0], self.kernel_size, self.dilation)
        return SharedTable(table, indices, self.dilation)
