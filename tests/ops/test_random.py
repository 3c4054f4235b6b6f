import json

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device
from processes import needs_posix, run_python
from pullback.autodiff import dispatch

COUNT = 200_000


def test_the_cipher_gives_its_published_answer(device):
    """Threefry-2x32-20 turns a zero key and counter into 6b200159 99ba4efe."""
    bits = dispatch.apply(pb.ir.Random((1,), "bits", pb.int64), pb.tensor(0, device=device))
    assert bits.item() == 0x6B20015999BA4EFE >> 1


def test_a_seed_fixes_the_stream_on_every_device_and_thread_count(device, threads):
    def draw(seed, on):
        pb.manual_seed(seed)
        return [pb.rand(COUNT, device=on).numpy() for _ in range(2)]

    threads(1)
    first, second = draw(5, "cpu")
    threads(3)
    np.testing.assert_array_equal(draw(5, device), [first, second])
    for other in (second, draw(6, device)[0]):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.01


@pytest.mark.parametrize("dtype", [pb.float32, pb.float16, pb.bfloat16], ids=str)
def test_uniform_numbers_fill_zero_to_one_and_never_reach_it(dtype, device):
    pb.manual_seed(0)
    values = pb.rand(COUNT, dtype=dtype, device=device).float().numpy()
    assert 0 <= values.min() < 0.01
    assert 0.99 < values.max() < 1
    np.testing.assert_allclose(np.histogram(values, 8, (0, 1))[0], COUNT / 8, rtol=0.03)


def test_normal_numbers_have_the_moments_of_a_gaussian(device):
    pb.manual_seed(0)
    for x in (pb.randn(COUNT, device=device), pb.randn_like(pb.zeros(COUNT, dtype=pb.float64))):
        moments = [np.mean(x.numpy().astype(np.float64) ** power) for power in (1, 2, 3, 4)]
        np.testing.assert_array_less(
            np.abs(np.subtract(moments, [0, 1, 0, 3])), [0.01, 0.015, 0.04, 0.1]
        )


def test_randint_covers_its_range(device):
    pb.manual_seed(0)
    assert np.unique(pb.randint(-2, 3, (500,), device=device).numpy()).tolist() == [-2, -1, 0, 1, 2]
    assert np.unique(pb.randint(2, (9, 9), device=device).numpy()).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [pb.float32, pb.float64, pb.float16, pb.bfloat16], ids=str)
def test_constructors_compile_for_cuda(dtype):
    pytest.importorskip("cuda.bindings")
    options = {"dtype": dtype, "device": compiling_device("sm_90")}
    made = pb.rand(9, **options), pb.randn(9, **options), pb.arange(9, **options)
    assert [x.shape for x in (*made, pb.randint(3, (9,), **options))] == [(9,)] * 4


@needs_posix
@pytest.mark.slow
def test_each_worker_has_its_own_stream_however_it_starts():
    def run(method):
        code = f"import subprocess, sys; subprocess.run([sys.executable, 'workers.py', {method!r}])"
        return json.loads(*run_python(code))

    drawn = run("fork")
    assert len({*drawn["first"], *drawn["second"], drawn["parent"], drawn["reseeded"]}) == 6
    assert drawn["resumed"] == drawn["second"][:1]
    pb.manual_seed(2)
    assert drawn["parent"] == drawn["seeded"] == pb.randint(2**62, ()).item()
    assert run("spawn") == run("forkserver") == drawn


@needs_posix
@pytest.mark.slow
def test_workers_differ_when_their_parent_has_not_imported_pullback():
    code = """
        import multiprocessing
        def work():
            import pullback as pb
            print(pb.rand(()).item())
        for _ in range(2):
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
    """
    assert len(set(run_python(code))) == 2


def test_a_trace_refuses_to_freeze_a_draw_unless_the_function_does():
    def seeded(x):
        pb.manual_seed(4)
        return pb.dropout(x)

    x = pb.ones(50)
    with pytest.raises(pb.PullbackError, match="would repeat"):
        pb.trace(pb.nn.Dropout(), x)
    assert pb.trace(pb.nn.Dropout().eval(), x)(x).tolist() == x.tolist()
    assert pb.trace(seeded, x)(x).tolist() == seeded(x).tolist()


def test_the_normal_distribution(device):
    pb.manual_seed(0)
    loc = pb.tensor([1.0, -2.0], device=device, requires_grad=True)
    normal = pb.distributions.Normal(loc, 0.5)
    drawn = normal.sample((4000,))
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [[1, -2], [0.5, 0.5]], atol=0.03)
    assert not drawn.requires_grad
    assert pb.grad(normal.rsample((3,)).sum(), loc)[0].tolist() == [3, 3]
    density = np.exp(-2) / (0.5 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(normal.log_prob(loc + 1).exp(), density, rtol=1e-5)
