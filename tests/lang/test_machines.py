"""Other operating systems, containers, and installs that are broken."""

import ctypes
import os
import threading

import pytest

import pullback as pb
import table
from cases import CASES
from foreign import MACHINES, SYSTEMS, compiling_device
from objects import undefined_symbols
from processes import run_python
from pullback.backends import cores, get_device
from pullback.backends.cpu.pool import _source as pool_source

every_system = pytest.mark.parametrize("system", MACHINES | SYSTEMS)


@every_system
@pytest.mark.parametrize("name", ["matmul", "conv-dense", "grid_sample-volume", "casts"])
def test_large_kernels_need_no_symbol_that_the_system_lacks(system, name):
    """The device checks each. A frame of over a page makes LLVM probe the stack."""
    if name == "casts" and not (MACHINES | SYSTEMS)[system].converts_float16:
        pytest.skip("float16 needs F16C")
    (row,) = (row for row in CASES if row.name == name)
    assert table.run(row, row.dtypes[0], compiling_device(system), higher=False).values


@every_system
@pytest.mark.parametrize("dtype", [pb.float32, pb.float64], ids=str)
def test_mathematics_needs_no_symbol_that_the_system_lacks(system, dtype):
    """In one kernel, where LLVM may join two calls into one of another function."""
    unary = "acos asin atan ceil cos cosh erf erfc exp expm1 floor log log1p round sin sinh sqrt"

    @pb.jit
    def everything(x, y):
        terms = [getattr(pb, name)(x) for name in [*unary.split(), "tan", "tanh", "trunc"]]
        return sum(terms, pb.atan2(x, y) + x**y + 2**x + 10**x + x % y + pb.lerp(x, y, 0.3))

    x = pb.zeros(64, dtype=dtype, device=compiling_device(system))
    assert everything(x, x + 1).shape == x.shape


@every_system
def test_the_thread_pool_needs_only_its_locks(system):
    machine = (MACHINES | SYSTEMS)[system]
    binary = machine.compile(pool_source(machine))
    others = {
        name for name in undefined_symbols(binary.data) if not hasattr(ctypes.pythonapi, name)
    }
    assert others == {"acquire_lock", "release_lock"}


def test_kernels_link_and_run_as_they_would_on_windows():
    code = """
        import pullback as pb
        from pullback.backends.cpu.machine import Machine
        Machine.has_jit_link = False
        x = pb.ones(1, 1, 300, 300, requires_grad=True)
        pb.warp(x.exp().log(), pb.zeros(1, 2, 300, 300)).sum().backward()
        print(round(x.grad.sum().item()))
    """
    assert run_python(code, PULLBACK_CACHE_DIR=os.devnull) == ["90000"]


def test_the_last_worker_wakes_a_caller_that_has_gone_to_sleep(threads):
    """A worker's task ends only once the caller sleeps, and the caller's once a worker has one."""
    threads(2)
    pool, caller, ran = get_device("cpu").pool, threading.get_ident(), []
    pool.start()
    claimed, never = threading.Event(), threading.Event()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    def kernel(arguments, first, end):
        if threading.get_ident() == caller:
            claimed.wait()
        else:
            claimed.set()
            while pool._rows[0, 8] % 2 == 0:  # The lowest bit of `pending`.
                never.wait(0.001)
        ran.append(first)

    step = (ctypes.c_int64 * 3)(ctypes.cast(kernel, ctypes.c_void_p).value, 0, 2)
    for _ in range(20):
        claimed.clear(), ran.clear()
        pool.launch_all(pool.address, step, ctypes.c_int64(1), None)
        assert sorted(ran) == [0, 1]


@pytest.mark.parametrize(
    ("asked", "threads"),
    [("1", 1), (" 3 ", 3), ("4,2", 4), ("64", 8), ("0", 8), ("-1", 8), ("", 8), ("many", 8)],
)
def test_omp_num_threads_lowers_the_count_of_threads(asked, threads, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert cores.default_threads() == threads


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has cgroups")
@pytest.mark.parametrize(("asked", "threads"), [("", "3"), ("2", "2")])
def test_the_pool_keeps_to_a_containers_quota_on_a_large_host(asked, threads):
    code = """
        import builtins, io, os
        quota, exists, read = "/sys/fs/cgroup/cpu.max", os.path.exists, open
        os.cpu_count, os.sched_getaffinity = lambda: 96, lambda _: set(range(96))
        os.path.exists = lambda path: path == quota or exists(path)
        builtins.open = lambda path, *rest, **options: (
            io.StringIO("250000 100000") if path == quota else read(path, *rest, **options)
        )
        import pullback as pb
        print(pb.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS=asked) == [threads]


def test_the_cpu_can_be_opened_after_the_main_thread_has_ended():
    code = """
        import threading, pullback as pb
        def open_late():
            threading.main_thread().join()
            print(pb.ones(1 << 20).sum().item())
        threading.Thread(target=open_late).start()
    """
    assert run_python(code) == ["1048576.0"]


@pytest.mark.parametrize("exists", [True, False], ids=["damaged", "absent"])
def test_a_webgpu_library_that_cannot_load_is_explained(exists, tmp_path):
    pytest.importorskip("wgpu")
    if exists:
        (tmp_path / "library").write_text("not a library")
    code = """
        import pullback as pb
        print("webgpu" in pb.devices(), pb.device_info()[-1].problem)
    """
    said = " ".join(run_python(code, WGPU_LIB_PATH=str(tmp_path / "library")))
    assert said.startswith("False WebGPU is unavailable: wgpu could not load its library")
