"""What only the WebGPU back end has: its limits, its queue, its caches and its adapters."""

import os
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from programs import portable_webgpu, run_plan
from pullback.backends import get_device
from pullback.compiler.lowering import new_builder
from pullback.compiler.program import place
from pullback.compiler.runner import bind
from pullback.kernels.pointwise.elementwise import launch_elementwise
from pullback.ops.arithmetic import Add
from pullback.tensors.host import download, upload

pytestmark = pytest.mark.parametrize("device", ["webgpu"], indirect=True)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets up a Linux process")


@pytest.fixture
def portable(device):
    return portable_webgpu()


def python(script, **environment):
    """The output of a script that must exit cleanly and write nothing to stderr."""
    inherited = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=inherited | environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


# Limits.


@pytest.mark.parametrize("groups", [65535, 65536, 3 * 65535 + 2])
def test_every_group_of_a_long_grid_runs_once(portable, groups):
    def kernel(k, visits):
        k.barrier()
        visits.buffer.atomic("add", k.group, 1)

    visits = np.zeros(groups + 8, np.int32)
    (visits,) = run_plan(portable, lambda p, x: p.launch(kernel, groups, x), visits)
    np.testing.assert_array_equal(visits, np.arange(groups + 8) < groups)


def test_a_tensor_may_fill_a_binding_but_not_pass_it(portable):
    assert pb.full((2**25,), 3.0, device=portable)[-1].item() == 3
    with pytest.raises(pb.PullbackError, match="at most 134,217,728 bytes"):
        pb.zeros(2**25 + 1, device=portable)


def test_float64_is_refused(device):
    with pytest.raises(TypeError, match="webgpu has no float64"):
        pb.ones(3, device=device).to(pb.float64)


def test_long_reductions(portable):
    """The software adapter would silently cut short a loop of more than 65,535 steps."""
    values = np.random.default_rng(0).integers(-3, 4, (1_000_003, 3)).astype(np.float32)
    x = pb.tensor(values, device=portable)
    assert x.sum().item() == values.sum()
    np.testing.assert_array_equal(x.sum(0).numpy(), values.sum(0))
    np.testing.assert_array_equal(x.to(pb.int64).sum(0).numpy(), values.sum(0))


def test_a_long_loop_is_never_cut_short_in_silence(device):
    def kernel(k, x):
        total = k.variable(0, pb.int32)
        for step in k.range(x.load((0,))):
            total.value ^= step
        x.store((0,), total.value)

    def run(steps):
        return run_plan(device, lambda p, x: p.launch(kernel, 1, x), np.int32([steps]))[0].item()

    if "llvmpipe" in get_device(device).model:
        with pytest.raises(pb.PullbackError, match="stopped a kernel after 65,535 steps"):
            run(100_001)
    else:
        assert run(100_001) == 100_000
    assert run(60_001) == 60_000


def add_up(k, out, vectors, scalars, unused):
    terms = [x.load((k.thread,)) for x in vectors] + [x.load(()) for x in scalars]
    out.store((k.thread,), sum(term.to(out.dtype) for term in terms))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, np.int64])
def test_scalars_and_unused_buffers_take_no_storage_binding(portable, dtype):
    places = [0, 1, 2, 3, 31, 32, 63, 64, 129, 255, 299]

    def plan(p, out, x, table):
        scalars = [table.narrow(0, place, 1).with_axes([]) for place in places]
        p.launch(add_up, 1, out, [x] * 7, scalars, [x] * 3, threads=4)

    x, table = np.arange(4, dtype=np.float32), np.arange(300).astype(dtype)
    out, _, _ = run_plan(portable, plan, x, x, table)
    np.testing.assert_array_equal(out, 7 * x + table[places].astype(np.float32).sum())


def test_a_kernel_with_too_many_buffers_is_refused(portable):
    x = np.zeros(4, np.float32)
    with pytest.raises(pb.PullbackError, match="add_up: needs 9 storage buffers; WebGPU allows 8"):
        run_plan(portable, lambda p, out, x: p.launch(add_up, 1, out, [x] * 8, [], []), x, x)


def test_adam_on_a_gradient_in_another_layout(portable):
    def step(device):
        values = np.random.default_rng(0).normal(size=(2, 6, 6)).astype(np.float32)
        weight = pb.tensor(values[0], device=device, requires_grad=True)
        weight.grad = pb.tensor(values[1], device=device).permute([1, 0])
        pb.optim.Adam([weight], lr=0.1, weight_decay=0.1).step()
        return weight.detach().numpy()

    np.testing.assert_allclose(step(portable), step("cpu"), atol=1e-6)


@pytest.mark.parametrize("known_when_bound", [True, False])
def test_one_allocation_may_be_both_read_and_written(portable, known_when_bound):
    p = new_builder(get_device(portable))
    array = upload(np.arange(24, dtype=np.float32), p.device)
    source, other = p.argument(array.layout), p.argument(array.layout)
    out = source if known_when_bound else other
    inputs = [source.narrow(0, 0, 8), source.narrow(0, 8, 8)]
    launch_elementwise(p, Add(), pb.float32, inputs, [out.narrow(0, 16, 8)])
    bind(place(p, ()))[0]([array, array], 0)
    assert download(array).tolist() == [*range(16), *range(8, 24, 2)]


# The queue and the caches.


def test_an_upload_does_not_overtake_queued_work_on_its_block(device):
    """Each input dies at once, so the next one is written to the same block."""
    doubled = [pb.tensor([i, -i], device=device) * 2 for i in range(300)]
    assert [x.numpy().tolist() for x in doubled] == [[2 * i, -2 * i] for i in range(300)]


