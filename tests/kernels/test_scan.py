"""Scans at sizes and layouts that reach each schedule, and the order that their sums keep."""

import numpy as np
import pytest

import pullback as pb
import table
from emulator import emulator
from foreign import compiling_device
from pullback.autodiff import dispatch
from pullback.compiler.lowering import new_builder
from table import In, case, channels_last

SHAPES = [
    ((300_001,), 0),
    ((2, 140_000), 1),
    ((37, 1500), 1),
    ((1001, 100), 1),
    ((1001, 12), 1),
    ((1001, 3), 1),
    ((9000, 3), 0),
    ((9000, 37), 0),
    ((3, 50, 70), 1),
]
every_shape = pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)


def scan(op, values, device):
    return dispatch.apply(op, pb.tensor(values, device=device)).numpy()


@every_shape
@pytest.mark.parametrize("reverse", [False, True])
def test_a_sum_takes_each_element_once(shape, axis, reverse, device):
    values = np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32)
    turned = (lambda x: np.flip(x, axis)) if reverse else (lambda x: x)
    found = scan(pb.ir.CumulativeSum(axis, reverse), values, device)
    np.testing.assert_array_equal(found, turned(turned(values).cumsum(axis)))


@every_shape
def test_a_sum_never_falls_and_zeros_leave_it_level(shape, axis, device, threads):
    rng = np.random.default_rng(0)
    sizes = rng.random(shape) * 10.0 ** rng.integers(-9, 1, shape)
    wide = [np.float64] * (pb.float64 in pb.backends.get_device(device).dtypes)
    for dtype in (np.float32, *wide):
        values = np.where(rng.random(shape) < 0.5, 0, sizes).astype(dtype)
        threads(1)
        sums = scan(pb.ir.CumulativeSum(axis), values, device)
        steps = np.diff(sums, axis=axis, prepend=dtype(0))
        assert (steps >= 0).all()
        assert (steps[values == 0] == 0).all()
        np.testing.assert_allclose(sums, values.cumsum(axis, np.float64), rtol=5e-6)
        threads(5)
        np.testing.assert_array_equal(scan(pb.ir.CumulativeSum(axis), values, device), sums)


@pytest.mark.parametrize("shape", [(1, 40_000), (3, 1501), (20, 100), (70, 12)], ids=str)
def test_emulated_warps_keep_the_order_too(shape):
    rng = np.random.default_rng(0)
    values = (rng.random(shape) * rng.integers(0, 2, shape)).astype(np.float32)
    for reverse, step in ((False, 1), (True, -1)):
        sums = scan(pb.ir.CumulativeSum(1, reverse), values, emulator(9))[:, ::step]
        np.testing.assert_allclose(sums, values[:, ::step].cumsum(1, np.float64), rtol=5e-6)
        assert (np.diff(sums) >= 0).all()
        assert (np.diff(sums)[values[:, ::step][:, 1:] == 0] == 0).all()


def near_one(rng, shape):
    return np.exp(rng.normal(size=shape) * 1e-3) * rng.choice([-1, 1], shape)


def products(shape, axis):
    def function(m, x):
        return x.cumprod(axis), x.prod(axis)

    return case(f"{shape}", function, In(shape, values=near_one), second_order=False)


ROWS = [
    *(products(shape, axis) for shape, axis in [((2, 1500), 1), ((99, 5), 1), ((700, 19), 0)]),
    case("views", lambda m, x: [x[1:, 1::2].mT.cumsum(axis) for axis in range(3)], (6, 41, 35)),
    case("broadcast", lambda m, x: [x.expand(40, 33).cumsum(axis) for axis in (0, 1)], (33,)),
    case("channels-last", lambda m, x: [x.cumsum(1), x.cumsum(2)], channels_last(2, 20, 9, 7)),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_scans_match_pytorch(row, device):
    table.check(row, pb.float32, device)


def test_long_products_and_their_gradients_cross_chunks(device):
    powers = np.random.default_rng(0).integers(-3, 4, 140_000)
    factors = 2.0 ** np.diff(powers, prepend=0)
    x = pb.tensor(factors, dtype=pb.float32, device=device, requires_grad=True)
    out = x.cumprod(0)
    np.testing.assert_array_equal(out.numpy(), 2.0**powers)
    later = np.cumsum(2.0 ** powers[::-1])[::-1]
    np.testing.assert_allclose(pb.grad(out.sum(), x)[0].numpy(), later / factors, rtol=1e-6)


def test_third_derivatives_of_a_product_are_right_at_zeros(device):
    x = pb.tensor([0.0, 3.0, 0.0, 5.0, 7.0], device=device, requires_grad=True)
    value = x.cumprod(0).sum()
    for by in (0, 2):
        value = pb.grad(value, x, create_graph=True)[0][by]
    assert value.item() == 3 * (1 + 5 + 35)
    assert pb.grad(value, x)[0].tolist() == [0, 41, 0, 24, 15]


@every_shape
def test_a_scan_takes_at_most_two_launches_and_compiles_for_cuda(shape, axis):
    pytest.importorskip("cuda.bindings")
    for device in ("cpu", compiling_device("sm_90")):
        x = pb.zeros(shape, device=device)
        p = new_builder(x._array.layout.device)
        p.apply(pb.ir.CumulativeSum(axis), p.argument(x._array.layout))
        assert len(p.launches) <= 2
        assert x.cumsum(axis).shape == shape
