import dataclasses
import json

import numpy as np
import pytest
import torch

from pointattn import models
from tests.models.tiny import VARIANTS, inputs, tiny
from tests.support import DEVICE


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_stored_configuration_rebuilds_the_network(variant):
    net = tiny(variant, "part_segmentation", in_features=np.int64(5), extent=np.float32(2.5)).eval()
    copy = models.from_dict(json.loads(json.dumps(net.config.to_dict()))).to(DEVICE).eval()
    copy.load_state_dict(net.state_dict())
    assert copy.config == net.config
    assert hash(copy.config) == hash(net.config)
    arguments = inputs(net)
    assert torch.equal(copy(*arguments), net(*arguments))


@pytest.mark.parametrize("name", models.NAMES)
def test_options_lists_the_defaults(name):
    with torch.device("meta"):
        config = models.create(name, num_classes=2).config
    assert models.options(name).items() < dataclasses.asdict(config).items()


def test_presets_differ_as_named():
    assert models.options("dtaformer-l")["width"] == 2 * models.options("dtaformer-s")["width"]
    assert [models.options(name)["auto_pooling"] for name in ("sca", "scaa")] == [False, True]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("pointnet", {}, "one of 3dgtn"),
        ("sca", {"hard": True}, "sca has no option hard; its options are width"),
        ("3dlst", {"task": "detection"}, "task cannot be 'detection'.*'classification'"),
        ("3dlst", {"task": "part_segmentation"}, "needs num_categories"),
        ("3dlst", {"task": "classification", "num_categories": 3}, "for segmenters"),
        ("3dlst", {"width": 0}, "width cannot be 0.*greater than 0"),
        ("3dlst", {"width": 8.5}, "width cannot be 8.5.*integer"),
        ("3dlst", {"tokens": 64}, "tokens cannot be 64.*tuple"),
        ("3dlst", {"tokens": ()}, "tokens cannot be.*at least 1 item"),
        ("3dlst", {"tokens": (64, -1)}, "tokens.1 cannot be -1"),
        ("3dlst", {"hard": "soft"}, "hard cannot be 'soft'.*boolean"),
        ("3dlst", {"extent": float("nan")}, "extent cannot be nan.*finite"),
        ("3dlst", {"dropout": 1}, "dropout cannot be 1.*less than 1"),
        ("dtaformer-s", {"normalize": "mean"}, "'softmax' or 'sum'"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        models.create(name, num_classes=2, **settings)


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.parametrize("wrong", [-1, (-1,), float("inf"), "many"])
def test_no_option_is_left_unchecked(name, wrong):
    for option in models.options(name):
        with pytest.raises(ValueError, match=f"{option}.* cannot be"):
            models.create(name, num_classes=2, **{option: wrong})


def test_a_configuration_that_is_built_directly_holds_plain_checked_values():
    config = models.LSTConfig(num_classes=np.int64(2), tokens=[4, np.int32(2)], extent=3, hard="false")
    assert repr((config.num_classes, config.tokens, config.extent, config.hard)) == "(2, (4, 2), 3.0, False)"
    with pytest.raises(ValueError, match="width cannot be 0"):
        dataclasses.replace(config, width=0)


@pytest.mark.parametrize("key", ["format_version", "architecture", "num_classes"])
def test_a_damaged_configuration_is_named(key):
    stored = models.SCAConfig(num_classes=2).to_dict()
    del stored[key]
    with pytest.raises(ValueError, match=key):
        models.from_dict(stored)
