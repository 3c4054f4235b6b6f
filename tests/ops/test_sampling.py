"""Grid sampling: every option against its definition, and the faults that other libraries have."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pullback as pb
import table
from cases.sampling import CASES, around, sample, sampling, smooth, splatting, warp, warping
from foreign import MACHINES, CompilingDevice, compiling_device
from pullback.autodiff.dispatch import apply
from pullback.backends import get_device
from pullback.backends.cuda.compiler import cuda_target
from pullback.backends.webgpu.device import TARGET
from pullback.compiler import store
from pullback.compiler.lowering import new_builder
from pullback.dtypes import to_numpy
from pullback.functional.sampling import read_op
from pullback.ir import GridSampleBackward
from pullback.kernels.sampling import nearby, planners, splat_cpu, splat_gpu, sum_layout
from pullback.planning.builder import PlanBuilder
from table import In, assert_close, channels_last

MODES = ("nearest", "bilinear", "bicubic")
PADDINGS = ("zeros", "border", "reflection", "circular")
INF, NAN = np.inf, np.nan
USUAL = {"mode": "linear", "padding_mode": "zeros", "corners": False, "fill": 0, "normalized": True}


def passes(device, x, grid, dout=None, dtype=pb.float32, **options):
    """The samples, dinput and dgrid, as arrays. dout is ones unless it is given."""
    x, grid = (pb.tensor(np.asarray(a), dtype=dtype, device=device) for a in (x, grid))
    out = pb.grid_sample(x, grid, **options)
    dout = pb.tensor(np.ones(out.shape) if dout is None else dout, dtype=dtype, device=device)
    return [y.numpy() for y in (out, *pb.grid_sample_backward(dout, x, grid, **options))]


def expected_passes(x, grid, dout, function=sample, **options):
    x, grid = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, grid))
    out = function(x, grid, **options)
    grads = torch.autograd.grad(out, (x, grid), torch.tensor(dout, dtype=torch.float64))
    return [y.detach().numpy() for y in (out, *grads)]


def uniform(seed, *shape, low=-1.0, high=1.0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


# Every option.


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", PADDINGS[:3])
@pytest.mark.parametrize(
    ("mode", "sizes"), [(m, (1, 5)) for m in MODES] + [("bicubic", (4, 2)), ("bilinear", (2, 3, 4))]
)
def test_the_reference_is_pytorchs(mode, sizes, padding_mode, align_corners):
    points = (3,) * len(sizes)
    arrays = (
        uniform(0, 2, 2, *sizes),
        4 * uniform(1, 2, *points, len(sizes)),
        uniform(2, 2, 2, *points),
    )
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    ours, theirs = (expected_passes(*arrays, f, **options) for f in (sample, F.grid_sample))
    np.testing.assert_allclose(*(np.concatenate(x, None) for x in (ours, theirs)), atol=1e-12)


@pytest.mark.parametrize(
    ("align_corners", "normalized"), [(False, True), (True, True), (True, False)]
)
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", [*MODES, "bspline"])
def test_each_mode_and_padding_on_short_and_long_axes(
    mode, padding_mode, align_corners, normalized
):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    options |= {"normalized": normalized, "fill": 0.5 * (padding_mode == "zeros")}
    for size in (2, 3, 8, 1):
        x, dout = uniform(0, 2, 2, size), uniform(1, 2, 2, 90)
        grid = uniform(2, 2, 90, 1) * (5 if normalized else 3 * size)
        ours = passes("cpu", x, grid, dout, **options)
        for a, b in zip(ours, expected_passes(x, grid, dout, **options), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


ON_THE_CPU = [
    sampling("tricubic", (1, 2, 5, 6, 7), around(1, 1, 2, 3, 3), mode="cubic"),
    sampling("bicubic", (1, 1, 7, 9), around(1, 3, 7, 2), second_order=True, mode="cubic"),
    sampling("few-channels-last", channels_last(2, 3, 20, 30), around(2, 5, 9, 2, reach=0.8)),
    sampling("repacked", (2, 9, 4, 5), around(2, 7, 9, 2), second_order=True),
    sampling("planar-grid", (2, 9, 6, 7), around(2, 5, 9, 2, order=(0, 3, 1, 2))),
    warping("volume", (2, 2, 4, 5, 11), around(2, 3, 4, 5, 11), True, padding_mode="reflection"),
]


@pytest.mark.parametrize("row", ON_THE_CPU, ids=lambda row: row.name)
def test_more_ranks_and_layouts(row):
    table.check(row, pb.float32, "cpu")


def test_third_order_and_forward_over_reverse(device):
    def third(m, grad, x, grid):
        out = m(x, grid, mode="bicubic", fill=0.25)
        for _ in range(3):
            dx, dgrid = grad((out * out).sum(), (x, grid), create_graph=True)
            out = dgrid + dx.sum()
        return dx, dgrid

    arrays = uniform(0, 1, 1, 6), uniform(1, 1, 5, 1)
    ours = [pb.tensor(a, device=device, requires_grad=True) for a in arrays]
    theirs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    results = third(pb.grid_sample, pb.grad, *ours), third(sample, torch.autograd.grad, *theirs)
    for a, b in zip(*results, strict=True):
        assert_close(a.detach().numpy(), b.detach().numpy(), 1e-4)

    def backward(m, x, grid, dout):
        return m.grid_sample_backward(dout, x, grid, mode="bicubic", fill=0.25)

    def reference(x, grid, dout):
        out = sample(x, grid, mode="bicubic", fill=0.25)
        return torch.autograd.grad(out, (x, grid), dout, create_graph=True)

    inputs = (1, 1, 6), around(1, 5, 1), (1, 1, 5)
    table.check(table.case("backward", backward, *inputs, reference=reference), pb.float32, device)


def test_views_act_as_packed_copies(device):
    x = pb.tensor(uniform(0, 2, 6, 9, 7), device=device)[:, ::2, 1:].transpose(2, 3)
    grid = pb.tensor(uniform(1, 1, 10, 6, 5), device=device)[:, ::2, :, 1::2].expand(2, 5, 6, 2)
    dout = pb.tensor(uniform(2, 3, 1, 1), device=device).expand(2, 3, 5, 6)
    ours = pb.grid_sample(x, grid), *pb.grid_sample_backward(dout, x, grid)
    for a, b in zip(ours, expected_passes(x.numpy(), grid.numpy(), dout.numpy()), strict=True):
        assert_close(a.numpy(), b, 1e-5)


@pytest.mark.parametrize(("batch", "channels", "points"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_nothing_to_sample(device, batch, channels, points):
    x, grid = np.ones((1, channels, 4, 4)), np.zeros((batch, points, 3, 2))
    out, dinput, dgrid = passes(device, x, grid)
    assert (out.shape, dinput.shape) == ((batch, channels, points, 3), x.shape)
    assert dgrid.shape == grid.shape
    assert not dinput.any()
    assert not dgrid.any()


# Splines.


@pytest.mark.parametrize(
    ("scipy_mode", "padding_mode", "align_corners", "sizes"),
    [
        ("mirror", "reflection", True, (3, 40, 5)),
        ("reflect", "reflection", False, (31, 40)),
        ("grid-wrap", "circular", False, (7,)),
    ],
)
def test_splines_are_scipys(scipy_mode, padding_mode, align_corners, sizes):
    ndimage, rank = pytest.importorskip("scipy.ndimage"), len(sizes)
    x, points = np.float64(uniform(0, *sizes)), np.float64(uniform(1, 50, rank) * 50)
    coefficients = pb.spline_filter(pb.tensor(x[None, None]), padding_mode, align_corners)
    expected = ndimage.spline_filter(x, mode=scipy_mode)
    np.testing.assert_allclose(coefficients.numpy()[0, 0], expected, atol=1e-13)
    grid = pb.tensor(points.reshape(*[1] * rank, 50, rank))
    out = pb.grid_sample(
        coefficients, grid, "bspline", padding_mode, align_corners, normalized=False
    )
    expected = ndimage.map_coordinates(x, points.T[::-1], mode=scipy_mode)
    np.testing.assert_allclose(out.numpy().ravel(), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("padding_mode", "align_corners"), [*((x, False) for x in PADDINGS), ("reflection", True)]
)
def test_a_spline_passes_through_every_pixel(device, padding_mode, align_corners):
    for sizes in ((1, 2), (3, 20)):
        x, field = pb.tensor(uniform(0, 2, 2, *sizes), device=device), pb.zeros(2, 2, *sizes)
        coefficients = pb.spline_filter(x, padding_mode, align_corners)
        options = {"padding_mode": padding_mode, "align_corners": align_corners}
        out = pb.warp(coefficients, field.to(device), "bspline", **options)
        assert_close(out.numpy(), x.numpy(), 2e-6)


# Splatting.

GRIDS = {
    "random": lambda rng, shape: rng.uniform(-1.2, 1.2, shape),
    "smooth": lambda rng, shape: np.sin(np.moveaxis(smooth(rng, np.roll(shape, 1)), 0, -1) / 3),
    "zoomed": lambda rng, shape: rng.uniform(-1, 1, shape) / 16,
    "collapsed": lambda rng, shape: np.full(shape, 2.0**-9),
}


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize(
    ("image", "points"),
    [
        (In((2, 1, 128, 128)), (200, 201)),
        (In((1, 1, 8, 8)), (100, 200)),
        (channels_last(1, 40, 32, 32), (50, 100)),
    ],
    ids=["thin", "dense", "deep"],
)
def test_splats_any_grid_with_the_same_bits(device, threads, image, points, kind):
    grid = In((2, *points, 2), values=GRIDS[kind], constant=True)
    row = sampling(kind, image, grid)
    table.check(row, pb.float32, device)
    runs = []
    for count in (1, 3, 2):
        threads(count)
        runs.append(table.bits(table.run(row, pb.float32, device, higher=False)))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 3, 20, 19, 40), {}), ((2, 2, 37, 136), {"mode": "bicubic", "padding_mode": "border"})],
    ids=["volume", "bicubic"],
)
def test_a_smooth_warp_crosses_tiles_on_every_axis(device, shape, options):
    field = In((shape[0], len(shape) - 2, *shape[2:]), values=smooth, constant=True)
    table.check(warping("tiles", shape, field, **options), pb.float32, device)


@pytest.mark.parametrize(("sizes", "mode"), [((9, 11, 24), "linear"), ((19, 72), "cubic")])
def test_cudas_order_of_rows_gives_the_same_sums(device, monkeypatch, sizes, mode):
    """Its padded rows and turns need nothing of CUDA, so another GPU can check them."""
    if device != "webgpu":
        pytest.skip("only WebGPU has another order")
    monkeypatch.setattr(sum_layout, "shared_lanes", lambda target: 4)
    rng, shape = np.random.default_rng(0), (1, *sizes, len(sizes))
    arrays = uniform(0, 1, 3, *sizes), np.float32(GRIDS["smooth"](rng, shape))
    x, grid = (pb.tensor(a, device=device) for a in arrays)
    args = pb.plans.GridSampleBackwardArgs(x, x, grid, x * NAN, mode=mode)
    pb.plans.select(args).run(args)
    assert_close(args.dinput.numpy(), expected_passes(*arrays, arrays[0], mode=mode)[1], 1e-5)


def splatted(device, dout, field, **options):
    """The image's gradient. It is compiled, so that each call is planned anew."""

    def gradient(x, field):
        return pb.grad(pb.warp(x, field, **options), x, x)[0]

    x, field = pb.tensor(dout, device=device, requires_grad=True), pb.tensor(field, device=device)
    return pb.jit(gradient)(x, field).numpy()


