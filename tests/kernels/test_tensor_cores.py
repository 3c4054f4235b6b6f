"""Matmul and dense convolution on tensor cores: on a GPU if there is one, and in an emulator."""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import pytest

import pullback as pb
import table
from emulator import emulator
from foreign import compiling_device
from pullback.backends import get_device, registry
from pullback.compiler.lowering import new_builder
from pullback.compiler.runner import op_program, runner
from pullback.kernels.convolution import tensor_products
from pullback.kernels.convolution.halo import planners as halo_planners
from pullback.kernels.matmul import planners
from pullback.kernels.matmul.tensor_cores import tiles
from pullback.kernels.matmul.tensor_cores.tiles import COSTS, Choice
from pullback.ops.convolution import Conv, ConvWeightBackward
from pullback.ops.matmul import Matmul
from pullback.planning.builder import PlanBuilder
from table import In, case, channels_last

DTYPES = (pb.bfloat16, pb.float16, pb.float32)
DRAWS = {"emulated warpgroups": 6, "emulated warps": 3, "warpgroups": 24, "warps": 9}


@pytest.fixture(autouse=True)
def _round_small_layers_too(monkeypatch):
    monkeypatch.setattr(tensor_products, "_READS_WORTH_ROUNDING", 0)
    monkeypatch.setattr(tensor_products, "_WORK_WORTH_ROUNDING", 0)


@pytest.fixture
def _small_products_in_thirds_too(monkeypatch):
    monkeypatch.setattr(planners, "_WORK_WORTH_THIRDS", 0)
    monkeypatch.setattr(planners, "_SIDE_WORTH_THIRDS", 0)
    monkeypatch.setattr(planners, "_DEPTH_WORTH_THIRDS", 0)


@functools.cache
def cuda_without(*features):
    """The name of a device that is the GPU, but plans as if it lacked these."""
    name = f"cuda without {' or '.join(features)}"
    device = registry._opened[name] = type(get_device("cuda"))(0, name)
    device.target = dataclasses.replace(device.target, **dict.fromkeys(features, False))
    return name


def open_machine(kind):
    if kind.startswith("emulated"):
        return emulator(9 if kind.endswith("warpgroups") else 8)
    if "cuda" not in pb.devices():
        pytest.skip("there is no NVIDIA GPU")
    if not getattr(get_device("cuda").target, "has_" + kind.replace("warps", "tensor_cores")):
        pytest.skip(f"this GPU has no matrix instructions for {kind}")
    return "cuda" if kind == "warpgroups" else cuda_without("has_warpgroups")


@contextlib.contextmanager
def on_tensor_cores(kind, dtype):
    """Keeps thin layers from the halo kernels, and checks that `kind` does every product."""
    launches, launch = [], PlanBuilder.launch

    def record(p, *args, **options):
        launch(p, *args, **options)
        launches.extend(p.launches[-1:] * p.target.has_tensor_cores)

    with (
        mock.patch.object(halo_planners, "families", return_value=[]),
        mock.patch.object(PlanBuilder, "launch", record),
    ):
        yield
    products = [x for x in launches if x.name.startswith(("tensor", "contract", "correlate"))]
    assert {x.name for x in products} == {"tensor_product"}
    # In float32, warpgroups take only the products whose factors are worth rounding first.
    if dtype is not pb.float32 or kind.endswith("warps"):
        assert {x.args[0].by_warpgroups for x in products} == {kind.endswith("warpgroups")}


def draws():
    cases = [(kind, seed) for kind, count in DRAWS.items() for seed in range(count)]
    return pytest.mark.parametrize(("kind", "seed"), cases)


def drawn_tensor(draw, *shape):
    shuffled = In(shape, -1, 1, order=tuple(draw.sample(range(len(shape)), len(shape))))
    last = channels_last(*shape, low=-1, high=1)
    return draw.choice([last, last, In(shape, -1, 1), shuffled])


