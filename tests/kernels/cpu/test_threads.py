"""The kernels among threads and processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pointattn import functional as F
from pointattn.kernels.cpu import threads
from tests.kernels.cpu import workload
from tests.support import run_python


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("count", "has_openmp"), [(2, True), (7, True), (3, False)])
def test_any_number_of_threads_gives_the_same_bits(set_threads, monkeypatch, poisoned_buffers, count, has_openmp):
    set_threads(1)
    expected = workload.results()
    set_threads(count)
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert_same_bits(workload.results(), expected)


def step(x):
    x = x.detach().requires_grad_()
    xyz = x[:, :, 0, :3].detach()
    near = F.neighbor_max(x[:, :, 0], F.knn(xyz, xyz, 8).index)[:, :, None]
    out = F.point_attention(x, x, near) + F.offset_attention(x, x, x) + F.channel_attention(x, x, x)
    return out.detach(), torch.autograd.grad(out, x, x.detach())[0], F.farthest_point_sample(xyz, 50)


def test_several_python_threads_at_once(set_threads):
    set_threads(2)
    inputs = torch.randn(12, 1, 600, 1, 16).unbind()
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(step, inputs)), list(map(step, inputs)))


PROCESSES = """
import sys, torch
from pointattn import functional as F, nn

def sample(batch):
    torch.set_num_threads(2)  # which would hang OpenMP in a forked child
    x = batch[0]
    return F.point_attention(x, x, x), F.knn(x[:, :, 0, :3], x[:, :, 0, :3], 8).index

def load(clouds, method):
    options = {"num_workers": 1, "collate_fn": sample, "multiprocessing_context": method, "timeout": 300}
    return list(torch.utils.data.DataLoader(clouds, **options))

def gradient(layer, x):
    layer(x).square().sum().backward()
    return next(layer.parameters()).grad

def train(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layer, clouds = nn.SupertokenAttention(16, 2, 8), torch.randn(2, 600, 16)
    expected = gradient(layer, clouds) / 2
    layer.zero_grad()
    actual = gradient(torch.nn.parallel.DistributedDataParallel(layer), clouds[rank : rank + 1])
    torch.testing.assert_close(actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    clouds = torch.randn(2, 1, 1000, 1, 16)
    torch.set_num_threads(2)
    torch.ones(10**6).sum()  # starts OpenMP's workers before the kernels are imported
    before = load(clouds, "fork")
    expected = [sample([cloud]) for cloud in clouds]
    for loaded in (before, load(clouds, "fork"), load(clouds, "spawn")):
        torch.testing.assert_close(loaded, expected, atol=0, rtol=0)
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)
    print("done")
"""


def test_forked_and_spawned_loaders_and_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "processes.py").write_text(PROCESSES)
    assert run_python(str(tmp_path / "processes.py"), str(tmp_path / "store")).endswith("done\n")