@pytest.fixture
def small_stencils(monkeypatch):
    monkeypatch.setattr(store, "is_open", False)
    monkeypatch.setattr(nearby, "_FEW_POINTS", 0)


STENCILS = pytest.mark.parametrize(
    ("shape", "padding_mode"), [((2, 3, 19, 5, 37), "zeros"), ((2, 2, 35, 150), "border")]
)


@STENCILS
@pytest.mark.usefixtures("small_stencils")
def test_a_stencil_splats_a_small_displacement(device, monkeypatch, threads, shape, padding_mode):
    for module in (splat_cpu, splat_gpu):
        monkeypatch.setattr(module, "splat", lambda *args: None)
    dout, field = uniform(0, *shape), uniform(1, shape[0], len(shape) - 2, *shape[2:])
    ours = splatted(device, dout, field, padding_mode=padding_mode)
    expected = expected_passes(dout, field, dout, warp, padding_mode=padding_mode)[1]
    assert_close(ours, expected, 1e-6)
    threads(3)
    assert splatted(device, dout, field, padding_mode=padding_mode).tobytes() == ours.tobytes()


@pytest.mark.usefixtures("small_stencils")
@pytest.mark.parametrize("dtype", [pb.float64, pb.bfloat16])
def test_a_stencil_takes_other_types_and_strides(device, dtype):
    if dtype not in get_device(device).dtypes:
        pytest.skip("no float64")
    field = around(2, 2, 7, 21, reach=1, order=(0, 2, 3, 1))
    table.check(
        warping("near", channels_last(2, 2, 7, 21), field, True), dtype, device, wrap=pb.jit
    )


