"""The GPU's halo kernels, each forced on drawn layers, against the general kernel and PyTorch."""

import functools
import itertools
import os
import random
from math import prod
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import table
from cases.convolution import EVERYTHING, conv
from emulator import emulator
from foreign import compiling_device
from pullback.backends import Layout, get_device
from pullback.backends.array import dense_strides
from pullback.compiler.lowering import new_builder
from pullback.compiler.runner import op_program, runner
from pullback.dtypes import to_numpy
from pullback.functional.convolution import read_conv, read_conv_transpose
from pullback.kernels.convolution.halo import layers, planners, tiles, weights
from pullback.planning.operand import channels_last
from pullback.tensors.host import download
from table import TOLERANCE, In, assert_close, case

# Groups, and the input and output channels of each.
CHANNELS = {
    "fma": [(1, 1, 1), (3, 1, 1), (16, 1, 1), (19, 1, 1), (8, 1, 2), (1, 3, 16), (1, 6, 3),
            (4, 4, 4), (1, 8, 11), (44, 1, 1), (30, 1, 1), (64, 1, 1)],
    "mma": [(1, 16, 16), (1, 3, 64), (6, 8, 8), (1, 2, 16), (1, 48, 16), (1, 16, 3), (2, 20, 12),
            (1, 32, 24), (3, 4, 9)],
}  # fmt: skip
FIRST, LAST = ("first",) * 3, ("last",) * 3
everywhere = pytest.mark.parametrize(
    ("family", "machine"),
    [("fma", "cuda"), ("fma", "webgpu"), ("mma", "cuda"), ("mma", "emulator")],
)


class Layer(NamedTuple):
    x: tuple
    weight: tuple
    dtype: pb.dtype
    layouts: tuple
    """Of x, the weight and the output's gradient."""
    transposed: bool = False
    has_bias: bool = False
    options: dict = {}  # noqa: RUF012


def drawn_layer(family, seed, scale):
    """A layer with every option drawn at once. Its sides and its batch grow with `scale`."""
    draw = random.Random(f"{family} {seed}")
    rank, transposed = draw.choice([1, 2, 2, 2, 3, 3]), seed % 3 == 2
    groups, inputs, outputs = CHANNELS[family][seed // 3 % len(CHANNELS[family])]

    def per_axis(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    kernel = per_axis(1, 2, 3, 3, 5) if rank == 3 else per_axis(1, 2, 3, 3, 4, 7, 13)
    stride, dilation = per_axis(1, 1, 1, 2, 2, 3), per_axis(1, 1, 1, 2)
    options = {"stride": stride, "padding": per_axis(0, 1, 2, 5), "dilation": dilation}
    if transposed:
        options["output_padding"] = [draw.randrange(step) for step in stride]
    most = {1: 150, 2: 18, 3: 5}[rank] * scale
    sizes = [
        t * gap + draw.randint(most // 3, most) for t, gap in zip(kernel, dilation, strict=True)
    ]
    sizes[-1] += -sizes[-1] % draw.choice([1, 4])
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    layout = draw.choice(["first", "last"])
    return Layer(
        (draw.randint(1, 1 + scale), groups * inputs, *sizes),
        (*weight, *kernel),
        draw.choice([pb.float32, pb.bfloat16, pb.float16]),
        tuple(draw.choice([layout] * 4 + ["first", "last", "sliced"]) for _ in range(3)),
        *(transposed, draw.random() < 0.5, {"groups": groups, **options}),
    )


def laid_out(values, layout, device):
    if layout.startswith(("first", "last")):
        order = channels_last(values.ndim) if "last" in layout else range(values.ndim)
        dense, skipped = values.transpose(order), int("misaligned" in layout)
        flat = pb.tensor(np.concatenate([dense.flat[:skipped], dense.ravel()]), device=device)
        return flat[skipped:].reshape(dense.shape).permute(np.argsort(order).tolist())
    if layout == "sliced":  # The surroundings would spoil any result that they reached.
        padded = np.full([size + 3 for size in values.shape], np.nan, values.dtype)
        padded[(inner := (slice(1, -2),) * values.ndim)] = values
        return pb.tensor(padded, device=device)[inner]
    return pb.tensor(values.flat[0], device=device).expand(values.shape)


def convolution(m, layer):
    name = f"conv{'_transpose' * layer.transposed}{len(layer.x) - 2}d"
    return functools.partial(getattr(m, name), **layer.options)


def drawn_values(layer):
    """x, the weight, any bias, and the output's gradient."""
    rng = np.random.default_rng(layer.x)
    y = convolution(F, layer)(*(torch.empty(shape, device="meta") for shape in layer[:2]))
    shapes = [layer.x, layer.weight, *[y.shape[1:2]] * layer.has_bias, y.shape]
    values = [rng.uniform(-1, 1, shape).astype(to_numpy(layer.dtype)) for shape in shapes]
    if "broadcast" in layer.layouts:
        values[-1][...] = values[-1].flat[0]
    return values


def exact_passes(layer, values):
    *inputs, grad = (torch.tensor(x.astype(np.float64), requires_grad=True) for x in values)
    y = convolution(F, layer)(*inputs)
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, inputs[:2], grad))]