def test_more_dispatches_than_are_ever_in_flight(device):
    x = pb.zeros(5, device=device)
    for _ in range(3000):
        x = x + 1
    assert x.numpy().tolist() == [3000] * 5


def test_copies_of_any_size_and_start(device):
    values = np.random.default_rng(0).integers(0, 256, (17 << 20) + 3, np.uint8)
    x = pb.tensor(values, device=device)
    for start, stop in [(0, None), (1, None), (3, 4), (2, 9)]:
        np.testing.assert_array_equal(x[start:stop].numpy(), values[start:stop])


def test_threads_share_a_device(device):
    def count(start):
        x = pb.tensor([start] * 7, device=device)
        for step in range(200):
            x = x + pb.tensor([1] * 7, device=device)
            assert step % 20 or x.sum().item() == 7 * (start + step + 1)
        return x.numpy().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [[200 + start] * 7 for start in range(8)]


def test_a_released_buffer_finishes_its_work_and_is_then_freed(device):
    x = pb.tensor(np.ones(1000, np.float32), device=device)
    y, buffer = x * 3, weakref.ref(x._array.block.handle)
    memory = get_device(device).memory
    memory.share(x._array)
    del x
    memory._drain(memory._retired, 0)
    assert y.numpy().tolist() == [3] * 1000
    assert buffer() is None


def test_caches_are_bounded(device, monkeypatch):
    monkeypatch.setattr("pullback.backends.webgpu.device._MOST_REMEMBERED", 8)
    opened, x = get_device(device), pb.ones(3, device=device)
    kept = [x + x for _ in range(50)]
    assert max(len(opened._dispatches), len(opened._bind_groups)) <= 8
    assert all(y.numpy().tolist() == [2] * 3 for y in kept)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_aligned_elementwise_accesses_are_vectors(device, dtype):
    from pullback.backends.webgpu.emit import Dialect, emit_wgsl

    p = new_builder(get_device(device))
    x = p.argument(upload(np.zeros(99, dtype), p.device).layout)
    p.apply(Add(), x, x)
    source = emit_wgsl(p.launches[0].kernel, Dialect(component_stores=True), frozenset()).source
    assert source.count("array<vec2<" if dtype is np.uint8 else "array<vec4<") == 3


# Processes and adapters.


def test_exit_with_work_pending_is_quiet(device):
    python("""
        import pullback as pb
        x = pb.ones(1 << 20, device="webgpu")
        for _ in range(100):
            x = x + 1
    """)


@on_linux
def test_an_inherited_device_raises_and_the_parent_goes_on(device):
    output = python("""
        import os, sys
        import pullback as pb
        x = pb.ones(3, device="webgpu")
        y = x + x
        if os.fork() == 0:
            for use in (lambda: x + x, y.numpy, lambda: pb.tensor([1], device="webgpu")):
                try:
                    use()
                except pb.PullbackError as error:
                    print(error)
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]), y.sum().item())
    """)
    refusal = "WebGPU cannot be used after fork; start workers with 'spawn'"
    assert output.splitlines() == [refusal] * 3 + ["3 6.0"]


@on_linux
def test_running_out_of_memory_can_be_survived(device):
    if not get_device(device).model.endswith(" (software)"):
        pytest.skip("only a software adapter's memory can be limited")
    output = python("""
        import resource
        import pullback as pb
        from pullback.backends import get_device
        x = pb.ones(3, device="webgpu")
        x.sum().item()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
        try:
            [get_device("webgpu").empty((2**25,), pb.float32) for _ in range(64)]
        except MemoryError as error:
            print(error)
        print(x.sum().item())
    """)
    assert "webgpu is out of memory: asked for 134,217,728 bytes" in output
    assert output.endswith("3.0\n")


@on_linux
@pytest.mark.parametrize(
    ("setup", "advice"),
    [("pass", "mesa-vulkan-drivers"), ("sys.modules['wgpu'] = None", "pip install '.[webgpu]'")],
)
def test_a_missing_part_is_named(device, setup, advice):
    script = f"""
        import sys
        import pullback as pb
        {setup}
        try:
            pb.ones(1, device="webgpu")
        except pb.PullbackError as error:
            print(error)
    """
    assert advice in python(script, VK_DRIVER_FILES=os.devnull, VK_ICD_FILENAMES=os.devnull)


def test_each_gpu_is_listed_once_and_software_last(device):
    from pullback.backends.webgpu.native import Adapter, arrange, lib

    vulkan, direct3d = lib.WGPUBackendType_Vulkan, lib.WGPUBackendType_D3D12
    discrete, integrated = lib.WGPUAdapterType_DiscreteGPU, lib.WGPUAdapterType_IntegratedGPU
    found = [
        Adapter("software", "llvmpipe", lib.WGPUAdapterType_CPU, vulkan, (0, 0)),
        Adapter("unknown", "Virtual", lib.WGPUAdapterType_Unknown, vulkan, (4, 1)),
        Adapter("integrated", "Iris", integrated, direct3d, (1, 1)),
        Adapter("first again", "Radeon (TM)", discrete, direct3d, (2, 1)),
        Adapter("first", "Radeon", discrete, vulkan, (2, 1)),
        Adapter("its twin", "Radeon", discrete, vulkan, (2, 1)),
    ]
    listed = [adapter.handle for adapter in arrange(found)]
    assert listed == ["first", "its twin", "integrated", "unknown", "software"]


def test_an_index_past_the_last_adapter(device):
    with pytest.raises(pb.PullbackError, match="there is no webgpu:99"):
        pb.ones(1, device="webgpu:99")