@STENCILS
@pytest.mark.usefixtures("small_stencils")
def test_one_point_that_the_stencil_cannot_take_is_right(device, monkeypatch, shape, padding_mode):
    middle, cases = [-2] * (len(shape) - 3), []
    for which, component, column, value in [
        (1, 0, -1, -1.5), (1, 1, 0, -1.5), (1, 0, 5, INF), (1, 0, 5, NAN), (1, 1, 5, NAN),
        (0, 0, 5, INF), (0, 1, 0, NAN),
    ]:  # fmt: skip
        cases.append([uniform(0, *shape), uniform(1, shape[0], len(shape) - 2, *shape[2:])])
        cases[-1][which][-1, component, *middle, column] = value
    ours = [splatted(device, *arrays, padding_mode=padding_mode) for arrays in cases]
    monkeypatch.setattr(nearby, "_FEW_POINTS", INF)
    for found, arrays in zip(ours, cases, strict=True):
        assert_close(found, splatted(device, *arrays, padding_mode=padding_mode), 1e-6)


@pytest.mark.usefixtures("small_stencils")
@pytest.mark.parametrize("reach", [1, 3])
def test_a_squaring_adds_both_its_gradients_as_it_splats(device, monkeypatch, reach):
    """WebGPU has the buffers for that only where the points are too few to sort."""
    monkeypatch.setattr(planners, "_PAIR_BUFFERS", 0)
    field, dout = reach * uniform(0, 1, 3, 5, 5, 19), uniform(1, 1, 3, 5, 5, 19)
    inputs = [pb.tensor(a, device=device, requires_grad=True) for a in (field, dout)]
    step = pb.jit(lambda u, dout: pb.grad(pb.warp(u, u), u, dout)[0])
    assert_close(step(*inputs).numpy(), sum(expected_passes(field, field, dout, warp)[1:]), 1e-5)
    with pb.profile(quiet=True) as profile:
        step(*inputs)
    names = [run.name for run in profile.kernels if run.name != "sort_points"]
    assert names == ["probe_warp", "splat_nearby_add", "splat_add"]