def steps(layer, x, weight, bias, grad, precision="default"):
    """The op and the inputs of each of the three passes."""
    options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "precision": precision}
    options |= {"output_padding": 0} if layer.transposed else {}
    read = read_conv_transpose if layer.transposed else read_conv
    op = read("test", layer.weight[2:], **options | layer.options)
    return [
        (op, [x, weight, *bias]),
        (op.input_backward(layer.x, layer.weight), [grad, weight]),
        (op.weight_backward(layer.weight), op.weight_backward_inputs(x, grad)),
    ]


def has_halo(p):
    return any("halo" in launch.kernel.name for launch in p.launches)


def three_passes(layer, values, device, families):
    """The results with only these halo kernels allowed, and how many passes took one."""
    x, weight, grad = map(laid_out, [*values[:2], values[-1]], layer.layouts, [device] * 3)
    bias = [pb.tensor(values[2], device=device)] if layer.has_bias else []
    results, taken = [], 0
    for op, inputs in steps(layer, x, weight, bias, grad, "default" if families else "highest"):
        arrays = [tensor._array for tensor in inputs]
        with mock.patch.object(planners, "families", return_value=families):
            layouts, p = [array.layout for array in arrays], new_builder(get_device(device))
            p.outputs(op, *map(p.argument, layouts))
            run = runner(op_program(p.device, op, layouts))
        taken += has_halo(p)
        results.append(download(run(arrays)[0]))
        if device == "cuda":
            assert download(run(arrays)[0]).tobytes() == results[-1].tobytes()
    return results, taken


def check(layer, family, device, values=None, general=False):
    """Compares the three passes with PyTorch's, and gives how many took a halo kernel."""
    values = values or drawn_values(layer)
    ours, taken = three_passes(layer, values, device, [family])
    references = [exact_passes(layer, values)]
    if general:
        references.append(three_passes(layer, values, device, [])[0])
    # TF32 has the mantissa of float16.
    is_rounded = family == "mma" and layer.dtype is pb.float32
    tolerance = TOLERANCE[pb.float16 if is_rounded else layer.dtype]
    for reference in references:
        for what, actual, expected in zip(["y", "dx", "dw"], ours, reference, strict=True):
            assert_close(actual, expected, tolerance, f"{what} of {layer}")
    return taken


def open_machine(name):
    if name == "emulator":
        return emulator(9)
    if name not in pb.devices() and name not in os.environ.get("PULLBACK_TEST_REQUIRE", ""):
        pytest.skip(f"there is no {name} device")
    return name


def is_slow(device):
    return device != "cuda" and (device != "webgpu" or "software" in get_device(device).model)


@pytest.mark.parametrize(
    ("family", "machine", "seed"),
    [
        *itertools.product(CHANNELS, ["cuda"], range(72)),
        *itertools.product(["fma"], ["webgpu"], [6, 15]),
        *itertools.product(["mma"], ["emulator"], [0, 2, 4, 6, 10, 14, 16, 18, 20, 22, 24, 26]),
    ],
)
def test_drawn_layers_match_pytorch_and_the_general_kernel(family, machine, seed):
    device = open_machine(machine)
    layer = drawn_layer(family, seed, 1 if is_slow(device) else 4)
    assert check(layer, family, device, general=not is_slow(device))


@pytest.mark.parametrize(
    ("arch", "family", "seed"), [("sm_90", "fma", 7), ("sm_90", "mma", 2), ("sm_80", "mma", 3)]
)
def test_drawn_layers_compile(arch, family, seed):
    pytest.importorskip("cuda.bindings")
    layer = drawn_layer(family, seed, 4)
    assert three_passes(layer, drawn_values(layer), compiling_device(arch), [family])[1]


