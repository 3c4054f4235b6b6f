"""Padding and interpolation beyond the table: random options, edges, long axes and errors."""

import itertools
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import table
from cases.resampling import CASES
from foreign import compiling_device
from pullback.ir import Interpolate, InterpolateBackward, Pad, PadBackward, TensorIr

FACTORS = (0.5, 2, 1.1, 2.3, 1 / 3, 0.7, 1.02)


def run(function, x, seed, device):
    """The result for the array `x`, and the gradient for the array `seed`."""
    leaf = pb.tensor(x, device=device, requires_grad=True)
    out = function(leaf)
    (grad,) = pb.grad([out], [leaf], [pb.tensor(seed, device=device)])
    return out.detach().numpy(), grad.numpy()


def along_axes(matrices, x):
    for axis, matrix in enumerate(matrices, x.ndim - len(matrices)):
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def check_against_matrices(function, matrices, device, what):
    """`function` applies a matrix to each of the last axes, and its gradient their transposes."""
    rng = np.random.default_rng(0)
    dtype, tolerance = (np.float64, 1e-12) if device == "cpu" else (np.float32, 1e-5)
    outputs, inputs = zip(*(matrix.shape for matrix in matrices), strict=True)
    x, seed = (rng.standard_normal((1, 3, *shape)).astype(dtype) for shape in (inputs, outputs))
    out, grad = run(function, x, seed, device)
    table.assert_close(out, along_axes(matrices, x), tolerance, what)
    table.assert_close(grad, along_axes([m.T for m in matrices], seed), tolerance, what)


def pytorch_matrix(length, mode, **options):
    """PyTorch's forward on one axis. Its backward is not always the transpose of that."""
    identity = torch.eye(length, dtype=torch.float64)[None]
    if mode not in ("linear", "cubic"):
        return F.interpolate(identity, mode=mode, **options)[0].T.numpy()
    key, unchanged = ("size", length) if "size" in options else ("scale_factor", 1)
    options[key] = (unchanged, options[key])
    return F.interpolate(identity[None], mode=f"bi{mode}", **options)[0, 0].T.numpy()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic", "area"])
def test_interpolate_matches_pytorch_and_its_gradient_is_the_transpose(mode, device):
    rng = random.Random(mode)
    for _ in range(60 if device == "cpu" else 6):
        sizes = [rng.choice([1, 2, rng.randint(3, 40), rng.randint(3, 40)]) for _ in range(2)]
        options = {}
        if mode in ("linear", "cubic"):
            options = {"align_corners": rng.random() < 0.4, "antialias": rng.random() < 0.4}
        if rng.random() < 0.5:
            key, values = "size", [rng.choice([1, rng.randint(2, 60)]) for _ in sizes]
        else:
            options["recompute_scale_factor"] = rng.random() < 0.3
            factors = [*FACTORS, rng.uniform(0.2, 3)]
            key = "scale_factor"
            values = [rng.choice([f for f in factors if f * size >= 1]) for size in sizes]
        matrices = [
            pytorch_matrix(size, mode, **options, **{key: value})
            for size, value in zip(sizes, values, strict=True)
        ]
        options |= {"mode": mode, key: values}
        check_against_matrices(
            lambda x, options=options: pb.interpolate(x, **options),
            matrices,
            device,
            f"{sizes} {options}",
        )


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad_matches_pytorch_and_its_gradient_is_the_transpose(mode, device):
    rng = random.Random(mode)
    for _ in range(60 if device == "cpu" else 10):
        amounts, matrices = [], []
        for _ in range(2):
            size = rng.choice([1, 2, rng.randint(3, 12), rng.randint(13, 70)])
            crop = size // 3
            most = {"reflect": size - 1, "circular": size - crop}.get(mode, size + 9)
            pair = [rng.choice([most, rng.randint(-crop, most)]) for _ in range(2)]
            amounts += pair
            identity = torch.eye(size, dtype=torch.float64)[None]
            matrices.insert(0, F.pad(identity, pair, mode)[0].T.numpy())
        check_against_matrices(
            lambda x, amounts=amounts: pb.pad(x, amounts, mode), matrices, device, str(amounts)
        )


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("antialias", [False, True])
def test_cubic_has_every_rank(rank, antialias, device):
    old, new = (5, 9, 6)[:rank], (8, 4, 7)[:rank]
    matrices = [
        pytorch_matrix(a, "cubic", size=b, antialias=antialias)
        for a, b in zip(old, new, strict=True)
    ]
    check_against_matrices(
        lambda x: pb.interpolate(x, new, mode="cubic", antialias=antialias), matrices, device, ""
    )


