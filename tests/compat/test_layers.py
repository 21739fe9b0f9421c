import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, compat, use_backend
from tests.compat.formulas import transolver
from tests.nn.blocks.support import saved_bytes
from tests.nn.variants.support import (
    assert_matches,
    assert_trains_under_autocast,
    compiled,
    leaf,
    trained,
    vector_attention,
)
from tests.support import DEVICE


def pct(layer, x):
    weights = (layer.q_conv(x).mT @ layer.k_conv(x)).softmax(2)
    pooled = layer.v_conv(x) @ weights / (1e-9 + weights.sum(1, keepdim=True))
    return x + layer.after_norm(layer.trans_conv(x - pooled)).relu()


def xca(layer, x):
    heads = zip(*(part.chunk(layer.num_heads, 2) for part in layer.qkv(x).chunk(3, 2)), layer.temperature, strict=True)
    mixed = [v @ (heat * normalize(k, dim=1).mT @ normalize(q, dim=1)).softmax(1) for q, k, v, heat in heads]
    return layer.proj(torch.cat(mixed, 2))


def point_transformer(layer, xyz, x, offset):
    return vector_attention(layer, x, xyz, Packing.from_offset(offset).lengths.tolist(), layer.padding)


def call(layer, *inputs):
    return layer(*as_arguments(inputs))


def as_arguments(inputs):
    return inputs if len(inputs) == 1 else [list(inputs)]


LAYERS = {
    pct: lambda: compat.SA_Layer(16),
    xca: lambda: compat.XCA(16, 2, qkv_bias=True),
    transolver: lambda: compat.Physics_Attention_Irregular_Mesh(16, 3, 8, slice_num=5),
    point_transformer: lambda: compat.PointTransformerLayer(16, 24, 4, nsample=6),
}
every_layer = pytest.mark.parametrize("formula", LAYERS)


def build(formula, dtype=torch.float64, points=21):
    layer = trained(LAYERS[formula](), dtype)
    if formula is point_transformer:
        offset = torch.tensor([points - 4, points], dtype=torch.int32, device=DEVICE)
        return layer, leaf(points, 3, dtype=dtype), leaf(points, 16, dtype=dtype), offset
    return layer, leaf(*((2, 16, points) if formula is pct else (2, points, 16)), dtype=dtype)


