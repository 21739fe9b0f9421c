import copy
import pickle
from collections import OrderedDict

import pytest
import torch

from pointattn.compat.spconv import pytorch as spconv
from tests.support import DEVICE


def sparse(channels=3, points=90):
    """Two clouds whose rows are interleaved."""
    shape = (2, 5, 6, 4)
    indices = torch.stack(torch.unravel_index(torch.randperm(240)[:points], shape), 1).int()
    return spconv.SparseConvTensor(torch.randn(points, channels).to(DEVICE), indices.to(DEVICE), shape[1:], shape[0])


def test_install_provides_it(installed):
    import spconv.pytorch as imported
    from spconv.pytorch.modules import is_spconv_module

    assert imported is spconv
    assert is_spconv_module(imported.SubMConv3d(1, 1, 3))
    assert not is_spconv_module(torch.nn.ReLU())


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (5, 1), ((3, 1, 3), (2, 1, 1))])
def test_it_is_a_dense_convolution_at_the_occupied_voxels_whatever_the_padding(size, dilation):
    x, layer = sparse(), spconv.SubMConv3d(3, 4, size, padding=1, dilation=dilation).to(DEVICE)
    dense = torch.conv3d(x.dense(), layer.weight.movedim(-1, 1), layer.bias, padding="same", dilation=dilation)
    torch.testing.assert_close(layer(x).dense(), dense * (x.dense()[:, :1] != 0))


def test_a_kernel_of_one_voxel_reads_its_weight_as_spconv_does():
    x, layer = sparse(), spconv.SubMConv3d(3, 4, 1).to(DEVICE)
    assert layer.weight.shape == (4, 1, 1, 1, 3)
    torch.testing.assert_close(layer(x).features, x.features @ layer.weight.view(3, 4) + layer.bias)


def test_a_key_shares_a_table_but_never_a_stale_one():
    first, second, wide = (spconv.SubMConv3d(3, 3, size, indice_key="stage").to(DEVICE) for size in (3, 3, 5))
    x, other = first(sparse()), sparse()
    assert second(x.replace_feature(x.features.relu())).indice_dict["stage"] is x.indice_dict["stage"]
    expected = [second(other).features, wide(other).features]
    other.indice_dict = x.indice_dict
    assert second(other).features.equal(expected[0])
    assert wide(second(other).replace_feature(other.features)).features.equal(expected[1])


def test_a_sequence_gives_ordinary_layers_the_features():
    x, conv = sparse(), spconv.SubMConv3d(3, 3, 3, bias=False).to(DEVICE)
    layers = spconv.SparseSequential(OrderedDict(conv=conv), act=torch.nn.ReLU())
    layers.add(conv)
    assert list(layers.state_dict()) == ["conv.weight", "2.weight"]
    assert (len(layers), layers[-1]) == (3, conv)
    expected = conv(x.replace_feature(conv(x).features.relu()), x).features
    for each in (layers, copy.deepcopy(layers), pickle.loads(pickle.dumps(layers))):
        assert (each(copy.deepcopy(x)) + x).features.equal(expected)


def test_it_reads_no_value_on_the_host_and_compiles_whole():
    layers = spconv.SparseSequential(*(spconv.SubMConv3d(3, 3, 3, indice_key="stage") for _ in range(2))).to(DEVICE)

    def run(features, indices):
        return layers(spconv.SparseConvTensor(features, indices, [5, 6, 4], 2)).features

    x = sparse()
    assert torch.compile(run, fullgraph=True, backend="aot_eager")(x.features, x.indices).equal(layers(x).features)
    layers.to("meta")
    assert run(x.features.to("meta"), x.indices.to("meta")).shape == (90, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: spconv.SparseConv3d, AttributeError, "does not provide 'SparseConv3d'"),
        (lambda x: x.select_by_index, AttributeError, "does not provide 'select_by_index'"),
        (lambda x: spconv.SubMConv3d(3, 3, 3, stride=2), NotImplementedError, "stride=2"),
        (lambda x: spconv.SubMConv3d(3, 3, 3, groups=3), NotImplementedError, "groups=3"),
        (lambda x: spconv.SubMConv3d(3, 3, 2), ValueError, "must be odd"),
        (lambda x: spconv.SubMConv3d(3, 3, 3)(x.features), TypeError, "must be a SparseConvTensor"),
        (lambda x: spconv.SubMConv3d(3, 3, 3)(x.replace_feature(x.features[1:])), ValueError, "a row for each point"),
        (lambda x: spconv.SparseConvTensor(x.features, x.indices.long(), [9] * 3, 2), TypeError, "int32"),
        (lambda x: spconv.SparseConvTensor(x.features, x.indices[:, 1:], [9] * 2, 2), ValueError, r"\(total, 4\)"),
        (lambda x: setattr(x, "features", x.features), ValueError, "replace_feature"),
    ],
)
def test_what_it_lacks_or_cannot_take_says_so(call, error, message):
    with pytest.raises(error, match=message):
        call(sparse())
