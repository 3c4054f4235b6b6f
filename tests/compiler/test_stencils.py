"""Stencils: random filters against PyTorch in float64, and the kernels that losses become."""

import os
import random

import numpy as np
import pytest
import torch

import pullback as pb
from foreign import compiling_device
from pullback.align.mapping import determinant
from pullback.backends import get_device
from pullback.compiler import lowering

SEEDS = range(int(os.environ.get("PULLBACK_TEST_PROGRAMS", "24")))
SIZES = {1: [[40, 1100, 2500]], 2: [[13, 33], [14, 61, 290]], 3: [[12, 41], [12, 19], [13, 70]]}


def functions(library):
    return getattr(library.nn, "functional", library)


def draw_filter(draw, library, like):
    """Some way to write a small filter. It suits any number of channels."""
    rank, f, rng = like.ndim - 2, functions(library), np.random.default_rng(draw.randrange(99))
    axes = draw.sample(range(rank), draw.choice([rank, rank, draw.randint(1, rank)]))
    kind = draw.choice(["separable", "transposed", "dense", "pool", "pools", "shifts", "boxes"])
    taps = [
        draw.choice([2, 3, 4, 5][: 2 if rank == 3 else 4] if kind == "dense" else [2, 3, 6, 7])
        for _ in range(rank)
    ]
    taps = [count if axis in axes else 1 for axis, count in enumerate(taps)]
    padding = [draw.randint(0, count // 2) for count in taps]
    mode = draw.choice([None, None, "constant", "reflect", "replicate", "circular"])
    amounts = [draw.randint(0, 3) for _ in range(2 * rank)]
    weights = rng.uniform(0.1, 1.0, (like.shape[1], 1, *taps))

    def convolve(x, weights, padding):
        name = f"conv_transpose{rank}d" if kind == "transposed" else f"conv{rank}d"
        weights = library.tensor(weights / weights[0].sum(), dtype=x.dtype, device=x.device)
        weights = library.cat([weights] * (x.shape[1] // len(weights)))
        return getattr(f, name)(x, weights, padding=padding, groups=x.shape[1])

    def along(x, axis):
        def only(values, other):
            return [n if at == axis else other for at, n in enumerate(values)]

        if kind == "pools":
            return getattr(f, f"avg_pool{rank}d")(x, only(taps, 1), 1, only(padding, 0))
        if kind in ("separable", "transposed"):
            line = weights[:, :, *map(slice, only(taps, 1))]
            return convolve(x, line, only(padding, 0))
        size = x.shape[axis + 2] - taps[axis] + 1
        shifts = [x.narrow(axis + 2, at, size) for at in range(taps[axis])]
        if kind == "boxes":
            return sum(shifts) / len(shifts)
        return sum(shift * float(w) for shift, w in zip(shifts, weights.flat, strict=False))

    def apply(x):
        x = f.pad(x, amounts, mode) if mode else x
        if kind == "dense":
            return convolve(x, weights, [0] * rank if mode else padding)
        if kind == "pool":
            return getattr(f, f"avg_pool{rank}d")(x, taps, 1, padding)
        for axis in axes:
            x = along(x, axis)
        return x

    return apply


def program(seed, library, x, y, gain):
    """Filters some functions of x and y, combines them, and gives values and gradients."""
    draw = random.Random(seed)
    blur = draw_filter(draw, library, x)
    choices = [x, y, x * x, x * y, (x - 0.5) * gain, y.cos(), x.flip(-1)]
    fields = draw.sample(choices, draw.randint(1, 5))
    stacking = draw.choice([None, None, None, 0, 1])
    if stacking is None:
        moments = [blur(field) for field in fields]
    else:
        whole, count = blur(library.cat(fields, stacking)), x.shape[stacking]
        moments = [whole.narrow(stacking, at * count, count) for at in range(len(fields))]
        moments = whole.chunk(len(fields), stacking) if draw.random() < 0.5 else moments
    mixed = moments[0] * gain
    for moment in moments[1:]:
        mixed = draw.choice([library.add, library.mul, lambda a, b: a / (b * b + 1)])(mixed, moment)
    loss = draw.choice([
        lambda: mixed.square().mean(),
        lambda: mixed.sin().flatten(2).mean(-1).square().sum(),
        lambda: mixed.square().sum((0, *range(2, x.ndim))).log().sum() + moments[-1].sum(),
        lambda: (mixed[..., 1:] * mixed[..., :-1]).sum(),
    ])()  # fmt: skip
    grad = pb.grad if library is pb else torch.autograd.grad
    shown = [mixed, moments[0]][: draw.randrange(3)]
    return [z.detach() for z in (loss, *shown, *grad(loss, [x, y, gain], materialize_grads=True))]


def inputs_for(seed, library, device="cpu", dtype=None):
    draw, rng = random.Random(-seed), np.random.default_rng(seed)
    shape = (draw.choice([1, 2]), draw.choice([1, 3]), *map(draw.choice, SIZES[1 + seed % 3]))
    shapes = (shape, shape, (shape[1], *[1] * len(shape[2:])))
    x, y, gain = (library.tensor(rng.random(s), dtype=dtype, device=device) for s in shapes)
    y = y.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 4 == 0 else y
    return [z.requires_grad_() for z in (x, y, gain)]


def launches(fn, *inputs):
    with pb.profile(quiet=True) as profile:
        fn(*inputs)
    return [kernel.name for kernel in profile.kernels]


def assert_close(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        a, b = a.float().numpy() if a.dtype.itemsize == 2 else a.numpy(), b.numpy()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("seed", SEEDS)
def test_random_filters_match_pytorch_and_repeat_their_bits(seed, device, threads):
    is_double = seed % 5 == 0 and get_device(device).target.has_float64
    inputs = inputs_for(seed, pb, device, pb.float64 if is_double else pb.float32)
    compiled = pb.jit(lambda *inputs: program(seed, pb, *inputs))
    found = compiled(*inputs)
    assert_close(
        found, program(seed, torch, *inputs_for(seed, torch)), 1e-12 if is_double else 2e-5
    )
    threads(3)
    assert [x.numpy().tobytes() for x in compiled(*inputs)] == [x.numpy().tobytes() for x in found]


@pytest.mark.parametrize("arch", ["sm_90", "neon"])
@pytest.mark.parametrize("seed", [1, 2, 9])
def test_stencils_compile_for_other_machines(seed, arch):
    pytest.importorskip("cuda.bindings")
    inputs = inputs_for(seed, pb, compiling_device(arch), pb.float32)
    names = launches(pb.jit(lambda *inputs: program(seed, pb, *inputs)), *inputs)
    assert any("stencil" in name for name in names)


def thin_program(seed, library, x, y, gain):
    """A convolution of a few channels, whose results are used both together and one by one."""
    draw, rng, rank, channels = (
        random.Random(seed),
        np.random.default_rng(seed),
        x.ndim - 2,
        x.shape[1],
    )
    f, groups = functions(library), draw.choice([1, channels])

    def layer(x, groups, taps, padding):
        outputs, is_transposed = draw.choice([2, 3]), draw.random() < 0.4
        pairs = (channels, outputs) if is_transposed else (groups * outputs, channels // groups)
        weights = library.tensor(rng.normal(size=(*pairs, *taps)), dtype=x.dtype, device=x.device)
        convolve = getattr(f, f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d")
        return convolve(x, weights, padding=padding, groups=groups)

    x = x * gain
    z = layer(x, groups, [draw.choice([1, 2, 3]) for _ in range(rank - 1)] + [2], draw.randrange(2))
    parts, mixed = z.split(1, 1), layer(x * y, 1, [1] * rank, 0)
    rough = (z * z + 1).sqrt() * library.arange(z.shape[1], device=x.device).reshape(
        -1, *[1] * rank
    )
    loss = (parts[0] * parts[-1]).sin().mean() + rough.mean((0, 1)).sum() + mixed.square().mean()
    grad = pb.grad if library is pb else torch.autograd.grad
    return [v.detach() for v in (loss, *[rough][: seed % 2], *grad(loss, [x, y]))]


@pytest.mark.parametrize("seed", SEEDS[:9])
def test_thin_convolutions_that_are_split_match_pytorch(seed, device):
    inputs = inputs_for(seed, pb, device, pb.float32)
    compiled = pb.jit(lambda *inputs: thin_program(seed, pb, *inputs))
    assert_close(compiled(*inputs), thin_program(seed, torch, *inputs_for(seed, torch)), 2e-5)
    if device != "webgpu":  # Its shared memory holds fewer filters.
        assert any("stencil" in name for name in launches(compiled, *inputs))


def test_a_penalty_on_the_jacobian_takes_one_kernel_each_way():
    (field, _), (differences, _) = pair((1, 3, 9, 10, 35)), pair((9, 1, 2, 2, 2))

    def step(field):
        slopes = pb.conv3d(field, differences, groups=3)
        entries = slopes.split(1, dim=1)
        ratio = determinant([entries[:3], entries[3:6], entries[6:]])
        loss = (slopes.square() + 0.02).sqrt().mean() + (0.1 - ratio).relu().mean()
        return loss.detach(), *pb.grad(loss, [field])

    assert_close(pb.jit(step)(field.requires_grad_()), step(field), 1e-5)
    assert ["stencil" in name for name in launches(pb.jit(step), field)] == [
        True,
        False,
        False,
        True,
    ]


def pair(shape, device="cpu", dtype=pb.float32):
    rng = np.random.default_rng(shape)
    return [pb.tensor(rng.random(shape), dtype=dtype, device=device) for _ in range(2)]


def correlation(blur):
    def step(x, y):
        x = x.detach().requires_grad_()
        mean_x, mean_y, square_x, square_y, product = blur([x, y, x * x, y * y, x * y])
        variances = (square_x - mean_x * mean_x) * (square_y - mean_y * mean_y)
        loss = 1 - ((product - mean_x * mean_y).square() / (variances + 1e-3)).mean()
        return loss.detach(), *pb.grad(loss, [x])

    return step


def separable(x):
    taps = pb.tensor([0.1, 0.2, 0.4, 0.2, 0.1], dtype=x.dtype, device=x.device)
    rows = taps.expand(x.shape[1], 5)
    x = pb.conv2d(x, rows.reshape(-1, 1, 5, 1), groups=x.shape[1])
    return pb.conv2d(x, rows.reshape(-1, 1, 1, 5), groups=x.shape[1])


def shifted(x):
    for axis in (2, 3):
        padded = pb.pad(x, (0, 0, 2, 2) if axis == 2 else (2, 2))
        x = sum(padded.narrow(axis, at, x.shape[axis]) for at in range(5)) / 5
    return x


def each(blur):
    return lambda maps: map(blur, maps)


def dense(x):
    return pb.conv2d(
        x, pb.ones(3, 1, 5, 5, dtype=x.dtype, device=x.device) / 25, padding=2, groups=3
    )


BLURS = {
    "convolutions": each(separable),
    "dense": each(dense),
    "padded": each(lambda x: separable(pb.pad(x, (2, 2, 2, 2)))),
    "pool": each(lambda x: pb.avg_pool2d(x, 5, 1, 2)),
    "shifts": each(shifted),
    "stacked images": lambda maps: separable(pb.cat(maps)).chunk(5),
    "stacked channels": lambda maps: pb.avg_pool2d(pb.cat(maps, 1), 5, 1).split(3, 1),
    "stacked and sliced": lambda maps: (lambda y: [y[at : at + 2] for at in range(0, 10, 2)])(
        separable(pb.cat(maps))
    ),
}


@pytest.mark.parametrize("name", BLURS)
def test_a_loss_of_moments_takes_one_kernel_each_way(name, device):
    step, inputs = correlation(BLURS[name]), pair((2, 3, 30, 41), device)
    compiled = pb.jit(step)
    assert_close(compiled(*inputs), step(*inputs), 1e-4)
    names = launches(compiled, *inputs)
    assert ["stencil" in x for x in names if not x.startswith("sum")] == [True, True]


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16], ids=str)
def test_half_types_add_in_float32(dtype, device):
    def fn(x, y):
        blurred = pb.avg_pool2d(x * 30000.0, 7, 1, 3) * y
        return blurred, blurred.mean()

    inputs = pair((2, 3, 21, 45), device, dtype)
    assert_close(pb.jit(fn)(*inputs), fn(*(x.float() for x in inputs)), 0.01)


def test_filters_of_unlike_windows_share_a_kernel(device):
    def fn(x, _):
        taps = pb.tensor([-0.5, 0.0, 0.5], device=device)
        shapes = [(3, 1, 1), (1, 3, 1), (1, 1, 3)]
        slopes = [pb.conv3d(x, taps.reshape(1, 1, *s), padding=[n // 2 for n in s]) for s in shapes]
        return (sum(slope.square() for slope in slopes) + pb.avg_pool3d(x, 5, 1, 2),)

    inputs = pair((2, 1, 9, 20, 37), device)
    assert_close(pb.jit(fn)(*inputs), fn(*inputs), 1e-6)
    assert len(launches(pb.jit(fn), *inputs)) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_windows(value, device):
    def fn(x):
        return pb.avg_pool3d(1.0 / x, 3, 1, 1)

    x = np.ones((1, 1, 12, 20, 40), np.float32)
    x[0, 0, 3, 19, 0] = 1 / value
    x = pb.tensor(x, device=device)
    np.testing.assert_allclose(pb.jit(fn)(x).numpy(), fn(x).numpy(), rtol=1e-6)


def test_captured_weights_are_read_on_each_call(device):
    weights, (x, _) = pb.ones(1, 1, 3, 3, device=device), pair((1, 1, 9, 9), device)
    compiled = pb.jit(lambda x: pb.conv2d(x, weights) + pb.conv2d(x * x, weights))
    before = compiled(x)
    weights.assign(weights * 2.0)
    assert_close([compiled(x)], [before * 2.0], 1e-6)


def test_a_new_size_compiles_no_kernel(device, monkeypatch):
    kernels, step = [], pb.jit(correlation(BLURS["convolutions"]))

    def note(_, planned):
        kernels.append([x.kernel for x in planned if "stencil" in x.name])

    monkeypatch.setattr(lowering, "compile_in_parallel", note)
    for shape in (2, 3, 32, 64), (1, 3, 75, 301):
        step(*pair(shape, device))
    first, second = (found for found in kernels if found)
    assert first == second


@pytest.mark.parametrize(
    ("shape", "passes"),
    [((2, 3, 40, 40), 1), ((2, 32, 28, 28), 2), ((600, 1, 8, 8), 2)],
    ids=["one pass", "many channels", "small planes"],
)
def test_convolutions_that_would_gain_nothing_keep_their_own_kernels(shape, passes):
    def layers(x, _):
        for taps in [(1, 3), (3, 1)][:passes]:
            x = pb.conv2d(x, pb.ones(shape[1], 1, *taps), groups=shape[1])
        return x.relu()

    assert not any("stencil" in name for name in launches(pb.jit(layers), *pair(shape)))
