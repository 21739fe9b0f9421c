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
        ("3dlst", {"task": "detection"}, "task must be one of classification"),
        ("3dlst", {"task": "part_segmentation"}, "needs num_categories"),
        ("3dlst", {"task": "classification", "num_categories": 3}, "for segmenters"),
        ("3dlst", {"width": 0}, "width must be a whole number above 0"),
        ("3dlst", {"width": 8.5}, "width must be a whole number"),
        ("3dlst", {"tokens": 64}, "one number per module"),
        ("3dlst", {"tokens": (64, -1)}, "tokens must be a whole number above 0"),
        ("3dlst", {"hard": "false"}, "True or False"),
        ("3dlst", {"extent": float("nan")}, "extent must be a finite number"),
        ("3dlst", {"dropout": 1}, "below 1"),
        ("dtaformer-s", {"normalize": "mean"}, "one of softmax, sum"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        models.create(name, num_classes=2, **settings)


@pytest.mark.parametrize("key", ["format_version", "architecture", "num_classes"])
def test_a_damaged_configuration_is_named(key):
    stored = models.SCAConfig(num_classes=2).to_dict()
    del stored[key]
    with pytest.raises(ValueError, match=key):
        models.from_dict(stored)