def drawn_layer(seed, scale):
    """A layer with every option drawn at once. `scale` is about its number of positions."""
    draw = random.Random(seed)
    rank, transposed, groups = draw.choice([1, 2, 2, 3]), seed % 2 == 1, draw.choice([1, 1, 2])
    inputs, outputs = (draw.choice([33, 36, 40, 64, 72][: 3 + 2 // groups]) for _ in range(2))

    def per_axis(*choices):
        return [draw.choice(choices[: 7 - rank]) for _ in range(rank)]

    kernel, stride, dilation = per_axis(1, 2, 3, 2, 4), per_axis(1, 1, 2, 1, 3), per_axis(1, 1, 2)
    options = {"stride": stride, "padding": per_axis(0, 1, 1, 0, 2), "dilation": dilation}
    if transposed:
        options["output_padding"] = [draw.randrange(step) for step in stride]
    extra = round(scale ** (1 / rank))
    sizes = [t * gap + 1 + draw.randint(1, extra) for t, gap in zip(kernel, dilation, strict=True)]
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    name = f"conv{'_transpose' * transposed}{rank}d"
    return case(
        f"drawn-{seed}",
        lambda m, *tensors: getattr(m, name)(*tensors, groups=groups, **options),
        drawn_tensor(draw, draw.randint(1, 3), groups * inputs, *sizes),
        drawn_tensor(draw, *weight, *kernel),
        *[(groups * outputs,)] * draw.randint(0, 1),
    )


def drawn_product(seed, scale):
    draw = random.Random(seed)
    step = draw.choice([1, 2, 4, 8, 8])
    rows, columns, depth = (step * draw.randint(16 // step, scale // step) for _ in range(3))
    batches = draw.choice([((), ()), ((), ()), ((2,), (2,)), ((3,), ()), ((2, 1), (2,))])
    a, b = (*batches[0], rows, depth), (*batches[1], depth, columns)
    return case(f"product-{seed}", lambda m, a, b: a @ b, *(drawn_tensor(draw, *x) for x in (a, b)))


@draws()
def test_drawn_layers_match_pytorch(kind, seed, monkeypatch):
    # TF32 has the significand of float16.
    monkeypatch.setitem(table.TOLERANCE, pb.float32, table.TOLERANCE[pb.float16])
    is_real = not kind.startswith("emulated")
    row, dtype = drawn_layer(seed, 900 if is_real else 20), DTYPES[seed % 3]
    with on_tensor_cores(kind, dtype):
        table.check(row, dtype, open_machine(kind), higher=is_real)


@draws()
def test_drawn_products_match_pytorch(kind, seed):
    is_real = not kind.startswith("emulated")
    row, dtype = drawn_product(seed, 700 if is_real else 100), DTYPES[seed % 2]
    with on_tensor_cores(kind, dtype):
        table.check(row, dtype, open_machine(kind), higher=is_real)


def integers(shape, dtype, order=None):
    """Small enough that their sums are exact in any order, with the second axis fastest."""
    order = order or (0, *range(2, len(shape)), 1)
    values = np.random.default_rng(shape).integers(-3, 4, [shape[axis] for axis in order])
    return values.astype(table.to_numpy(dtype)), np.argsort(order).tolist()


def run_op(device, op, *inputs):
    """With a plan of its own, since a cached one would not see that a test forces a choice."""
    arrays = [pb.tensor(x, device=device).permute(order)._array for x, order in inputs]
    program = op_program(get_device(device), op, [array.layout for array in arrays])
    (result,) = runner(program)(arrays)
    return pb.tensors.core.wrap(result).numpy()


def layer_passes(dtype, batch, precision="default"):
    """Between them, they have factors and results that lie either way, phases and a bias."""
    op = Conv((2, 1), ((1, 1), (1, 1)), (1, 1), precision=precision)
    shapes = (batch, 40, 13, 11), (72, 40, 3, 3), (batch, 72, 7, 11)
    x, weight, grad = (integers(shape, dtype) for shape in shapes)
    return [
        (op, x, weight, integers((72,), dtype, (0,))),
        (op.input_backward(*shapes[:2]), grad, weight),
        (op.weight_backward(shapes[1]), x, grad),
    ]


@pytest.mark.usefixtures("_small_products_in_thirds_too")
@pytest.mark.parametrize("turn", [None, 0, 1, 2], ids=["emulated", "first", "second", "third"])
@pytest.mark.parametrize("number", range(len(COSTS)))
def test_each_tile_gives_what_the_general_kernel_does(number, turn, monkeypatch):
    tile, is_real, variant = list(COSTS)[number], turn is not None, number + (turn or 0)
    kind = "warpgroups" if tile.by_warpgroups else "warps"
    device = open_machine(kind if is_real else f"emulated {kind}")
    general = cuda_without("has_tensor_cores", "has_warpgroups") if is_real else "cpu"
    is_transposed, forced = variant % 2 == 1, []

    def choose(target, product, room):
        allowed = list(tiles.choices(target, product, room))
        forced.append(any(choice.tile == tile for choice in allowed))
        splits = min(max(choice.splits for choice in allowed), 1 + 13 * is_transposed)
        is_turned = is_transposed and not product.is_rounded
        return Choice(tile if forced[-1] else allowed[0].tile, is_turned, splits)

    monkeypatch.setattr(tiles, "choose", choose)
    dtype = pb.float32 if tile.rows > tile.columns or tile.in_thirds else DTYPES[variant % 3]
    precision = "highest" if tile.in_thirds else "default"
    for op, *inputs in layer_passes(dtype, 37 if is_real else 2, precision):
        np.testing.assert_array_equal(run_op(device, op, *inputs), run_op(general, op, *inputs))
    assert all(forced)


@pytest.mark.parametrize("kind", ["warpgroups", "warps"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_runs_repeat_to_the_bit(kind, dtype):
    device = open_machine(kind)
    x, weight = channels_last(32, 128, 28, 28), channels_last(256, 128, 3, 3)
    row = case("repeat", lambda m, x, w: m.conv2d(x, w, padding=1), x, weight)
    inputs = table.make_inputs(row, dtype, device)

    def run():
        y = row.function(pb, *inputs)
        return table.bits([[z.detach().numpy() for z in (y, *pb.grad(y, inputs, y.detach()))]])

    with on_tensor_cores(kind, dtype):
        first = run()
    assert all(run() == first for _ in range(5))


@pytest.mark.parametrize("kind", ["emulated warpgroups", "warpgroups"])
def test_a_misaligned_address_changes_no_bits(kind):
    device, rng = open_machine(kind), np.random.default_rng(0)
    side = 6 if kind.startswith("emulated") else 60
    x, weight = rng.standard_normal((2, side, side, 36)), rng.standard_normal((72, 3, 3, 36))

    def run(offset):
        def placed(values):
            flat = pb.tensor(np.pad(values.ravel(), (offset, 0)), dtype=pb.float16, device=device)
            return flat[offset:].reshape(values.shape).permute(0, 3, 1, 2)

        y = pb.conv2d(placed(x), placed(weight), padding=1)
        grads = pb.conv2d_backward(placed(x), placed(weight), None, y, padding=1)
        return table.bits([[z.numpy() for z in (y, *grads[:2])]])

    with on_tensor_cores(kind, pb.float16):
        assert run(0) == run(1)


@pytest.mark.parametrize("kind", ["emulated warpgroups", "warpgroups"])
def test_an_infinity_spoils_only_the_sums_that_it_is_in(kind):
    """Padding, spare rows and the end of the depth are zeros or unused, never a neighbour."""
    op = Conv((1, 1), ((1, 1), (1, 1)), (1, 1), groups=2)
    (x, order), weight = integers((2, 50, 9, 9), pb.bfloat16), integers((48, 25, 3, 3), pb.bfloat16)
    x[1, 0, 0, 25] = np.inf
    with on_tensor_cores(kind, pb.bfloat16):
        y = run_op(open_machine(kind), op, (x, order), weight)
    is_finite = np.isfinite(y.astype(np.float32))
    assert not is_finite[1, 24:, :2, :2].any()
    assert (~is_finite).sum() == 24 * 4


@pytest.mark.parametrize("kind", ["emulated warpgroups", "warpgroups", "warps"])
@pytest.mark.parametrize("taps", [1, 9])
def test_tf32_is_rounded_so_sums_do_not_shrink(kind, taps):
    """Cutting the bits off would lose 7 parts in 10,000 on average."""
    rng, op = np.random.default_rng(0), Conv((1,), ((0, 0),), (1,))
    x, weight = (
        (rng.random((n, size, 72), np.float32), [0, 2, 1]) for n, size in [(1, 90), (80, taps)]
    )
    with on_tensor_cores(kind, pb.float32):
        ratios = run_op(open_machine(kind), op, x, weight) / run_op("cpu", op, x, weight)
    assert 1e-6 < abs(ratios - 1).max() < 1e-3
    assert abs(ratios.mean() - 1) < 5e-5


@pytest.mark.parametrize("kind", ["emulated warpgroups", "warpgroups"])
@pytest.mark.parametrize("transposed", [False, True])
def test_jit_fuses_what_follows_a_product(kind, transposed, monkeypatch):
    device, names = open_machine(kind), []
    options = {"stride": 2} if transposed else {"padding": 1}
    convolve = functools.partial(pb.conv_transpose2d if transposed else pb.conv2d, **options)

    def layer(x, weight, bias, skipped):
        return (convolve(x, weight, bias) + skipped) * skipped

    def tensor(shape, order=None):
        values, order = integers(shape, pb.float16, order)
        return pb.tensor(values, device=device).permute(order)

    inputs = [tensor((2, 40, 5, 6)), tensor((40, 40, 3, 3)), tensor((40,), (0,))]
    inputs.append(tensor(convolve(*inputs).shape))
    expected, launch = layer(*inputs).numpy(), PlanBuilder.launch
    monkeypatch.setattr(
        PlanBuilder, "launch", lambda *a, **k: names.append(k.get("name")) or launch(*a, **k)
    )
    np.testing.assert_array_equal(pb.jit(layer)(*inputs).numpy(), expected)
    assert "tensor_product_add_mul" in names


def planned(arch, op, dtype, *inputs):
    p = new_builder(get_device(compiling_device(arch)))
    tensors = [pb.zeros([x.shape[axis] for axis in x.order], dtype=dtype) for x in inputs]
    layouts = [
        t.permute(np.argsort(x.order).tolist())._array.layout
        for t, x in zip(tensors, inputs, strict=True)
    ]
    (result,) = p.outputs(op, *map(p.argument, layouts))
    workspace = [x for x in p.slots[p.given :] if x.slot != result.slot]
    size = sum(x.size * x.dtype.itemsize for x in workspace)
    assert size < sum(x.size * x.dtype.itemsize for x in (*p.slots[: p.given], result))
    return p, [launch.kernel for launch in p.launches if launch.kernel.name == "tensor_product"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
@pytest.mark.parametrize(
    ("channels", "outputs", "side", "taps", "stride"),
    [
        (64, 64, 56, 3, 1),
        (512, 512, 7, 3, 1),
        (128, 256, 28, 3, 2),
        (64, 128, 56, 1, 2),
        (65, 99, 27, 3, 1),
    ],
)
def test_each_pass_takes_tensor_cores_and_a_small_workspace(
    channels, outputs, side, taps, stride, order
):
    op = Conv((stride, stride), ((taps // 2, taps // 2),) * 2, (1, 1))
    x, weight = (16, channels, side, side), (outputs, channels, taps, taps)
    grad = (16, outputs, *op.convolved(x[2:], weight[2:]))
    for derived, *shapes in [
        (op, x, weight),
        (op.input_backward(x, weight), grad, weight),
        (op.weight_backward(weight), x, grad),
    ]:
        _, kernels = planned("sm_90", derived, pb.bfloat16, *(In(s, order=order) for s in shapes))
        assert len(kernels) == 1 or (kernels and isinstance(derived, ConvWeightBackward))


@pytest.mark.parametrize(
    ("arch", "dtype", "channels", "precision", "reported"),
    [
        ("sm_90", pb.float32, 64, "default", "tf32"),
        ("sm_80", pb.float32, 64, "default", "tf32"),
        ("sm_90", pb.float32, 64, "highest", "highest"),
        ("sm_90", pb.float32, 7, "default", "highest"),
        ("sm_90", pb.float64, 64, "default", "highest"),
        ("sm_90", pb.bfloat16, 64, "default", "highest"),
        ("sm_75", pb.float32, 64, "default", "highest"),
    ],
)
def test_plans_report_tf32_exactly_when_they_use_it(arch, dtype, channels, precision, reported):
    op = Conv((1, 1), ((1, 1), (1, 1)), (1, 1), precision=precision)
    p, kernels = planned(
        arch, op, dtype, channels_last(2, channels, 9, 9), channels_last(64, channels, 3, 3)
    )
    assert p.precision == reported
    assert bool(kernels) == (reported == "tf32" or dtype is pb.bfloat16)


@pytest.mark.parametrize(("arch", "in_thirds"), [("sm_90", [True]), ("sm_80", [])])
def test_float32_matmul_is_never_rounded(arch, in_thirds):
    matrix = In((256, 256), order=(0, 1))
    p, _ = planned(arch, Matmul(), pb.float32, matrix, matrix)
    assert p.precision == "highest"
    assert [x.args[0].in_thirds for x in p.launches if x.name == "tensor_product"] == in_thirds


def test_a_strict_weight_gradient_has_a_workgroup_for_most_multiprocessors():
    op = Conv((1, 1), ((1, 1), (1, 1)), (1, 1), precision="highest")
    image = channels_last(16, 64, 56, 56)
    p = new_builder(get_device(compiling_device("sm_90")))
    p.apply(
        op.weight_backward((64, 64, 3, 3)), *[p.empty(image.shape, pb.float32, image.order)] * 2
    )
    groups = [x.groups for x in p.launches if x.name == "tensor_product"]
    assert min(groups) > p.target.multiprocessors // 2


def strict_product(kind, a, b):
    with on_tensor_cores(kind, pb.bfloat16):
        return run_op(open_machine(kind), Matmul(), *((np.float32(x), [0, 1]) for x in (a, b)))


@pytest.mark.usefixtures("_small_products_in_thirds_too")
@pytest.mark.parametrize("kind", ["emulated warpgroups", "warpgroups"])
class TestThirds:
    @pytest.mark.parametrize("seed", range(4))
    def test_drawn_products_match_pytorch(self, kind, seed):
        is_real = kind == "warpgroups"
        with on_tensor_cores(kind, pb.bfloat16):
            row = drawn_product(seed + 40, 700 if is_real else 100)
            table.check(row, pb.float32, open_machine(kind), higher=is_real)

    @pytest.mark.parametrize("low", [-1, 0])
    @pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
    def test_long_sums_are_as_good_as_float32_s_and_do_not_shrink(self, kind, low, scale):
        rng, (side, depth) = (
            np.random.default_rng(0),
            (2100, 3000) if kind == "warpgroups" else (40, 300),
        )
        a, b = (np.float32(rng.uniform(low, 1, x)) for x in [(side, depth), (depth, side)])
        a *= np.float32(scale)
        expected = np.float64(a) @ b
        assert np.linalg.norm(strict_product(kind, a, b) - expected) < 3e-7 * np.linalg.norm(
            expected
        )

    def test_the_identity_keeps_every_bit(self, kind):
        rng = np.random.default_rng(0)
        x = np.float32(rng.standard_normal((70, 70)) * 10.0 ** rng.integers(-25, 30, (70, 70)))
        np.testing.assert_array_equal(strict_product(kind, x, np.eye(70)), x)
        np.testing.assert_array_equal(strict_product(kind, np.eye(70), x), x)

    @pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, np.finfo(np.float32).min, 1.1e30])
    def test_values_at_the_ends_of_the_range_act_as_in_float32(self, kind, value):
        rng = np.random.default_rng(0)
        a, b = (np.float32(rng.uniform(-1, 1, x)) for x in [(150, 70), (70, 50)])
        a[140, 33], b[33, :3] = value, (0, 1.1e30, -1.2e30)
        with np.errstate(all="ignore"):
            expected = np.float32((np.float64(a)[..., None] * b).sum(1))
        np.testing.assert_allclose(strict_product(kind, a, b), expected, rtol=1e-6, atol=1e-5)

    def test_jit_fuses_what_follows(self, kind, monkeypatch):
        device, names, launch = open_machine(kind), [], PlanBuilder.launch
        rng = np.random.default_rng(0)
        shapes = (90, 50), (60, 50), (60,)
        inputs = [pb.tensor(np.float32(rng.integers(-3, 4, x)), device=device) for x in shapes]
        x, weight, bias = (y.numpy() for y in inputs)
        monkeypatch.setattr(
            PlanBuilder, "launch", lambda *a, **k: names.append(k.get("name")) or launch(*a, **k)
        )
        found = pb.jit(lambda *given: pb.linear(*given).relu())(*inputs)
        np.testing.assert_array_equal(found.numpy(), (x @ weight.T + bias).clip(0))
        assert "tensor_product_add_relu" in names


@pytest.mark.usefixtures("_small_products_in_thirds_too")
@pytest.mark.parametrize("number", range(len(COSTS)))
def test_each_tile_compiles(number, monkeypatch):
    pytest.importorskip("cuda.bindings")
    tile = list(COSTS)[number]
    monkeypatch.setattr(tiles, "choose", lambda *_: Choice(tile, number % 2 == 1, 1))
    arch = "sm_90" if tile.by_warpgroups else ("sm_80", "sm_89", "sm_120")[number % 3]
    dtype, precision = (
        (pb.float32, "highest") if tile.in_thirds else (DTYPES[number % 3], "default")
    )
    op, *inputs = layer_passes(dtype, 2, precision)[2 - number % 3]
    assert run_op(compiling_device(arch), op, *inputs).size