@everywhere
def test_a_stride_that_leaves_inputs_unused(family, machine):
    """Each of many samples and pairs of channels has the same small case."""
    layer = Layer((64, 8, 13), (8, 8, 5), pb.float32, FIRST, options={"stride": 5})
    values = [np.broadcast_to(np.arange(1, x[-1] + 1, dtype="f4"), x).copy() for x in layer[:2]]
    values.append(np.ones((64, 8, 2), "f4"))
    (y, dx, dw), taken = three_passes(layer, values, open_machine(machine), [family])
    assert taken >= 2
    assert (y == 8 * np.array([55, 130])).all()
    assert (dx == 8 * np.array([1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 0, 0, 0])).all()
    assert (dw == 64 * np.array([7, 9, 11, 13, 15])).all()


@pytest.mark.parametrize(
    ("name", "weight", "groups", "dtype"),
    [
        ("conv2d", (6, 2, 3, 2), 2, pb.float32),
        ("conv2d", (4, 1, 3, 2), 4, pb.float32),
        ("conv_transpose2d", (4, 3, 3, 2), 2, pb.float32),
        ("conv2d", (16, 8, 3, 2), 2, pb.float16),
        ("conv_transpose2d", (16, 8, 3, 2), 2, pb.float16),
    ],
)
def test_everything_at_once_to_second_order(name, weight, groups, dtype):
    channels = weight[0] if "transpose" in name else weight[1] * groups
    x, function = In((2, channels, 512, 700), -0.1, 0.1), conv(name, groups=groups, **EVERYTHING)
    with mock.patch.object(weights, "add_parts", wraps=weights.add_parts) as spy:
        row = case(name, function, x, In(weight, -0.1, 0.1), dtypes=(dtype,))
        table.check(row, dtype, open_machine("cuda"))
    assert spy.called


@everywhere
def test_views_act_as_packed_copies(family, machine):
    layouts = "sliced", "sliced", "broadcast"
    layer = Layer((2, 2, 30, 30), (2, 2, 3, 3), pb.bfloat16, layouts, options={"padding": 1})
    assert check(layer, family, open_machine(machine)) == 3


@everywhere
def test_an_infinity_spoils_only_the_sums_that_it_is_in(family, machine):
    """Patches overshoot this output on both axes, and its taps leave half a product empty."""
    layer = Layer((4, 2, 23, 23), (2, 2, 5, 3), pb.bfloat16, LAST)
    values = [abs(x) for x in drawn_values(layer)]
    values[0][0, 0, -1, -1] = values[0][1, 1, 9, -2] = values[-1][1, 0, -1, -1] = np.inf
    assert check(layer, family, open_machine(machine), values) == 3


@pytest.mark.parametrize("machine", ["cuda", "emulator"])
def test_channels_last_depthwise_layers(machine):
    """CUDA stages these as they lie, and a thread has two groups. Their infinities stay apart."""
    options = {"groups": 20, "padding": (0, 1)}
    layer = Layer((1, 20, 9, 10), (20, 1, 3, 3), pb.float16, LAST, has_bias=True, options=options)
    values = [abs(x) for x in drawn_values(layer)]
    values[0][0, 7, -1, -1] = np.inf
    assert check(layer, "fma", open_machine(machine), values) == 3


