"""After each kind of fault, and under each kind of strain, the engine goes on working."""

import re

import pytest

import pullback as pb
from processes import needs_posix, run_python

pytestmark = pytest.mark.slow


def run(scenario, *arguments, **environment):
    return run_python(f"import scenarios; scenarios.{scenario}(*{arguments})", **environment)


def impossible(device):
    """A count of float32 that `device` cannot even reserve, but that a GPU can still index."""
    return {"cpu": 2**50, "cuda": 2**37, "webgpu": 2**30}[device]


@pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])
def test_running_out_of_memory_gives_the_size_and_changes_nothing(device, wrap):
    x = pb.ones(1, device=device, requires_grad=True)
    optimiser = pb.optim.SGD([x], lr=0.25, momentum=0.5)

    @wrap
    def step(count):
        optimiser.zero_grad()
        wide = x.detach().expand(count) + 1
        x.sum().backward()
        optimiser.step()
        return wide

    count = impossible(device)
    for _ in range(2):
        with pytest.raises(MemoryError, match=device) as caught:
            step(count)
        asked = re.search("(?:asked for|a buffer of) ([0-9,]+)", str(caught.value))[1]
        assert 0 <= int(asked.replace(",", "")) - 4 * count < 4096  # Small results may share it.
        assert isinstance(caught.value, pb.PullbackError)
    assert step(2).tolist() == [2.0, 2.0]
    assert x.item() == 0.75


def test_a_copy_too_large_for_the_host_gives_its_size(device):
    with pytest.raises(pb.PullbackError, match=f"out of memory: asked for {2**52:,} bytes"):
        pb.ones(1, device=device).expand(2**50).numpy()


@needs_posix
def test_ctrl_c_is_never_lost_and_a_jitted_step_is_whole_or_absent(device):
    run("interrupt_training", device, 500 if device == "cpu" else 100)


@needs_posix
def test_ctrl_c_while_tracing_and_compiling(tmp_path):
    run("interrupt_compiling", "cpu", 40, PULLBACK_CACHE_DIR=str(tmp_path))


@needs_posix
def test_ctrl_c_in_a_finaliser_is_not_lost(tmp_path):
    run("interrupt_finalisers", PULLBACK_CACHE_DIR=str(tmp_path))


def test_dropping_tensors_and_kernels_runs_no_python_that_could_lose_ctrl_c(device):
    assert run("drop_everything", device) == []


@needs_posix
def test_forked_workers_use_and_compile_jitted_functions():
    run("use_workers", "fork", "cpu")


@needs_posix
def test_spawned_workers_use_any_device(device):
    run("use_workers", "spawn", device)


@needs_posix
def test_a_fork_waits_for_threads_that_are_compiling(tmp_path):
    run("fork_while_threads_compile", 10, PULLBACK_CACHE_DIR=str(tmp_path))


@needs_posix
@pytest.mark.parametrize(
    ("module", "first_use"),
    [
        ("pullback.tracing.jitted", "pb.jit(pb.sin)(pb.ones(2))"),
        ("joblib", "pb.jit(pb.sin)(pb.ones(2))"),
        ("pullback.kernels.registry", "pb.ones(2).sin()"),
        ("pullback.optim", "import pullback.optim"),
    ],
)
def test_a_fork_waits_for_lazy_imports(module, first_use):
    run_python(f"import forks; forks.fork_during_an_import({module!r}, {first_use!r})")


@needs_posix
def test_a_forked_child_does_not_inherit_the_lock_of_a_cached_property():
    run_python("import forks; forks.fork_inside_a_cached_property()")


@needs_posix
def test_long_tapes_need_no_recursion(device, is_software):
    run("long_tapes", device, *((4000, 100) if is_software else (100_000, 1200)))


@needs_posix
def test_a_thousand_image_sizes_stop_compiling_and_stop_growing():
    kernels, pool, process = measure_sizes("cpu", 1000)
    assert kernels[-1] <= min(50, kernels[1] + 3)
    assert pool[-1] < 100 << 20
    assert process[-1] - process[2] < 15 << 20
    assert process[-1] - process[0] < 80 << 20


@needs_posix
def test_image_sizes_share_their_gpu_kernels(device, is_software):
    if device == "cpu" or is_software:
        pytest.skip("needs a GPU")
    kernels, pool, _ = measure_sizes(device, 100)
    assert kernels[-1] < 120  # There are some twenty launches for each size.
    assert pool[-1] < 400 << 20


def measure_sizes(device, count):
    figures = list(map(int, run("many_sizes", device, count)))
    return figures[0::3], figures[1::3], figures[2::3]
