"""A ratio means something only if every contender computes the same function."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch

from pointattn.compat import pointnet2_utils
from pointattn.ops.operator import Operator
from pointattn.profiling.call import _bind, prepared
from pointattn.profiling.measure import error_of
from pointattn.profiling.trial import FORWARD, OURS, STEP, Case, Site, Trial
from pointattn.profiling.workload import Inputs
from pointattn.profiling.workloads import WORKLOADS, geometry
from tests.support import DEVICE

SITE = Site(DEVICE)
SIZES = {"batch": 3, "heads": 2, "queries": 11, "points": 70, "width": 16, "neighbors": 5}


def small(name, **changes):
    sizes = {size: value for size, value in SIZES.items() if getattr(WORKLOADS[name].gpu, size)}
    return Case(name, **sizes | changes)


def error(trial):
    with prepared(trial, SITE) as call:
        return error_of(call(), trial, SITE)


def uncompiled_trials(case):
    workload = WORKLOADS[case.workload]
    for mode in (FORWARD, STEP) if workload.differentiable else (FORWARD,):
        for name, contender in workload.contenders.items():
            trial = Trial(case, name, mode)
            if contender.comparable and not contender.compiled and contender.applies(trial, DEVICE):
                yield trial


@pytest.mark.parametrize(
    ("name", "packed"),
    [(name, packed) for name, each in WORKLOADS.items() for packed in {False, each.packs} if each.exact],
)
def test_contenders_agree_in_outputs_and_gradients(name, packed):
    # The rivals' distances come from a matrix product, whose rounding is near the root of float32's.
    allowed = 2e-3 if name in ("knn", "feature-knn", "interpolate") else 2e-5
    trials = list(uncompiled_trials(small(name, packed=packed)))
    assert {OURS, "eager"} <= {trial.contender for trial in trials}
    for trial in trials:
        assert error(trial) < allowed, trial


@pytest.mark.parametrize(
    "name", ["point", "point-bias", "wca", "channel", "unpool", "channel-module", "wca-module", "xca"]
)
def test_bfloat16_cases_run_in_bfloat16(name):
    for trial in uncompiled_trials(small(name, dtype="bfloat16")):
        with prepared(trial, SITE) as call:
            results = call()
        assert results[0].dtype == torch.bfloat16
        assert 1e-4 < error_of(results, trial, SITE) < 0.1, trial


@pytest.mark.parametrize(
    ("name", "rival"), [("point-bias", "flex"), ("pool-hard", "compile"), ("channel", "pointattn-compile")]
)
def test_compiled_contenders_are_one_graph_and_agree(name, rival, monkeypatch):
    if DEVICE.type == "cpu":  # generating C++ takes a minute
        compile_fully = torch.compile
        monkeypatch.setattr(torch, "compile", lambda run, **_: compile_fully(run, backend="eager", fullgraph=True))
    trial = Trial(small(name), rival, STEP)
    if not WORKLOADS[name].contenders[rival].applies(trial, DEVICE):
        trial = Trial(small(name), rival, FORWARD)
    assert error(trial) < 2e-5


@pytest.mark.parametrize("name", ["fps", "ball-query", "interpolate", "neighbor-max"])
def test_pointnet2_ops_is_called_in_its_own_conventions(name, monkeypatch):
    monkeypatch.setattr(geometry, "_pointnet2", lambda: pointnet2_utils)
    trial = Trial(small(name), "pointnet2_ops", STEP if WORKLOADS[name].differentiable else FORWARD)
    with prepared(trial, SITE) as theirs, prepared(replace(trial, contender=OURS), SITE) as ours:
        for got, want in zip(theirs(), ours(), strict=True):
            want = torch.where(want < 0, want[..., :1], want) if name == "ball-query" else want
            torch.testing.assert_close(got, want, check_dtype=False)


@pytest.mark.parametrize("name", ["wca", "point-module"])
def test_a_later_turn_compiles_nothing(name, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    for _ in range(2):
        with prepared(Trial(small(name), "compile"), SITE) as call:
            call()
    assert len(graphs) == 1


def test_only_flex_is_autotuned_and_only_on_a_gpu(monkeypatch):
    tuned = []
    monkeypatch.setattr(torch, "compile", lambda run, dynamic, options: tuned.append(options))
    workload = WORKLOADS["point"]
    for name, device in (("flex", "cuda"), ("compile", "cuda"), ("flex", "cpu")):
        _bind(workload, workload.contenders[name], Inputs(small("point"), Site(torch.device(device))))
    assert tuned == [{"max_autotune": True}, None, None]


@pytest.mark.parametrize("width", [16, 18])
def test_varlen_attention_gets_widths_that_it_takes_and_agrees(width, monkeypatch):
    from torch.nn.attention import varlen

    signature = inspect.signature(varlen.varlen_attn)

    def cloud_by_cloud(q, k, v, **options):
        signature.bind(q, k, v, **options)
        assert q.shape[-1] % 8 == 0
        lengths = options["cu_seq_q"].diff().tolist()
        clouds = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*cloud, scale=options.get("scale")) for cloud in clouds], 1).transpose(0, 1)

    monkeypatch.setattr(varlen, "varlen_attn", cloud_by_cloud)
    for case in (small("patches", width=width), small("point", width=width, packed=True)):
        assert error(Trial(case, "sdpa-varlen-flash")) < 2e-5


@pytest.mark.parametrize("packed", [False, True])
def test_fpsample_takes_the_farthest_point_every_time(packed):
    pytest.importorskip("fpsample")
    trial, site = Trial(small("fps", packed=packed), "fpsample", FORWARD), Site(torch.device("cpu"))
    with prepared(trial, site) as call:
        (picks,) = call()
    assert picks.shape == (3, 70 // 4)
    for cloud, index in zip(call.tensors[0].view(-1, 3).split(Inputs(trial.case, site).lengths), picks, strict=True):
        nearest = torch.cdist(cloud.double(), cloud[index].double()).cummin(1).values
        assert torch.equal(nearest.argmax(0)[:-1], index[1:])


@pytest.mark.parametrize("points", [64, 70])
def test_the_rivals_of_patch_attention_cut_the_same_patches(points, monkeypatch):
    monkeypatch.setattr("pointattn.profiling.workloads.operators.PATCH_SIZE", 32)
    assert error(Trial(small("serialized", points=points))) < 2e-5


def test_a_wrong_gradient_shows_in_the_error():
    trial = Trial(small("point-bias"))
    with prepared(trial, SITE) as call:
        *others, weight_gradient = call()
    assert error_of([*others, 1.25 * weight_gradient], trial, SITE) == pytest.approx(0.25, abs=1e-4)


def test_rivals_get_the_same_values_head_by_head():
    with prepared(Trial(small("point")), SITE) as ours, prepared(Trial(small("point"), "eager"), SITE) as rival:
        for mine, theirs in zip(ours.tensors, rival.tensors, strict=True):
            assert torch.equal(mine, theirs)
            assert mine.is_contiguous()
            assert theirs.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("batch", [1, 2, 7, 16])
def test_packed_clouds_differ_in_length_and_keep_the_total(batch):
    lengths = Inputs(small("point", batch=batch, points=1000, packed=True), SITE).lengths
    assert len(set(lengths)) == batch
    assert sum(lengths) == 1000 * batch
    assert 500 <= min(lengths) <= max(lengths) <= 1500


@pytest.mark.parametrize("name", ["3dgtn", "dtaformer-s", "3dlst"])
def test_a_networks_rival_has_dense_attention_and_our_geometry(name, monkeypatch):
    families, run = set(), Operator.__call__

    def spy(operator, *arguments):
        families.add(operator.run.__module__.rpartition(".")[2])
        return run(operator, *arguments)

    monkeypatch.setattr(Operator, "__call__", spy)
    logits, used = {}, {}
    for contender in ("eager", OURS):
        with prepared(Trial(Case(name, 1, points=96), contender, FORWARD), SITE) as call:
            (logits[contender],) = call()
        used[contender] = set(families)
        families.clear()
    attention = {"attention", "channel", "supertokens"}
    assert used[OURS] & attention
    assert used["eager"] == used[OURS] - attention
    assert "geometry" in used["eager"]
    torch.testing.assert_close(logits["eager"], logits[OURS], atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="CUDA graphs need a GPU")
def test_a_replayed_graph_gives_the_networks_result():
    case = Case("3dlst", 1, points=1024)
    with prepared(Trial(case, f"{OURS}-graph", FORWARD), SITE) as graphed:
        (replayed,) = graphed()
    with prepared(Trial(case, OURS, FORWARD), SITE) as plain:
        torch.testing.assert_close(replayed, plain()[0])