@every_layer
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_large", [False, True])
def test_matches_its_formula(formula, training, is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, *inputs = build(formula)
    assert_matches(layer.train(training), formula, *inputs, call=call)


@every_layer
def test_float32_on_every_backend(formula, backend, nothing_is_small):
    layer, *inputs = build(formula, torch.float32)
    assert_matches(layer, formula, *inputs, call=call, rtol=1e-4, atol=1e-4)


@every_layer
@pytest.mark.parametrize("is_large", [False, True])
def test_autocast(formula, is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, *inputs = build(formula, torch.float32)
    assert_trains_under_autocast(layer, *as_arguments(inputs))


@pytest.mark.parametrize("formula", [pct, xca, transolver])
@pytest.mark.parametrize("inside", ["nothing", "checkpoint", "compile"])
def test_a_named_backend_runs_or_says_why_not(formula, inside):
    layer, x = build(formula)
    run = {"nothing": call, "checkpoint": functools.partial(checkpoint, use_reentrant=False), "compile": compiled}
    with use_backend("triton"), pytest.raises(RuntimeError, match="do not take float64"):
        run[inside](layer, x)


@every_layer
@pytest.mark.parametrize(("is_large", "compiles"), [(False, False), (True, False), (False, True)])
def test_checkpointing_outlasts_the_choice_of_backend(formula, is_large, compiles, request):
    def checkpointed(layer, *inputs):
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="eager") if compiles else layer
        with use_backend("torch"):
            return checkpoint(call, layer, *inputs, use_reentrant=False)

    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, *inputs = build(formula)
    # In training, the second run would move BatchNorm's statistics again.
    assert_matches(layer.eval(), formula, *inputs, call=checkpointed)


@every_layer
def test_compiles_whole(formula, nothing_is_small):
    layer, *inputs = build(formula)
    assert_matches(layer, formula, *inputs, call=lambda layer, *inputs: compiled(layer, *as_arguments(inputs)))


@pytest.mark.parametrize(
    ("formula", "name"),
    [(pct, "q_conv"), (pct, "trans_conv"), (transolver, "in_project_slice"), (point_transformer, "linear_w.0")],
)
def test_hooks_on_sublayers_are_honoured(formula, name, nothing_is_small):
    layer, *inputs = build(formula)
    layer.get_submodule(name).register_forward_hook(lambda module, inputs, out: out.square())
    with use_backend("torch"):
        assert_matches(layer, formula, *inputs, call=call)


@pytest.mark.parametrize(
    ("formula", "make", "shape"),
    [
        (pct, lambda: compat.SA_Layer(16), (1, 16, 512)),
        (xca, lambda: compat.XCA(32, 2), (1, 4096, 32)),
        (transolver, lambda: compat.Physics_Attention_Irregular_Mesh(32, 4, 8), (1, 512, 32)),
        (point_transformer, lambda: compat.PointTransformerLayer(64, 64), (512, 64)),
    ],
)
def test_keeps_under_half_of_what_the_formula_does(formula, make, shape, nothing_is_small):
    layer, inputs = make(), [torch.randn(shape, requires_grad=True)]
    if formula is point_transformer:
        inputs = [torch.randn(512, 3), *inputs, torch.tensor([512])]
    with use_backend("torch"):
        ours = saved_bytes(call, layer, *inputs)
    with use_backend("reference"):
        assert ours < saved_bytes(call, layer, *inputs) / 2


def test_state_dicts_have_the_originals_keys():
    def keys(weighted, weight_only="", norms=""):
        norm = "weight bias running_mean running_var num_batches_tracked"
        groups = ((weighted, "weight bias"), (weight_only, "weight"), (norms, norm))
        return {f"{name}.{key}" for names, own in groups for name in names.split() for key in own.split()}

    linears = "linear_q linear_k linear_v linear_p.0 linear_p.3 linear_w.2 linear_w.5"
    assert [set(make().state_dict()) for make in LAYERS.values()] == [
        keys("v_conv trans_conv", "q_conv k_conv", "after_norm"),
        keys("qkv proj") | {"temperature"},
        keys("in_project_x in_project_fx in_project_slice to_out.0", "to_q to_k to_v") | {"temperature"},
        keys(linears, norms="linear_p.1 linear_w.0 linear_w.3"),
    ]


def test_an_untied_pct_checkpoint_loads_only_into_an_untied_layer():
    layer, x = build(pct)
    state = layer.state_dict() | {"q_conv.weight": torch.randn_like(layer.q_conv.weight)}
    with pytest.raises(RuntimeError, match="Untie them"):
        layer.load_state_dict(state)
    layer.q_conv.weight = torch.nn.Parameter(layer.k_conv.weight.detach().clone())
    layer.load_state_dict(state)
    assert_matches(layer, pct, x)


@pytest.mark.parametrize(("points", "qkv_bias"), [(30, False), (4096, False), (4096, True)])
def test_xca_matches_timm(points, qkv_bias):
    from timm.models import xcit  # importing timm takes seconds

    original = trained(xcit.XCA(32, 4, qkv_bias))
    layer = compat.XCA(32, 4, qkv_bias, device=DEVICE, dtype=torch.float64)
    layer.load_state_dict(original.state_dict())
    x = leaf(1, points, 32)
    assert_matches(layer, lambda copy, x: torch.func.functional_call(original, dict(copy.named_parameters()), x), x)
    assert layer.no_weight_decay() == original.no_weight_decay()


@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize(
    ("formula", "inner", "outer"), [(xca, "attn_drop", "proj_drop"), (transolver, "dropout", "to_out.1")]
)
def test_dropout_acts_on_the_attention_and_on_the_result(formula, inner, outer, name):
    options = {xca: (16, 2, True, 1.0, 0.5), transolver: (16, 2, 8, 0.5)}[formula]
    layer, x = trained(type(LAYERS[formula]())(*options)), leaf(2, 21, 16)
    assert layer.get_submodule(inner).p == options[3]
    bias = (layer.proj if formula is xca else layer.to_out[0]).bias
    with use_backend(name):
        torch.testing.assert_close(layer.eval()(x), formula(layer, x))
        layer.get_submodule(inner).train().p = 1.0
        torch.testing.assert_close(layer(x), bias.expand_as(x))
        layer.get_submodule(outer).train()
        out = layer(x)
    assert 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(out, 2 * bias * (out != 0))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_transolver_sums_float16_without_overflow(is_hooked):
    layer = compat.Physics_Attention_Irregular_Mesh(4, 1, 4, slice_num=1).to(DEVICE)
    if is_hooked:
        layer.in_project_slice.register_forward_hook(lambda *_: None)
    x = torch.full((1, 20_000, 4), 50.0, device=DEVICE)
    expected = transolver(layer, x)
    torch.testing.assert_close(layer.half()(x.half()).float(), expected, rtol=0.01, atol=0.02)


@given(st.lists(st.integers(0, 9), max_size=3), st.integers(2, 8), st.sampled_from(["first", "zeros"]), st.booleans())
def test_point_transformer_on_clouds_of_any_size(lengths, nsample, padding, cumulative_average):
    torch.manual_seed(0)
    layer = trained(compat.PointTransformerLayer(5, 8, 2, nsample, padding=padding))
    layer.linear_w[0].momentum = None if cumulative_average else 0.3
    offset = torch.tensor([*lengths, 4]).cumsum(0)
    with use_backend("torch"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pointattn.nn.variants.vector._small_size", lambda features: 0)  # several chunks
        assert_matches(layer, point_transformer, leaf(offset[-1], 3), leaf(offset[-1], 5), offset, call=call)


def test_point_transformer_statistics_survive_a_large_mean(nothing_is_small):
    layer, xyz, x, offset = build(point_transformer, torch.float32)
    with use_backend("torch"):
        out = layer([xyz, x + 300, offset])
    expected = point_transformer(layer.double(), xyz.double(), (x + 300).double(), offset)
    torch.testing.assert_close(out, expected.float(), rtol=1e-5, atol=1e-3)


def test_point_transformer_recomputes_with_the_weights_of_the_call(nothing_is_small):
    (layer, *inputs), other = build(point_transformer), build(point_transformer)[0]

    def borrowed(layer, *inputs):
        return torch.func.functional_call(other, layer.state_dict(keep_vars=True), (list(inputs),))

    with use_backend("torch"):
        assert_matches(layer, point_transformer, *inputs, call=borrowed)


def test_point_transformer_statistics_keep_their_digits_over_many_edges():
    layer, offset = compat.PointTransformerLayer(8, 8, 4).to(DEVICE), torch.tensor([8192])
    xyz, x = torch.rand(8192, 3, device=DEVICE), torch.randn(8192, 8, device=DEVICE)
    out = layer([xyz, x, offset])
    torch.testing.assert_close(out, layer.double()([xyz, x.double(), offset]).float(), rtol=0, atol=3e-5)


def test_point_transformer_takes_a_packing_for_the_offset():
    layer, xyz, x, offset = build(point_transformer)
    assert torch.equal(layer((xyz, x, Packing.from_offset(offset))), layer([xyz, x, offset]))


def test_bad_input_is_named():
    layer, xyz, x, offset = build(point_transformer)
    for fails, error, message in [
        (lambda: layer(x), TypeError, r"\[xyz, features, offset\]"),
        (lambda: layer([x, xyz, offset]), ValueError, "features must have shape"),
        (lambda: layer([xyz, x, torch.tensor([17, 4])]), ValueError, "cumulative end"),
        (lambda: layer([xyz, x, torch.tensor([4, 17])]), ValueError, "21 rows, but its packing covers 17"),
        (lambda: compat.PointTransformerLayer(8, 8, padding="last"), ValueError, "first, zeros"),
        (lambda: compat.SA_Layer(16)(torch.ones(2, 21, 16)), ValueError, r"\(batch, 16, points\)"),
        (lambda: compat.XCA(16, 3), ValueError, "multiple of num_heads"),
        (lambda: compat.Physics_Attention_Irregular_Mesh(16, slice_num=0), ValueError, "slice_num"),
    ]:
        with pytest.raises(error, match=message):
            fails()