@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", MODES[:2])
def test_runs_of_points_cross_edges_on_any_strides(mode, padding_mode):
    """A CPU loads whole vectors for them, which must stay within the image."""
    options, rng = {"mode": mode, "padding_mode": padding_mode}, np.random.default_rng(0)
    x = pb.tensor(uniform(0, 2, 2, 6, 50))
    for image in (x, x[:, :, ::2, 3:-2], x.flip(2), x[:, :, :1].expand(2, 2, 4, 50), x[:, :, :1]):
        field = np.float32(smooth(rng, (2, 2, *image.shape[2:])) / 2)
        expected = warp(torch.tensor(image.numpy()), torch.tensor(field).double(), **options)
        assert_close(pb.warp(image, pb.tensor(field), **options).numpy(), expected.numpy(), 1e-5)


def test_float64_splats_to_full_precision_in_a_crowd(device):
    if pb.float64 not in get_device(device).dtypes:
        pytest.skip("no float64")
    grid = np.full((1, 1, 40_000, 2), 0.5)
    dout = np.random.default_rng(0).uniform(-1, 1, (1, 1, 1, 40_000)) + 0.5
    grid[0, 0, 0], dout[0, 0, 0, 0] = 2.0, 1e12
    x = np.ones((1, 1, 4, 4))
    dinput = passes(device, x, grid, dout, pb.float64, normalized=False)[1]
    np.testing.assert_allclose(dinput[0, 0, :2, :2], dout[0, 0, 0, 1:].sum() / 4, rtol=1e-13)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(splat_gpu, "_MOST_CROWDS", 1), (planners, "_NARROW_SIZE", 0)]
)
def test_paths_for_huge_problems_give_the_same_bits(device, monkeypatch, module, limit, value):
    """More crowded tiles than there is room to share out, and cells that need 64 bits."""
    arrays = uniform(0, 3, 1, 100, 200), uniform(1, 3, 1, 8, 8), uniform(2, 3, 100, 200, 2)
    dout, x, grid = (pb.tensor(a, device=device) for a in arrays)
    expected = pb.grid_sample_backward(dout, x, grid)
    monkeypatch.setattr(module, limit, value)
    args = pb.plans.GridSampleBackwardArgs(dout, x, grid, x * NAN, grid * NAN)
    pb.plans.select(args).run(args)
    assert table.bits([[args.dinput.numpy(), args.dgrid.numpy()]]) == table.bits(
        [[y.numpy() for y in expected]]
    )


@given(seed=st.integers(0, 2**32), height=st.integers(1, 140), width=st.integers(2, 140))
def test_splatting_is_the_adjoint_of_sampling(device, seed, height, width):
    """Circular cubic taps reach furthest: across tiles, and across the seam from a thin one."""
    rng = np.random.default_rng(seed)
    x, dout = rng.normal(size=(2, 1, height, width)), rng.normal(size=(2, 1, 25, 32))
    grid = np.cumsum(rng.normal(size=(2, 25, 32, 2)) * rng.choice([0.01, 1]), axis=2) + 1
    out, dinput, _ = passes(device, x, grid, dout, mode="bicubic", padding_mode="circular")
    assert abs((out * dout).sum() - (x * dinput).sum()) < 1e-6 * abs(out * dout).sum()


@pytest.mark.parametrize("padding_mode", ["reflection", "circular"])
@pytest.mark.parametrize("size", [8193, 8194])
def test_taps_fold_back_over_a_thin_last_tile(device, padding_mode, size):
    grid = size - 1 + uniform(0, 1, 600, 1) * 3
    options = {"mode": "bicubic", "padding_mode": padding_mode, "align_corners": True}
    arrays = np.ones((1, 1, size)), grid, uniform(1, 1, 1, 600)
    ours = passes(device, *arrays, normalized=False, **options)[1]
    assert_close(ours, expected_passes(*arrays, normalized=False, **options)[1], 1e-5)


def test_softmax_splatting_takes_huge_weights_and_leaves_holes_at_zero(device):
    rows = [1, 2, 3, 4], [1, 0, NAN, 0], [1000, 1000 + np.log(3), 1000, -INF]
    x, displacement, weights = (pb.tensor([[row]], dtype=pb.float32, device=device) for row in rows)
    out = pb.splat(x, displacement, weights, mode="softmax")
    np.testing.assert_allclose(out.numpy(), [[[0, 1.75, 0, 0]]], rtol=1e-4)


