import runpy

import matplotlib.image

from pointattn import use_backend
from tests.support import ROOT


def compare(picture):
    with use_backend("torch"):  # a new process would have to load the CPU kernels
        return runpy.run_path(str(ROOT / "examples" / "electric_potential.py"))["compare"](60, 128, picture)


def test_the_potential_needs_attention_across_both_processes(pair, tmp_path):
    errors, same = pair(compare, tmp_path / "potential.png")
    assert errors == same
    with_attention, without, unjoined = errors.values()
    assert with_attention < 0.8 * min(without, unjoined)
    assert matplotlib.image.imread(tmp_path / "potential.png").std() > 0.05
