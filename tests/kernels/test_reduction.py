"""Reductions and norms at sizes that reach each schedule, and on data that is hard to sum."""

import numpy as np
import pytest

import pullback as pb
import table
from foreign import compiling_device
from table import In, case, channels_last

F32 = {"dtype": pb.float32}


def batch_norm(m, x, weight, bias):
    return m.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(m, x, weight, bias):
    return m.group_norm(x, 6, weight, bias)


def layer_norm(m, x, weight, bias):
    return m.layer_norm(x, weight.shape, weight, bias)


def large(name, function, x, channels, dtype=pb.float32):
    affine = [In((channels,), **F32)] * 2
    return case(name, function, x, *affine, dtypes=(dtype,), second_order=False)


LARGE = [
    large("columns of vectors", batch_norm, channels_last(9, 72, 23, 19), 72, pb.bfloat16),
    large("narrow columns", batch_norm, channels_last(2, 3, 150, 131), 3),
    large("rows of vectors", batch_norm, In((5, 6, 52, 50)), 6),
    large("short rows", batch_norm, In((33, 48, 7, 7)), 48),
    large("channels-last groups", group_norm, channels_last(2, 24, 40, 41), 24),
    large("many rows", layer_norm, In((701, 100)), 100),
]


@pytest.mark.parametrize("row", LARGE, ids=lambda row: row.name)
def test_large_norms_match_pytorch(row, device):
    table.check(row, row.dtypes[0], device)


@pytest.mark.parametrize("row", LARGE[::2], ids=lambda row: row.name)
def test_large_norms_compile_for_cuda(row):
    pytest.importorskip("cuda.bindings")
    assert table.run(row, row.dtypes[0], compiling_device("sm_90"), higher=False).gradients


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 70_000), (0,)),
        ((2_000_004,), (0,)),
        ((3, 11, 5, 13, 7, 9), (0, 2, 4)),
        ((3, 11, 5, 13, 7, 9), (1, 3, 5)),
        ((40_001, 2), (1,)),
    ],
)
def test_sums_take_each_element_once(shape, axes, device):
    values = np.random.default_rng(0).integers(0, 8, shape).astype(np.float32)
    x = pb.tensor(values, device=device)
    np.testing.assert_array_equal(x.sum(axes).numpy(), values.sum(axes, np.float64))
    np.testing.assert_array_equal(x[1:].sum(axes).numpy(), values[1:].sum(axes, np.float64))


@pytest.mark.parametrize("layout", [pb.contiguous_format, pb.channels_last])
def test_statistics_are_accurate_far_from_zero_and_beside_an_outlier(layout, device, threads):
    values = np.random.default_rng(0).standard_normal((5, 6, 52, 50))
    values[:, 0] += 1e4
    values[:, 1] *= 1e-12
    values[:, 2] *= 1e12
    values[0, 3, 0, 0] = 1e5
    values[:, 4] = 0.1
    x = pb.tensor(values, dtype=pb.float32, device=device).contiguous(layout)
    runs = []
    for count in (1, 5):
        threads(count)
        mean, variance = x.new_zeros(6), x.new_zeros(6)
        pb.batch_norm(x, mean, variance, training=True, momentum=1.0)
        runs.append((mean, variance))
    assert table.bits(runs[:1]) == table.bits(runs[1:])
    exact = x.numpy().astype(np.float64)
    np.testing.assert_allclose(mean.numpy(), exact.mean((0, 2, 3)), rtol=1e-4)
    np.testing.assert_allclose(variance.numpy(), exact.var((0, 2, 3), ddof=1), rtol=5e-5)


def test_a_nan_spoils_only_its_own_channel(device):
    values = np.ones((3, 6, 5, 7), np.float32)
    values[2, 1, 4, 6], values[0, 2, 0, 0] = np.nan, np.inf
    out = pb.batch_norm(pb.tensor(values, device=device), None, None, training=True).numpy()
    assert np.isnan(out[:, 1:3]).all()
    assert (out[:, [0, 3, 4, 5]] == 0).all()


def test_a_norm_makes_no_float32_copy_and_is_one_op_each_way():
    def step(x, weight, bias, grad):
        out = batch_norm(pb, x, weight, bias)
        return out, pb.grad(out, [x, weight, bias], grad)

    x = pb.ones(3, 6, 5, 7, dtype=pb.bfloat16, requires_grad=True)
    affine = (pb.ones(6, requires_grad=True) for _ in range(2))
    nodes = pb.trace(step, x, *affine, x.detach()).nodes
    large = [(n.op.name, y.dtype) for n in nodes for y in n.outputs if y.shape == x.shape]
    assert {dtype for _, dtype in large} == {pb.bfloat16}
    assert [name for name, _ in large if name not in ("Leaf", "Detach")] == ["Norm", "NormGradient"]


@pytest.mark.parametrize("function", [batch_norm, group_norm, layer_norm])
def test_third_derivatives_match_differences_of_second_ones(function):
    rng = np.random.default_rng(0)
    shapes = [(3, 12, 12), (12,), (12,)]
    point, direction = ([pb.tensor(rng.normal(size=shape)) for shape in shapes] for _ in range(2))

    def second(*inputs):
        inputs = [x.requires_grad_() for x in inputs]
        grads = [function(pb, *inputs)]
        for _ in range(2):
            grads = pb.grad(sum(g.sin().sum() for g in grads), inputs, create_graph=True)
        return grads

    def moved(step):
        return [x + step * d for x, d in zip(point, direction, strict=True)]

    exact = pb.jvp(second, moved(0), direction)[1]
    for third, ahead, behind in zip(
        exact, second(*moved(1e-7)), second(*moved(-1e-7)), strict=True
    ):
        table.assert_close(third.numpy(), ((ahead - behind) / 2e-7).numpy(), 1e-6)


@pytest.mark.parametrize(
    "shape", [(2, 96, 90, 2), (1, 83, 101, 3), (3, 64, 64, 5), (5000, 1, 2, 3)]
)
def test_sums_down_a_few_channels(shape):
    values = np.random.default_rng(0).normal(3, 1, shape).astype(np.float32)
    x, wide = pb.tensor(values), values.astype(np.float64)
    for axes in ((0, 1, 2), (1, 2)):
        np.testing.assert_allclose(x.mean(axes).numpy(), wide.mean(axes), 1e-6)
        np.testing.assert_array_equal(x.amax(axes).numpy(), values.max(axes))
        found = pb.jit(lambda y, axes=axes: (y * y).sum(axes))(x)
        np.testing.assert_allclose(found.numpy(), (wide * wide).sum(axes), 1e-6)