IMAGES_AND_POINTS = [
    ((2, 3, 200, 300), (200, 300)),
    ((1, 1, 3, 3), (300, 300)),
    ((3, 32, 64, 64), (1, 100_000)),
    ((1, 1, 2000, 2000), (30, 30)),
    ((1, 1, 3000, 3), (3000, 3)),
    ((1, 1, 2, 50_000), (2, 50_000)),
    ((500, 1, 46, 62), (30, 30)),
    ((1, 1, 60, 70, 80), (60, 70, 80)),
    ((1, 9, 20, 20, 20), (50, 50, 50)),
    ((1, 1, 100), (100_000,)),
]


@pytest.mark.parametrize(
    "options", [{}, {"mode": "bicubic", "padding_mode": "circular"}], ids=["linear", "cubic"]
)
@pytest.mark.parametrize("arch", ["avx512", "sm_90", "wgsl"])
def test_workspace_is_smaller_than_the_tensors(monkeypatch, arch, options):
    """A plan never sees the grid's values, so this holds for the most hostile of them."""
    monkeypatch.setattr(PlanBuilder, "launch", lambda *args, **options: None)
    target = {"avx512": MACHINES["avx512"].target, "sm_90": cuda_target(9, 0, 132), "wgsl": TARGET}
    op = read_op("test", GridSampleBackward, *({**USUAL, **options}.values()))
    for (image, points), dtype, last in itertools.product(
        IMAGES_AND_POINTS, (pb.float32, pb.bfloat16), (False, True)
    ):
        p = new_builder(CompilingDevice(arch, target[arch], print))
        order = (0, *range(2, len(image)), 1) if last else None
        dout, x = (p.empty(shape, dtype, order) for shape in ((*image[:2], *points), image))
        tensors = [dout, x, p.empty((image[0], *points, len(points)), dtype)]
        tensors += p.outputs(op, *tensors)
        own, total = (sum(y.size * y.dtype.itemsize for y in group) for group in (tensors, p.slots))
        assert total - own < own, (image, points, dtype, last)


@pytest.mark.parametrize("arch", ["sm_90", "avx512", "neon"])
def test_compiles_for_other_hardware(arch):
    if arch.startswith("sm"):
        pytest.importorskip("cuda.bindings")
        rows = [sampling("crowd", channels_last(1, 8, 4, 4), around(1, 200, 200, 2), (pb.float64,))]
    else:
        rows = [row for row in CASES if row.name.endswith(("-volume", "-last", "-smooth"))]
    for row in rows:
        assert table.run(row, row.dtypes[0], compiling_device(arch), higher=False).gradients


@pytest.mark.parametrize("arch", ["sm_90", "neon"])
def test_a_large_warp_compiles_for_other_hardware(arch):
    if arch.startswith("sm"):
        pytest.importorskip("cuda.bindings")
    u = pb.zeros(1, 2, 256, 256, device=compiling_device(arch), requires_grad=True)
    assert pb.grad(pb.warp(u, u), u, u)[0].shape == u.shape


def test_compiles_for_cuda_past_two_to_the_31_elements():
    pytest.importorskip("cuda.bindings")
    x = pb.zeros(3, 1, 2**30, device=compiling_device("sm_90"))
    grid = x.transpose(1, 2)
    assert pb.grid_sample_backward(pb.grid_sample(x, grid), x, grid).dinput.shape == x.shape


# Coordinates that are not finite, or huge.

NINE = np.arange(1.0, 10).reshape(1, 1, 3, 3)


@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_coordinates_that_are_not_finite(device, mode, padding_mode):
    options = {"mode": mode, "padding_mode": padding_mode, "fill": 7.0 * (padding_mode == "zeros")}
    points = [[INF, 0], [-INF, 0], [NAN, 0], [INF, NAN], *uniform(0, 6, 2)]
    out, dinput, dgrid = passes(device, NINE, [[points]], **options)
    edges = {"zeros": [7, 7], "border": [6, 4]}.get(padding_mode, [NAN, NAN])
    np.testing.assert_array_equal(out[0, 0, 0, :4], [*edges, NAN, NAN])
    np.testing.assert_array_equal(dgrid[0, 0, :2, 0], np.multiply(edges, 0))
    assert np.isnan(dgrid[0, 0, np.isnan(out[0, 0, 0])]).all()
    others = passes(device, NINE, [[points[4:]]], **options)
    np.testing.assert_array_equal(out[..., 4:], others[0])
    np.testing.assert_array_equal(dgrid[:, :, 4:], others[2])
    others[1][0, 0, 1, ::2] += padding_mode == "border"
    assert_close(dinput, others[1], 1e-6)


def test_infinity_is_outside_an_axis_of_one_pixel():
    out = passes("cpu", [[[5.0]]], [[[INF], [3e38]]], align_corners=True)[0]
    np.testing.assert_array_equal(out, [[[0, 5]]])