def test_nearest_gradient_follows_the_scale_factor(device):
    x, seed = np.float32([[[1, 2, 3]]]), np.ones((1, 1, 6), np.float32)
    out, grad = run(lambda x: pb.interpolate(x, scale_factor=2.3), x, seed, device)
    assert out.tolist() == [[[1, 1, 1, 2, 2, 3]]]
    assert grad.tolist() == [[[3, 2, 1]]]


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"size": 1_300_021}, Fraction(1_000_003, 1_300_021)),
        ({"scale_factor": 1.1}, Fraction(10, 11)),
    ],
)
def test_long_axes_keep_their_coordinates(options, step, device):
    """In float32 they would be off by up to a sixteenth of an element."""
    size = 1_000_003
    labels = np.arange(size, dtype=np.int32)
    picked = pb.interpolate(pb.tensor(labels[None, None], device=device), **options).numpy()[0, 0]
    outputs = np.arange(len(picked))
    np.testing.assert_array_equal(picked, outputs * step.numerator // step.denominator)

    stripes = (labels % 2).astype(np.float32)
    out = pb.interpolate(pb.tensor(stripes[None, None], device=device), mode="linear", **options)
    expected = np.interp((outputs + 0.5) * float(step) - 0.5, labels, stripes)
    table.assert_close(out.numpy()[0, 0], expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.int64, np.bool_])
def test_copying_modes_keep_every_bit(dtype, device):
    values = np.int64([[[2**62 + 1, 0, -(2**53) - 1]]]).astype(dtype)
    x = pb.tensor(values, device=device)
    np.testing.assert_array_equal(pb.interpolate(x, 6).numpy(), values.repeat(2, -1), strict=True)
    np.testing.assert_array_equal(
        pb.pad(x, (0, 2), "reflect").numpy(), values[..., [0, 1, 2, 1, 0]]
    )
    assert pb.pad(x, (1, 0), value=2**60 + 1).numpy()[0, 0, 0] == dtype(2**60 + 1)


def test_an_infinity_reaches_only_its_own_taps(device):
    matrices = [pytorch_matrix(a, "linear", size=b) for a, b in ((9, 14), (20, 34))]
    x, seed = np.zeros((1, 3, 9, 20), np.float32), np.zeros((1, 3, 14, 34), np.float32)
    x[0, 1, 4, 7] = seed[0, 1, 6, 9] = np.inf
    out, grad = run(lambda x: pb.interpolate(x, (14, 34), mode="bilinear"), x, seed, device)
    np.testing.assert_array_equal(out != 0, along_axes(matrices, x != 0) != 0)
    np.testing.assert_array_equal(grad != 0, along_axes([m.T for m in matrices], seed != 0) != 0)


def test_half_types_sum_in_float32(device):
    x = pb.ones(1, 1, 1, 1, dtype=pb.bfloat16, device=device, requires_grad=True)
    for out in (pb.pad(x, (0, 63, 0, 63), "replicate"), pb.interpolate(x, 64)):
        assert pb.grad([out], [x], [pb.ones_like(out)])[0].item() == 4096


