"""Importing, threads, processes and the allocator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from processes import needs_posix, run_python
from pullback.backends import get_device
from pullback.backends.allocator import Allocator
from pullback.backends.array import Block


def test_import_loads_no_back_end_and_no_heavy_library():
    loaded = run_python("import sys, pullback; print(*sys.modules)")
    heavy = {"torch", "llvmlite", "wgpu", "matplotlib", "onnx", "mpi4py", "safetensors"}
    heavy |= {"cuda.bindings", "joblib"}
    assert not heavy & set(loaded)
    assert not {"pullback.compiler.passes", "pullback.kernels.registry"} & set(loaded)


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


def test_threads_that_share_a_leaf_lose_no_gradient(device):
    x = pb.ones(10_000, device=device, requires_grad=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (x * 1.0).sum().backward(), range(200)))
    assert set(x.grad.tolist()) == {200.0}


def test_threads_can_trace_train_and_profile_at_once(device):
    def train(number):
        x = pb.ones(300, device=device, requires_grad=True)
        optimiser = pb.optim.SGD([x], lr=0.125)

        @pb.jit
        def step():
            optimiser.zero_grad()
            (pb.checkpoint(pb.abs, x) * -float(number)).sum().backward()
            optimiser.step()

        with pb.profile(quiet=True) as profile:
            for _ in range(8):
                step()
        return set(x.tolist()), len(profile.kernels)

    alone = train(2)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(train, range(2, 10)))
    assert together == [({1.0 + number}, alone[1]) for number in range(2, 10)]


def test_threads_may_outlive_the_main_one():
    code = """
        import threading, pullback as pb
        def compile_late():
            threading.main_thread().join()
            print(pb.jit(lambda x: x + x)(pb.ones(())).item())
        def never_end():
            while True:
                pb.ones(1 << 20).sum()
        threading.Thread(target=never_end, daemon=True).start()
        threading.Thread(target=compile_late).start()
    """
    assert run_python(code) == ["2.0"]


@needs_posix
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


def test_programs_that_run_in_turn_share_their_scratch():
    heap = Heap(2**60)
    sources = [heap.allocator.scratch(None, megabytes << 20) for megabytes in (32, 96, 64)]
    for _ in range(3):
        assert all(source().block.size >= 32 << 20 for source in sources)
    assert (heap.used, heap.calls) == (96 << 20, 2)
    held = sources[2]()
    assert sources[1]().address != held.address


def test_cached_memory_counts_as_available_until_it_is_given_back():
    memory = get_device("cpu").memory
    pb.empty(2**24)
    assert pb.available_memory("cpu") > memory.cached_bytes >= 2**26
    pb.empty_cache("cpu")
    assert memory.cached_bytes == 0


def test_the_cache_is_emptied_before_memory_runs_out():
    heap = Heap(4096)
    heap.take(2048)
    kept = heap.take(4096)
    with pytest.raises(MemoryError, match="heap is out of memory: asked for 10 bytes"):
        heap.take(10)
    del kept
    assert heap.take(10).block.size == 256


def test_garbage_is_collected_before_memory_runs_out():
    heap = Heap(4096)
    cycle = [heap.take(4096)]
    cycle.append(cycle)
    del cycle
    assert heap.take(4096).block.size == 4096


def test_exported_memory_is_released_but_never_reused():
    heap = Heap(4096)
    heap.allocator.share(heap.take(4096).view(None))
    assert heap.take(4096).address == 2


def test_device_info_describes_or_explains_each_back_end(device):
    infos = pb.device_info()
    assert {info.backend for info in infos} == {"cpu", "cuda", "webgpu"}
    assert [info.name for info in infos if info.problem is None] == pb.devices()
    (present,) = (info for info in infos if info.name == device)
    assert present.model
    assert pb.float32 in present.dtypes


def test_memory_that_dies_in_a_cycle_can_be_used_again(device):
    """The collector finalises all of a cycle, even what a finaliser has put back in the pool."""
    code = f"""
        import gc, numpy as np, pullback as pb
        for number in range(20):
            cycle = [pb.tensor(np.full(1000, number), device={device!r}) for _ in range(4)]
            assert cycle[0].tolist() == [number] * 1000
            cycle.append(cycle)
            del cycle
            gc.collect()
        print((pb.tensor(np.ones(1000, int), device={device!r}) + 1).sum().item())
    """
    assert run_python(code) == ["2000"]