def test_a_fill_of_nan_marks_only_what_it_weighs_on():
    grid = [[[-0.5], [0], [2], [2.5]]]
    out = passes("cpu", [[[1.0, 2, 3]]], grid, normalized=False, fill=NAN)[0]
    np.testing.assert_array_equal(out, [[[NAN, 1, 3, NAN]]])


@pytest.mark.parametrize(
    ("padding_mode", "align_corners", "normalized"),
    [*itertools.product(PADDINGS[1:], [True], [False, True]), ("zeros", False, True)],
)
def test_huge_coordinates_follow_the_ordinary_rule(device, padding_mode, align_corners, normalized):
    x = uniform(0, 1, 1, 7)
    far = np.float32([3e38, -3.3e38, 1.234e30, -5e9, 2**31, 16777218, 1000.25, -4097.75])
    period = 2 * 2 * 6 * 7  # A multiple of every period, in pixels and in normalized units.
    near = [float(Fraction(float(at)) % period) for at in far]
    if padding_mode in ("zeros", "border"):
        near = np.sign(far) * period
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    grids = [torch.tensor(at, dtype=torch.float64).reshape(1, -1, 1) for at in (far, near)]
    out = pb.grid_sample(
        pb.tensor(x, device=device),
        pb.tensor(far.reshape(1, -1, 1), device=device),
        normalized=normalized,
        **options,
    )
    expected = sample(torch.tensor(x).double(), grids[1], normalized=normalized, **options)
    assert_close(out.numpy(), expected.numpy(), 1e-6)


# Precision.


@pytest.mark.parametrize("wide_grid", [False, True])
@pytest.mark.parametrize(("dtype", "unit"), [(pb.float16, 2**-11), (pb.bfloat16, 2**-8)])
def test_half_images_are_within_one_unit_in_the_last_place(device, dtype, unit, wide_grid):
    for side in (64, 182, 512):
        x = uniform(0, 1, 1, side, side, low=0.5).astype(to_numpy(dtype))
        grid = uniform(1, 1, 40, 40, 2).astype(np.float32 if wide_grid else x.dtype)
        tensors = (pb.tensor(a, device=device) for a in (x, grid))
        out = pb.grid_sample(*tensors, padding_mode="border").numpy().astype(np.float64)
        exact = sample(*(torch.tensor(a.astype(np.float64)) for a in (x, grid)), "linear", "border")
        assert abs(out - exact.numpy()).max() <= unit


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16])
def test_half_gradients_are_summed_in_full(device, dtype):
    dinput = passes(device, NINE, np.zeros((1, 64, 64, 2)), dtype=dtype)[1]
    np.testing.assert_array_equal(dinput.astype(np.float32), 4096 * (NINE == 5))


def _splatted(device, dout, grid, side=32):
    x = np.zeros((*dout.shape[:2], side, side))
    return passes(device, x, grid, dout)[1], expected_passes(x, grid, dout)[1]


@pytest.mark.parametrize("points", [20, 200])
def test_dout_that_is_not_finite_spoils_its_own_taps_only(device, points):
    grid, dout = uniform(0, 1, points, points, 2) / 2, uniform(1, 1, 3, points, points)
    grid[0, 0, 0] = 1 / 32  # On a pixel's centre, so three taps have a weight of zero.
    dout[0, 0, 0, 0], dout[0, 1, 3, 4], dout[0, 1, 9, 9] = INF, NAN, -INF
    ours, expected = _splatted(device, dout, grid)
    assert (~np.isfinite(ours)).sum((0, 2, 3)).tolist() == [4, 8, 0]
    assert_close(ours, expected, 1e-5)


def test_each_sample_and_channel_keeps_its_precision_at_any_scale(device):
    scales = np.float32([[1e-30, 1, 1e30], [1e12, 1e-12, 1e-32]])[..., None, None]
    ours, expected = _splatted(device, uniform(0, 2, 3, 40, 40) * scales, uniform(1, 2, 40, 40, 2))
    assert_close(ours / scales, expected / scales, 1e-5)


def test_one_large_dout_leaves_other_pixels_precise(device):
    grid, dout = uniform(0, 1, 40, 40, 2), uniform(1, 1, 3, 40, 40)
    dout[0, :, 7, 7] = 1e6
    ours, expected = _splatted(device, dout, grid)
    untouched = _splatted(device, 1.0 * (dout == 1e6), grid)[1] == 0
    assert_close(ours[untouched], expected[untouched], 1e-5)


@pytest.mark.parametrize("padding_mode", ["border", "reflection"])
def test_the_gradient_is_zero_on_the_edge(device, padding_mode):
    x = pb.tensor([[[10.0, 13, 16, 19]]], device=device)
    grid = pb.tensor([[[-1], [0.1], [1]]], device=device, requires_grad=True)
    pb.grid_sample(x, grid, padding_mode=padding_mode, align_corners=True).sum().backward()
    np.testing.assert_array_equal(grid.grad.numpy().ravel(), [0, 4.5, 0])