FUNCTIONS = {
    "pad": lambda x: pb.pad(x, (2, 1, 1, 3), "reflect"),
    "nearest": lambda x: pb.interpolate(x, (7, 30)),
    "bilinear": lambda x: pb.interpolate(x, (7, 30), mode="bilinear"),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_views_act_as_packed_copies(function, device):
    whole = pb.tensor(np.random.default_rng(0).random((2, 9, 12, 41), np.float32), device=device)
    for view in (whole[:, 1:, ::2, 1::2], whole.mT, whole[:, :1, :, :1].expand(2, 3, 12, 20)):
        expected = function(view.contiguous()).numpy()
        table.assert_close(function(view).numpy(), expected, 1e-6)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_negative_strides_act_as_packed_copies(function):
    flipped = np.random.default_rng(0).random((2, 3, 12, 41), np.float32)[:, ::-1, ::-1, ::-1]
    expected = function(pb.tensor(flipped.copy())).numpy()
    table.assert_close(function(pb.from_dlpack(flipped)).numpy(), expected, 1e-6)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_results_keep_the_layout(function, device):
    x = pb.ones(2, 12, 5, 6, device=device)
    assert function(x).is_contiguous()
    out = function(x.contiguous(memory_format=pb.channels_last))
    assert out.is_contiguous(memory_format=pb.channels_last)


@pytest.mark.parametrize("size", [(1, 1500), (1500, 1)])
def test_an_axis_of_one_stays_channels_last(size, device):
    values = np.random.default_rng(0).random((1, *size, 3), np.float32)
    x = pb.tensor(values, device=device).permute(0, 3, 1, 2)
    out = pb.interpolate(x, (40, 40), mode="bilinear")
    assert out.is_contiguous(memory_format=pb.channels_last)
    expected = F.interpolate(torch.tensor(x.numpy()).double(), (40, 40), mode="bilinear")
    table.assert_close(out.numpy(), expected.numpy(), 1e-6)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_an_empty_batch(function, device):
    x = pb.ones(0, 3, 5, 6, device=device, requires_grad=True)
    out = function(x)
    assert out.shape[:2] == (0, 3)
    assert pb.grad([out], [x], [pb.ones_like(out)])[0].shape == x.shape


def test_padding_from_and_to_nothing(device):
    empty, ones = np.zeros((2, 0), np.float32), np.ones((2, 3), np.float32)
    out, grad = run(lambda x: pb.pad(x, (1, 2), value=7), empty, ones, device)
    assert (out.tolist(), grad.shape) == ([[7, 7, 7]] * 2, (2, 0))
    out, grad = run(lambda x: pb.pad(x, (-1, -2), "replicate"), ones, empty, device)
    assert (out.shape, grad.tolist()) == ((2, 0), [[0, 0, 0]] * 2)
    out, grad = run(lambda x: pb.pad(x, (-4, 3), "replicate"), ones, ones[:, :2], device)
    assert (out.tolist(), grad.tolist()) == ([[1, 1]] * 2, [[0, 0, 2]] * 2)


def test_a_graph_file_keeps_the_options(tmp_path):
    def function(x):
        padded = pb.pad(pb.pad(x, (1, -1), value=0.5), (2, 1), "circular")
        out = pb.interpolate(padded, scale_factor=1.7, mode="cubic")
        return pb.grad([(out * out).sum()], [x])[0]

    x = pb.tensor([[[1.0, 4.0, 2.0, 8.0]]], requires_grad=True)
    program = pb.trace(function, x)
    program.save(tmp_path / "graph")
    loaded = pb.load_graph(tmp_path / "graph")
    assert loaded.nodes == program.nodes
    np.testing.assert_array_equal(loaded(x).detach().numpy(), function(x).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pb.pad(x, (1,)), "two amounts for each axis"),
        (lambda x: pb.pad(x, (1.0, 1)), "must be integers"),
        (lambda x: pb.pad(x, (1,) * 10), r"last axes of shape \(1, 2, 3, 4\)"),
        (lambda x: pb.pad(x, (1, 1), "edge"), "mode must be one of"),
        (lambda x: pb.pad(x, (-3, -2)), "cannot crop more"),
        (lambda x: pb.pad(x, (4, 0), "reflect"), r"less than the size.*\(4, 0\).*size 4"),
        (lambda x: pb.pad(x, (4, -1), "circular"), "wrap around only once"),
        (lambda x: pb.pad(x[..., :0], (1, 0), "replicate"), "an element to repeat"),
        (lambda x: pb.pad(x, (1, 1), "reflect", 2), "only constant padding takes a value"),
        (lambda x: pb.pad(x.to(pb.uint8), (1, 1), value=300), "not a value of uint8"),
        (lambda x: pb.pad(x.numpy(), (1, 1)), "expects a pullback tensor"),
        (lambda x: pb.interpolate(x), "either size or scale_factor"),
        (lambda x: pb.interpolate(x, 2, 2.0), "either size or scale_factor"),
        (lambda x: pb.interpolate(x, (2, 2, 2)), "one integer or 2"),
        (lambda x: pb.interpolate(x, 0), "spatial sizes must be from 1"),
        (lambda x: pb.interpolate(x[..., :0], 2), "spatial sizes must be from 1"),
        (lambda x: pb.interpolate(x, scale_factor=1e300), "spatial sizes must be from 1"),
        (lambda x: pb.interpolate(x, scale_factor=float("nan")), "positive, finite"),
        (lambda x: pb.interpolate(x, scale_factor=(2,)), "positive, finite"),
        (lambda x: pb.interpolate(x[0, 0], 2), "1 to 3 spatial axes"),
        (lambda x: pb.interpolate(x, 2, mode="trilinear"), "with 3 spatial axes"),
        (lambda x: pb.interpolate(x, 2, mode="spline"), "mode must be one of"),
        (lambda x: pb.interpolate(x, 2, align_corners=False), "align_corners is for"),
        (lambda x: pb.interpolate(x, 2, antialias=True), "antialias are for"),
        (lambda x: pb.interpolate(x, 2, recompute_scale_factor=True), "needs a scale_factor"),
        (lambda x: pb.interpolate(x.to(pb.int32), 2, mode="area"), "takes floats; got int32"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call(pb.zeros(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Pad((1,), (), "constant"), "a pair of amounts"),
        (PadBackward((2,), (1,), "reflect"), "less than the size"),
        (Interpolate((8,), "linear", scale_factors=(3.0,)), "do not take size"),
        (InterpolateBackward((2,), "linear", scale_factors=(float("inf"),)), "do not take size"),
    ],
)
def test_ops_check_what_the_functions_never_pass(op, message):
    with pytest.raises(pb.PullbackError, match=message):
        op.create(TensorIr(0, (1, 1, 4), pb.float32), new_id=itertools.count(1).__next__)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_compiles_for_other_processors(arch):
    rows = {row.name: row for row in CASES}
    for name in ("pad-replicate", "interpolate-nearest", "interpolate-bilinear-channels-last"):
        assert table.run(rows[name], pb.float32, compiling_device(arch), higher=False).gradients
