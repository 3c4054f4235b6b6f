"""Threads, processes, the allocator and the kernel cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback.backends.allocator import Allocator
from pullback.backends.array import Block
from pullback.backends.cache import compile_cached


def run_python(code, **environment):
    command, env = [sys.executable, "-c", code], os.environ | environment
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_import_loads_no_back_end_and_no_heavy_library():
    loaded = run_python("import sys, pullback; print(*sys.modules)")
    assert not {"torch", "llvmlite", "cuda.bindings", "wgpu", "matplotlib"} & set(loaded)


def test_the_pool_runs_each_task_once_however_it_is_resized(threads):
    x = pb.arange(200_000, dtype=pb.int32)
    for launch in range(600):
        if launch % 20 == 0:
            threads(1 + launch // 20 % 6)
        x = x + 1
    np.testing.assert_array_equal(x.numpy(), np.arange(200_000) + 600)


def test_python_threads_can_share_a_device(device):
    def work(number):
        x = pb.full((100_000,), float(number), device=device, requires_grad=True)
        for _ in range(20):
            (x * x).sum().backward()
        return set(x.grad.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{40.0 * number} for number in range(8)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_a_working_cpu_and_no_inherited_gpu(device):
    code = f"""
import os, pullback as pb
pb.set_num_threads(3)
x, y = pb.ones(1 << 20), pb.ones(4, device={device!r})
(x + x).sum().item(), (y + y).sum().item()
if os.fork() == 0:
    print((x + x).sum().item(), flush=True)
    try:
        print((y + y).sum().item(), flush=True)
    except pb.PullbackError as error:
        print("fork" in str(error), flush=True)
    os._exit(0)
os.wait()
print((y + y).sum().item())
"""
    assert run_python(code) == ["2097152.0", "8.0" if device == "cpu" else "True", "8.0"]


class Heap:
    def __init__(self, capacity):
        self.capacity, self.used, self.calls = capacity, 0, 0
        self.allocator = Allocator("heap", self.reserve, self.release)

    def reserve(self, size):
        if self.used + size > self.capacity:
            return None
        self.used, self.calls = self.used + size, self.calls + 1
        return Block(self.calls, size)

    def release(self, block):
        self.used -= block.size

    def take(self, nbytes):
        return self.allocator.source(None, nbytes)()


def test_a_block_is_reused_only_when_its_last_view_dies():
    heap = Heap(2**20)
    view = heap.take(1000).view(None)
    assert heap.take(1000).address == 2
    del view
    assert {heap.take(1000).address, heap.calls} == {1, 2}


def test_ever_changing_sizes_keep_the_cache_bounded():
    heap = Heap(2**60)
    for megabytes in range(1, 1000):
        heap.take(megabytes << 20)
    assert heap.used < 2200 << 20


def test_the_cache_is_emptied_before_memory_runs_out():
    heap = Heap(4096)
    heap.take(2048)
    kept = heap.take(4096)
    with pytest.raises(MemoryError, match="heap is out of memory: asked for 10 bytes"):
        heap.take(10)
    del kept
    assert heap.take(10).block.size == 256


def test_a_second_process_compiles_nothing(tmp_path):
    code = "import pullback as pb; print(pb.ones(3).exp().sum().item())"
    forbid = "from pullback.backends.cpu.machine import Machine; Machine._compile = None; "
    first = run_python(code, PULLBACK_CACHE_DIR=str(tmp_path))
    assert run_python(forbid + code, PULLBACK_CACHE_DIR=str(tmp_path)) == first


def test_a_damaged_or_unusable_cache_only_costs_time(tmp_path, monkeypatch):
    compiled = []

    def compile_source(source):
        compiled.append(source)
        return source.encode()

    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    for compiler in ("one", "one", "other"):
        assert compile_cached("text", compiler, compile_source) == b"text"
    assert len(compiled) == 2
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert compile_cached("text", "one", compile_source) == b"text"
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(path / "under a file"))
    assert compile_cached("text", "one", compile_source) == b"text"
    assert len(compiled) == 4


def test_device_info_describes_or_explains_each_back_end(device):
    infos = pb.device_info()
    assert {info.backend for info in infos} == {"cpu", "cuda", "webgpu"}
    assert [info.name for info in infos if info.problem is None] == pb.devices()
    (present,) = (info for info in infos if info.name == device)
    assert present.model
    assert pb.float32 in present.dtypes