def test_bicubic_clamps_each_tap(device):
    x = pb.tensor([[[[2.0, 10, 4, 6]]]], device=device)
    grid = pb.tensor([[[[-1, 0], [-1.25, 0]]]], device=device)
    assert pb.grid_sample(x, grid, "bicubic", "border").numpy().ravel().tolist() == [1.25, 2]


@pytest.mark.parametrize("mode", MODES)
def test_zero_displacement_is_the_identity(device, mode):
    x = uniform(0, 1, 1, 1000, 1000)
    out = pb.warp(pb.tensor(x, device=device), pb.zeros(1, 2, 1000, 1000, device=device), mode)
    assert out.numpy().tobytes() == x.tobytes()


# The tape, plans and errors.


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
def test_one_node_computes_the_gradients_that_are_needed(wanted):
    def gradients(*inputs):
        leaves = [inputs[at].requires_grad_() for at in wanted]
        return pb.grad(pb.grid_sample(*inputs).sum(), leaves)

    program = pb.trace(gradients, pb.ones(2, 3, 4, 4), pb.zeros(2, 3, 3, 2))
    (node,) = (node for node in program.nodes if isinstance(node.op, pb.ir.GridSampleBackward))
    assert (node.dout.shape, node.input.shape) == ((2, 3, 3, 3), (2, 3, 4, 4))
    assert (node.dinput is not None, node.dgrid is not None) == (0 in wanted, 1 in wanted)


@pytest.mark.parametrize("library", ["numpy", "torch", "own"])
def test_plans_overwrite_the_callers_buffers(device, library):
    if (library, device) in {("numpy", "cuda"), ("numpy", "webgpu"), ("torch", "webgpu")}:
        pytest.skip("the library has no arrays on this device")
    make, read = {
        "numpy": (np.array, np.asarray),
        "torch": (lambda a: torch.tensor(a, device=device), lambda x: x.cpu().numpy()),
        "own": (lambda a: pb.tensor(a, device=device), lambda x: x.numpy()),
    }[library]
    arrays = uniform(0, 2, 3, 64, 64), uniform(1, 2, 40, 40, 2), uniform(2, 2, 3, 40, 40)
    x, grid, dout = map(make, arrays)
    dinput, dgrid, out, alone = (make(a * NAN) for a in (*arrays, arrays[1]))
    forward = pb.plans.GridSampleArgs(input=x, grid=grid, out=out)
    pb.plans.select(forward).run(forward)
    inputs = {"dout": dout, "input": x, "grid": grid}
    backward = pb.plans.GridSampleBackwardArgs(**inputs, dinput=dinput, dgrid=dgrid)
    plan = pb.plans.select(backward)
    plan.run(backward, make(np.full(plan.workspace_size, 255, np.uint8)))
    plan.run(pb.plans.GridSampleBackwardArgs(**inputs, dinput=None, dgrid=alone))
    expected = expected_passes(*arrays)
    for ours, theirs in zip((out, dinput, dgrid, alone), (*expected, expected[2]), strict=True):
        assert_close(read(ours), theirs, 1e-5)
    assert 0 < plan.workspace_size < sum(a.nbytes for a in arrays)
    other = pb.plans.GridSampleBackwardArgs(**inputs, dinput=dinput, dgrid=dgrid, mode="nearest")
    assert not plan.can_implement(other)


X, GRID = pb.zeros(2, 3, 4, 5), pb.zeros(2, 6, 7, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pb.grid_sample(X, GRID, "trilinear"), ValueError, "mode must be one of"),
        (lambda: pb.grid_sample(X, GRID, ["linear"]), ValueError, "mode must be one of"),
        (lambda: pb.warp(X, X, padding_mode="reflect"), ValueError, "warp: padding_mode"),
        (lambda: pb.grid_sample(X, GRID, align_corners="yes"), ValueError, "True or False"),
        (lambda: pb.grid_sample(X, GRID, "linear", "border", fill=1), ValueError, "needs padding"),
        (lambda: pb.grid_sample(X, GRID, fill="0"), TypeError, "fill: expects a number"),
        (lambda: pb.grid_sample(X, GRID[..., :1]), ValueError, r"must be \(N, H, W, 2\)"),
        (lambda: pb.grid_sample(X, GRID[:1]), ValueError, "batch must be 1 or the grid's"),
        (lambda: pb.grid_sample(X[:, :, :0], GRID), ValueError, "none empty"),
        (lambda: pb.grid_sample(X[0, 0], GRID), ValueError, "1 to 3 spatial axes"),
        (lambda: pb.warp(X, GRID), ValueError, r"displacement must be \(N, 2, 4, 5\)"),
        (lambda: pb.grid_sample(X, GRID.to(pb.float64)), TypeError, "the input's dtype"),
        (lambda: pb.grid_sample(X, GRID.to(pb.int32)), TypeError, "grid must be floats"),
        (lambda: pb.grid_sample(X.to(pb.int32), GRID), TypeError, "only mode 'nearest'"),
        (lambda: pb.grid_sample(X.to(pb.uint8), GRID, "nearest", fill=-1), ValueError, "uint8"),
        (lambda: pb.grid_sample(X, GRID.numpy()), TypeError, "expects a pullback tensor"),
        (lambda: pb.grid_sample_backward(X, X, GRID), ValueError, r"samples, \(2, 3, 6, 7\)"),
        (lambda: pb.splat(X, GRID), ValueError, r"displacement must be \(2, 2, 4, 5\)"),
        (lambda: pb.splat(X, X[:, :2], X), ValueError, r"weights must be \(2, 1, 4, 5\)"),
        (lambda: pb.splat(X, X[:, :2], mode="softmax"), ValueError, "needs weights"),
        (lambda: pb.splat(X, X[:, :2].double()), TypeError, "must have x's dtype"),
        (lambda: pb.spline_filter(X[0, 0]), ValueError, "1 to 3 spatial axes"),
        (lambda: pb.spline_filter(X.int()), TypeError, "x must be floats"),
        (lambda: pb.spline_filter(X, "mirror"), ValueError, "padding_mode must be one of"),
        (lambda: pb.affine_grid(X, (2, 3, 4, 5)), ValueError, r"theta \(2, 3, 4, 5\)"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, pb.PullbackError)


