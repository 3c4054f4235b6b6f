"""Winograd's algorithm, forced onto small layers with every option that it takes."""

import random

import numpy as np
import pytest

import pullback as pb
import table
from foreign import compiling_device
from pullback.autodiff import dispatch
from pullback.kernels.convolution.winograd import planners
from table import In, case, channels_last

STRICT = {"precision": "highest"}


@pytest.fixture
def forced(monkeypatch):
    """Any layer that can take it does, in several slabs."""
    monkeypatch.setattr(planners, "_LEAST_WORK", 0)
    monkeypatch.setattr(planners, "_WORTHWHILE", 100)
    for name in ("_CPU", "_GPU"):
        monkeypatch.setattr(planners, name, planners._Costs(0, 0, 30_000))
    dispatch._runner.cache_clear()
    yield
    dispatch._runner.cache_clear()


def names(work):
    with pb.profile(quiet=True) as profile:
        work()
    return [kernel.name for kernel in profile.kernels]


def drawn_layer(seed, device):
    draw = random.Random(seed)
    rank = (2, 2, 1, 2, 3)[seed % 5]
    taps = draw.sample([3, draw.choice([3, 3, 1]), 3][:rank], rank)
    inputs, outputs = draw.choice([9, 16, 35]), draw.choice([10, 16, 21])
    dilation = [draw.choice([1, 1, 2, 3]) for _ in taps]
    sizes = [2 * gap + draw.randint(2, (60, 19, 5)[rank - 1]) for gap in dilation]
    is_transposed = seed % 3 == 2
    options = {"padding": [draw.randint(0, 1 if is_transposed else 5) for _ in taps]}
    weight = (inputs, outputs) if is_transposed else (outputs, inputs)
    name = f"conv{'_transpose' * is_transposed}{rank}d"

    def function(m, *tensors):
        strict = STRICT if m is pb and device != "cpu" else {}
        return getattr(m, name)(*tensors, dilation=dilation, **options, **strict).tanh()

    shape = (draw.randint(1, 3), inputs, *sizes)
    x = draw.choice([In(shape), channels_last(*shape)])
    return case(f"drawn-{seed}", function, x, In((*weight, *taps), -0.1, 0.1), (outputs,))


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("seed", range(10))
def test_drawn_layers_match_pytorch(seed, device, is_software):
    if is_software and seed > 2:
        pytest.skip("a software adapter compiles too slowly for more draws")
    row, wrap = drawn_layer(seed, device), pb.jit if seed % 2 else lambda fn: fn
    dtype = pb.bfloat16 if seed == 6 and device == "cpu" else pb.float32
    table.check(row, dtype, device, higher=False, wrap=wrap)
    used = names(lambda: table.with_gradients(row, *table.make_inputs(row, dtype, device)))
    assert used.count("from_points") >= 3


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("shape", [(1, 16, 13, 9, 10), (5, 9, 2, 5, 6)])
def test_a_volume_is_tiled_plane_by_plane(shape, device, is_software):
    if is_software:
        pytest.skip("a software adapter compiles it too slowly")

    def function(m, x, weight):
        return m.conv3d(
            x, weight, padding=(2, 1, 0), **(STRICT if m is pb and device != "cpu" else {})
        )

    row = case("volume", function, channels_last(*shape), In((10, shape[1], 3, 3, 3), -0.1, 0.1))
    table.check(row, pb.float32, device, higher=False)


@pytest.mark.usefixtures("forced")
def test_it_compiles_for_cuda():
    pytest.importorskip("cuda.bindings")
    device = compiling_device("sm_90")
    assert table.run(drawn_layer(0, device), pb.float32, device, False, pb.jit).values


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
@pytest.mark.parametrize("planes", [(), (4,)])
def test_results_are_finite_just_where_the_direct_sums_are(planes, value, device, is_software):
    if planes and is_software:
        pytest.skip("a software adapter compiles it too slowly")
    rng, strict = np.random.default_rng(0), {} if device == "cpu" else STRICT
    x, weight = (
        rng.normal(size=(2, 16, *planes, 12, 13)),
        rng.uniform(0.1, 0.2, (16, 16, 3, 3, 3)[: 4 + len(planes)]),
    )
    x[(1, 3, 2)[: 2 + len(planes)]][5, 6] = value
    convolve = pb.conv3d if planes else pb.conv2d
    expected = convolve(pb.tensor(x), pb.tensor(weight), padding=1).numpy()
    given = [pb.tensor(y, dtype=pb.float32, device=device) for y in (x, weight)]
    found = convolve(*given, padding=1, **strict).numpy()
    table.assert_close(found, expected, 1e-5)


def test_a_wide_layer_takes_it_with_the_stated_error_unless_told_not_to(threads):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 64, 30, 31)), rng.normal(size=(64, 64, 3, 3))
    given = [pb.tensor(y, dtype=pb.float32) for y in (x, weight)]
    exact = pb.conv2d(*(y.double() for y in given), padding=1).numpy()
    runs = []
    for count in 1, 3:
        threads(count)
        runs.append(pb.conv2d(*given, padding=1).numpy())
    assert runs[0].tobytes() == runs[1].tobytes()
    assert np.linalg.norm(runs[0] - exact) < 1.5e-6 * np.linalg.norm(exact)
    assert "to_points" in names(lambda: pb.conv2d(*given))
    assert "to_points" not in names(lambda: pb.conv2d(*given, **STRICT))