@pytest.mark.parametrize(
    ("family", "groups", "layout"),
    [("fma", 32, "first"), ("fma", 32, "last"), ("fma", 8, "last"), ("mma", 2, "last")],
)
def test_an_address_does_not_change_the_bits(family, groups, layout):
    options, device = {"groups": groups, "padding": 1}, open_machine("cuda")
    layer = Layer((9, 32, 60, 60), (32, 32 // groups, 3, 3), pb.float32, (), options=options)
    runs = [
        three_passes(layer._replace(layouts=(name,) * 3), drawn_values(layer), device, [family])
        for name in (layout, f"{layout}, misaligned")
    ]
    assert [taken for _, taken in runs] == [3, 3]
    assert table.bits([runs[0][0]]) == table.bits([runs[1][0]])


def plans(layer, precision="default", arch="sm_90"):
    """The three passes of a layer whose tensors all have its first layout, planned but not run."""
    device = get_device(compiling_device(arch))
    y = convolution(F, layer)(*(torch.empty(shape, device="meta") for shape in layer[:2]))
    order = channels_last(len(layer.x)) if layer.layouts[0] == "last" else None
    x, weight, grad = (
        Layout.of(device, layer.dtype, tuple(shape), dense_strides(shape, order), True)
        for shape in (*layer[:2], y.shape)
    )
    for op, inputs in steps(layer, x, weight, [], grad, precision):
        p = new_builder(device)
        (result,) = p.outputs(op, *map(p.argument, inputs))
        sizes = [slot.size * slot.dtype.itemsize for slot in p.slots]
        assert sum(sizes) < 2 * (sum(sizes[: p.given]) + sizes[result.slot]), "its workspace"
        yield p


@pytest.mark.parametrize("layouts", [FIRST, LAST], ids=["first", "last"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((16, 40, 57, 57), (40, 1, 3, 3), {"groups": 40, "stride": 2}),
        ((4, 16, 60, 60), (16, 1, 27, 27), {"groups": 16, "padding": 13}),
        ((1, 2, 90, 90, 90), (2, 1, 9, 1, 1), {"groups": 2}),
        ((8, 3, 130, 130), (48, 3, 7, 7), {"stride": 2}),
        ((8, 96, 30, 30), (96, 8, 3, 3), {"groups": 12}),
        ((1, 48, 40, 40, 40), (16, 48, 3, 3, 3), {}),
    ],
)
def test_thin_layers_get_halo_kernels_and_a_small_workspace(x, weight, options, layouts):
    assert all(map(has_halo, plans(Layer(x, weight, pb.bfloat16, layouts, options=options))))


@pytest.mark.parametrize(
    "options", [{"stride": (500, 1)}, {"dilation": (1, 400)}, {"stride": 999}], ids=str
)
@pytest.mark.parametrize("channels", [1, 8])
def test_outsize_options_make_no_outsize_kernels(channels, options):
    shapes = (64, 16, 1000, 1000), (16, channels, 1, 2)
    layer = Layer(*shapes, pb.bfloat16, LAST, options={"groups": 16 // channels, **options})
    assert all(len(launch.kernel.variables) < 100 for p in plans(layer) for launch in p.launches)


@pytest.mark.parametrize(
    ("channels", "precision", "reported"),
    [(8, "default", "tf32"), (8, "highest", "highest"), (7, "default", "highest")],
)
def test_tf32_needs_eight_channels_and_leave(channels, precision, reported):
    shapes = (8, 2 * channels, 64, 64), (16, channels, 3, 3)
    for p in plans(Layer(*shapes, pb.float32, LAST, options={"groups": 2}), precision):
        assert has_halo(p)
        assert p.precision == reported
        assert any("mma" in launch.kernel.name for launch in p.launches) == (reported == "tf32")


@pytest.mark.parametrize(("weight", "groups"), [((16, 1, 5, 5), 16), ((16, 16, 3, 3), 1)])
def test_other_sizes_need_no_new_kernels(weight, groups):
    kernels = set()
    for batch, height, width in itertools.product([2, 9], [70, 301], [66, 97, 500]):
        shape = batch, 16, height, width
        for p in plans(Layer(shape, weight, pb.bfloat16, LAST, options={"groups": groups})):
            kernels |= {launch.kernel for launch in p.launches if "halo" in launch.kernel.name}
    assert len(kernels) == 3


@pytest.mark.parametrize("family", CHANNELS)
def test_the_search_finds_the_tile_that_trying_each_in_turn_does(family):
    def one_by_one(target, c, axes, fits, cost):
        candidates = [()]
        ladders = [tiles._even_shares(axis) for axis in axes]
        for axis, ladder in enumerate(ladders, 1):
            rest = [later[0] for later in ladders[axis:]]
            longer = ((*shares, share) for shares in candidates for share in ladder)
            candidates = [shares for shares in longer if fits(tiles._tile([*shares, *rest], {}))]

        def price(tile):
            return cost(tile) * max(c.out.shape[0] * prod(tile.counts), 2 * target.multiprocessors)

        if (tile := tiles.cheapest_tile(target, c, axes, fits, cost)) is not None:
            found.append((tile, min((tiles._tile(x, {}) for x in candidates), key=price)))
        return tile

    found = []
    with (
        mock.patch.object(layers, "cheapest_tile", one_by_one),
        mock.patch.object(weights, "cheapest_tile", one_by_one),
    ):
        for seed in range(24):
            list(plans(drawn_layer(family, seed, 8)))
    assert len(found) > 20
    assert [repr(tile) for tile, _ in found] == [repr(expected) for _, expected in found]
