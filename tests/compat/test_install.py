import importlib
import pickle
import sys

import pytest
import torch

from pointattn import compat
from pointattn.compat import importer
from pointattn.compat.unsupported import check_options, missing_function


def test_a_stand_in_is_the_very_module_of_compat(installed):
    from pointnet2_ops.pointnet2_utils import GroupAll

    assert "pointnet2_ops" in installed
    assert compat.install() == installed
    assert GroupAll is compat.pointnet2_utils.GroupAll
    assert all(importlib.import_module(name) is getattr(compat, name) for name in installed)


def test_a_real_package_wins_but_a_mere_folder_does_not(installed, tmp_path, monkeypatch):
    (tmp_path / "pointnet2_ops").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "pointnet2_ops" in compat.install()
    (tmp_path / "pointnet2_ops" / "__init__.py").write_text("is_real = True")
    assert "pointnet2_ops" not in compat.install()
    assert importlib.import_module("pointnet2_ops").is_real


@pytest.mark.parametrize(
    "code",
    [
        "import pointnet2_ops._ext",
        "from pointnet2_ops import _ext",
        "from pointnet2_ops.pointnet2_utils import _ext",
        "import pointnet2_ops; pointnet2_ops._ext",
    ],
)
def test_a_name_that_we_lack_says_so(installed, code):
    with pytest.raises((ImportError, AttributeError), match=r"stand-in for pointnet2_ops.* does not provide '.*_ext'"):
        exec(code)


def test_an_option_or_function_that_we_lack_says_so():
    check_options("f", size=([1, 1], 1, (1, 1)), mask=(None, None))
    with pytest.raises(NotImplementedError, match="for f does not provide mask=a tensor, only mask=None"):
        check_options("f", mask=(torch.ones(2), None))
    with pytest.raises(NotImplementedError, match="for p does not provide 'g'"):
        missing_function("p", "g")(1)


def test_unpickling_the_importer_installs_it_as_in_a_spawned_process(installed):
    sys.meta_path.remove(importer._IMPORTER)
    pickle.loads(pickle.dumps(importer._IMPORTER))
    assert importlib.import_module("pointnet2_ops") is compat.pointnet2_ops
