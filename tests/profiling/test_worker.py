import os
import signal
import time

import pytest
import torch

from pointattn.profiling.worker import Worker


def identify():
    yield {"process": os.getpid()}
    yield {"interpreter": os.environ.get("TRITON_INTERPRET"), "given": os.environ["GIVEN"]}
    yield {"threads": torch.get_num_threads()}


def fail():
    yield {"median_ms": 1.0}
    raise ValueError("no\nluck")


def allocate(size):
    yield {"median_ms": 1.0}
    held = torch.ones(size, dtype=torch.uint8)
    time.sleep(60)
    yield {"held": len(held)}


def crash():
    yield {}
    os.write(2, b"noise\nlast words\n")
    os._exit(3)


def fault_on_the_gpu():
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access\nCompile with TORCH_USE_CUDA_DSA")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    yield synchronize()


def be_killed():
    yield os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    worker = Worker(10**9, GIVEN="yes", OMP_NUM_THREADS="3")
    yield worker
    worker.close()


def test_a_worker_outlives_errors_and_is_replaced_after_worse(worker):
    first = worker.run(identify, timeout=300)
    assert (first["interpreter"], first["given"], first["threads"]) == (None, "yes", 3)
    assert worker.run(fail, timeout=300) == {"median_ms": 1.0, "status": "failed", "note": "ValueError: no luck"}
    assert worker.run(allocate, 2**60, timeout=300)["status"] == "out of memory"
    assert worker.run(identify, timeout=300) == first

    over = worker.run(allocate, 10**9, timeout=300)
    assert over == {"median_ms": 1.0, "status": "out of memory", "note": "passed 1.0 GB of main memory"}
    assert worker.run(crash, timeout=300) == {"status": "failed", "note": "the worker ended with status 3: last words"}


def test_the_cause_of_a_workers_death_is_kept(worker):
    fault = worker.run(fault_on_the_gpu, timeout=300)
    assert (fault["status"], worker.running) == ("failed", False)
    assert fault["note"].startswith("RuntimeError: CUDA error: an illegal memory access")
    assert worker.run(be_killed, timeout=300)["status"] == "out of memory"


def test_a_worker_that_runs_out_of_time_is_ended(worker):
    worker.start()
    process = worker._process
    assert worker.run(allocate, 1, timeout=0.05)["status"] == "timed out"
    assert process.poll() is not None
    assert not worker.running


def test_a_closed_worker_stays_closed(worker):
    worker.close()
    assert worker.run(identify, timeout=300)["status"] == "failed"
    assert not worker.running