@pytest.mark.parametrize("side", [4, 70])
@pytest.mark.parametrize("padding", ["zeros", "border", "circular"])
def test_a_nan_that_does_not_propagate_stays_outside_or_at_the_first_pixel(padding, side, device):
    rng = np.random.default_rng(0)
    image = pb.tensor(rng.random((1, 2, side, side), np.float32), device=device).requires_grad_()
    points = pb.tensor(rng.random((1, 9, 9, 2), np.float32) * side, device=device)
    is_lost = pb.tensor(rng.random(points.shape) < 0.3, device=device)
    # The largest gradients, which set the scale of a fixed-point sum.
    dout = pb.where(is_lost.any(-1)[:, None], 1e6, 1.0).expand(1, 2, 9, 9)

    def results(stand_in, propagate_nan):
        grid = points.masked_fill(is_lost, stand_in).requires_grad_()
        op = pb.ir.GridSample("linear", padding, coordinates="pixels", propagate_nan=propagate_nan)
        out = apply(op, image, grid)
        return [out, *pb.grad(out, [image, grid], dout)]

    out, dimage, dgrid = results(-9.0 if padding == "zeros" else 0.0, True)
    for found, expected in zip(
        results(np.nan, False), (out, dimage, dgrid * ~is_lost), strict=True
    ):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-6)


def test_a_nan_that_does_not_propagate_compiles_for_cuda():
    device, op = compiling_device("sm_90"), pb.ir.GridSample(propagate_nan=False)
    inputs = [pb.ones(x, device=device).requires_grad_() for x in ((1, 2, 4, 4), (1, 9, 9, 2))]
    grads = pb.grad(apply(op, *inputs).sum(), inputs)
    assert [x.shape for x in grads] == [x.shape for x in inputs]


@pytest.mark.parametrize("shape", [(2, 11, 37), (2, 20, 9, 41), (1, 6, 4, 5, 7)])
@pytest.mark.parametrize("layout", [lambda *shape: In(shape), channels_last], ids=["first", "last"])
@pytest.mark.parametrize("mode", ["sum", "softmax"])
def test_a_weighted_splat_takes_many_channels_in_either_layout(device, mode, layout, shape):
    batch, _, *sizes = shape
    field = around(batch, len(sizes), *sizes, reach=3 if mode == "sum" else 0.4)
    inputs = layout(*shape), field, (batch, 1, *sizes)
    table.check(splatting(mode, *inputs), pb.float32, device)


@pytest.mark.parametrize("spread", [40, 1000])
def test_a_softmax_splat_takes_weights_that_lie_far_apart(device, spread):
    """Stripes of heavy and light pixels move by half a pixel, so only some of the light are met."""
    x, field = uniform(0, 1, 3, 6, 40), np.zeros((1, 2, 6, 40), np.float32)
    field[:, 0], is_heavy = 0.5, np.arange(40) // 4 % 2 == 0
    weights = np.broadcast_to(np.float32(is_heavy * spread), (1, 1, 6, 40))
    inputs = [pb.tensor(a, device=device, requires_grad=True) for a in (x, field, weights)]
    out = pb.splat(*inputs, mode="softmax")
    share = np.where(is_heavy[1:] == is_heavy[:-1], 0.5, is_heavy[1:])
    assert_close(
        out.detach().numpy()[..., 1:], share * x[..., 1:] + (1 - share) * x[..., :-1], 1e-6
    )
    assert all(g.isfinite().all() for g in pb.grad(out.sum(), inputs))
