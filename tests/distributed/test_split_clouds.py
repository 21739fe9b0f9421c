import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn import functional as F
from pointattn import nn
from tests.distributed import cases
from tests.support import DEVICE

KERNELS = "triton" if DEVICE.type == "cuda" else "numba"
FUNCTIONS = ["soft pooling", "cross-attention", "channels"]
LAYERS = ["supertoken layer", "channel layer", "cross-attention layer"]
# The points of each cloud on the first process and on the second, and whether they are packed.
PACK = ([[150, 0, 4, 0, 1], [3, 6, 0, 0, 1]], True)
SPLITS = [([[40, 40], [3, 3]], False), ([[0, 0], [9, 9]], False), PACK, ([[5, 2], [0, 0]], True)]


@pytest.mark.parametrize("name", cases.OPERATORS)
def test_results_and_gradients_equal_the_unsplit_ones(pair, name):
    for parts, is_packed in SPLITS:
        for backend in ("reference", "torch"):
            pair(cases.equals_unsplit, name, parts, is_packed, backend)


@pytest.mark.parametrize("name", ["hard pooling", "soft pooling", "cross-attention", "unit channels with dropout"])
def test_the_kernels_give_them_too(pair, name):
    """Only the first process runs the kernels, so that they are compiled once. Its parts include empty ones."""
    for parts, is_packed in SPLITS[1:3]:
        pair(cases.equals_unsplit, name, parts, is_packed, KERNELS, "torch", dtype=torch.float32)


@settings(max_examples=15)
@given(
    name=st.sampled_from(list(cases.OPERATORS)),
    clouds=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4),
)
def test_any_split_of_any_pack(pair, name, clouds):
    pair(cases.equals_unsplit, name, list(zip(*clouds, strict=True)), True, "torch")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wrapper", cases.WRAPPERS)
def test_layers_can_be_checkpointed_and_compiled(pair, name, wrapper):
    name = name.replace("attention layer", "attention layer in evaluation")  # a second run would move the statistics
    pair(cases.equals_unsplit, name, *SPLITS[0], "auto", wrapper=wrapper)


@pytest.mark.parametrize("name", FUNCTIONS[:2])
def test_second_derivatives(pair, name):
    pair(cases.equals_unsplit, name, *SPLITS[0], "reference", order=2)


@pytest.mark.parametrize("name", FUNCTIONS[:2])
def test_bfloat16_keeps_the_digits_of_values_that_share_a_mean(pair, name):
    pair(cases.keeps_the_digits_of_values_that_share_a_mean, name, "torch")


@pytest.mark.parametrize("parts", [[[40], [3]], [[0], [40]]])
def test_training_under_ddp_equals_training_on_one_process(pair, parts):
    pair(cases.trains_under_ddp, parts)


@pytest.mark.parametrize("name", FUNCTIONS + LAYERS)
def test_messages_do_not_grow_with_the_cloud(pair, name):
    small, large = (pair(cases.sizes_of_messages, name, points) for points in (3, 300))
    assert small == large


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion on a GPU ends its process")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_processes_that_disagree_get_an_error(pair, name):
    pair(cases.refuses_disagreement, name)


def test_a_group_must_be_a_process_group():
    x = torch.ones(1, 3, 1, 4)
    for fails in (
        lambda: F.supertoken_pool(x, x, x, group=2),
        lambda: F.channel_attention(x, x, x, group=2),
        lambda: F.weighted_cross_attention(x, x, x, x[..., 0, 0], group=2),
        lambda: nn.PositionBias()(x[:, :, 0, :3], x[:, :, 0, :3], group=2),
    ):
        with pytest.raises(TypeError, match="ProcessGroup that this process belongs to"):
            fails()
