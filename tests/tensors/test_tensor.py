"""Making tensors and reading them."""

import copy
import functools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pullback as pb
from pullback.backends import get_device
from pullback.dtypes import TENSOR_DTYPES, to_numpy


@pytest.mark.parametrize("dtype", TENSOR_DTYPES, ids=str)
def test_tensor_and_numpy_copy(dtype, device):
    if dtype not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    source = np.arange(15).reshape(3, 5).astype(to_numpy(dtype))[::-1, 1::2]
    expected, x = source.copy(), pb.tensor(source, device=device)
    source[...] = 0
    x.numpy()[...] = 0
    assert (x.dtype, x.device, x.shape) == (dtype, device, (3, 2))
    np.testing.assert_array_equal(x.T.numpy(), expected.T, strict=True)
    assert pb.full((2,), 1, dtype=dtype, device=device).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, pb.float32),
        ([[1, 2.5]], pb.float32),
        ([], pb.float32),
        ([1, 2], pb.int64),
        (True, pb.bool),
        (np.float64(1.5), pb.float64),
        (np.ones(2, ">f4"), pb.float32),
        ([np.full(2, 0.1)], pb.float64),
        ([[1.5, np.float64(0.1)]], pb.float64),
    ],
)
def test_dtype_follows_the_data(data, dtype):
    assert pb.tensor(data).dtype is dtype
    assert pb.tensor(data).tolist() == np.asarray(data).tolist()


def test_promotion_is_pytorch_s():
    def same(ours, theirs):
        assert f"torch.{ours.dtype}" == str(theirs.dtype)

    def pair(dtype, shape):
        return pb.ones(shape, dtype=dtype), torch.ones(shape, dtype=getattr(torch, str(dtype)))

    for first in TENSOR_DTYPES:
        for shape in ((), (1,)):
            a, torch_a = pair(first, shape)
            for number in (True, 2, 2.5):
                same(a + number, torch_a + number)
                same(a * number, torch_a * number)
            for second in TENSOR_DTYPES:
                b, torch_b = pair(second, ())
                node = pb.ir.Add().create(
                    *(pb.ir.TensorIr(i, x.shape, x.dtype) for i, x in enumerate((a, b))),
                    new_id=lambda: 2,
                )
                same(node.out, torch_a + torch_b)


def test_numbers_keep_their_precision_and_sign(device):
    half = pb.full((1,), 2.0**-10, dtype=pb.float16, device=device)
    assert (half * 2.0**20).item() == (half[0] / 2.0**-20).item() == 1024
    assert (pb.full((1,), 0.1, dtype=pb.bfloat16, device=device) == 0.1).item()
    one = pb.ones(1, device=device)
    assert [(one / zero).item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    assert (np.float32(3) * one - np.int64(1)).tolist() == [2]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, byte, large: byte.clamp(min=300.5),
        lambda m, byte, large: byte.clamp(min=large.long()),
        lambda m, byte, large: byte.bool().clamp(min=2),
        lambda m, byte, large: byte.bool().clamp(max=large < 0),
        lambda m, byte, large: byte.float().add(byte, alpha=2),
        lambda m, byte, large: byte.float().sub(byte.half(), alpha=1000),
        lambda m, byte, large: large.sub(byte, alpha=-1),
        lambda m, byte, large: large.masked_fill(byte == 0, 1.5),
        lambda m, byte, large: large.masked_fill(byte == 0, byte.float()[1]),
        lambda m, byte, large: large / 2**31,
        lambda m, byte, large: m.isclose(large, large - 1, rtol=0, atol=0),
        lambda m, byte, large: byte.half() / 30 == np.float32(0.1),
    ],
)
def test_an_operand_s_own_dtype_does_not_limit_the_result(function):
    given = np.array([0, 3, 200], np.uint8), np.array([-5, 2**24 + 1, 2**30 + 1], np.int32)
    ours, theirs = (function(m, *map(m.tensor, given)).numpy() for m in (pb, torch))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_float16_limits_no_step_of_mse_loss_or_normalize():
    x = pb.pad(pb.tensor([1024.0]), (0, 3 * 2**18 - 1)).half().requires_grad_()
    loss = pb.mse_loss(x, pb.zeros_like(x))
    assert loss.item() == np.float16(4 / 3)
    assert pb.grad(loss, x)[0][0].item() == np.float16(2**-7 / 3)
    rows = pb.tensor([[48000, 64000], [0, 0]], dtype=pb.float16)
    np.testing.assert_array_equal(pb.normalize(rows).numpy(), np.float16([[0.6, 0.8], [0, 0]]))


def test_integer_division_never_traps(device):
    lowest = -(2**31)
    a, b = (pb.tensor(v, dtype=pb.int32, device=device) for v in ([lowest, -7], [-1, 2]))
    assert ((a // b).tolist(), (a % b).tolist()) == ([lowest, -4], [0, 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda m, **on: m.arange(37, **on),
        lambda m, **on: m.arange(2**40, 2**40 - 20, -3, **on),
        lambda m, **on: m.arange(0.5, 4, 0.3, **on),
        lambda m, **on: m.arange(3, 3, **on),
        lambda m, **on: m.arange(end=3, **on),
        lambda m, **on: m.arange(3, **on).new_ones(size=(2,)),
        lambda m, **on: m.ones(1, **on).new_tensor([1, 2]),
        lambda m, **on: m.as_tensor([1, 2], dtype=m.int32, **on),
        lambda m, **on: m.from_numpy(np.arange(3)).to(on.get("device"), non_blocking=True),
        lambda m, **on: m.arange(5, dtype=m.float32, **on),
        lambda m, **on: m.linspace(-1, 1, 129, **on),
        lambda m, **on: m.linspace(2, 5, 1, **on),
        lambda m, **on: m.linspace(0, 10, 4, dtype=m.int32, **on),
        lambda m, **on: m.linspace(0, 2**25 + 1, 3, dtype=m.int64, **on),
        lambda m, **on: m.eye(3, 4, **on),
        lambda m, **on: m.zeros(2, 3, **on),
        lambda m, **on: m.zeros(size=[4], **on),
        lambda m, **on: m.ones((), **on),
        lambda m, **on: m.full((2, 0), 3, **on),
        lambda m, **on: m.full_like(m.arange(3, **on), 2.7),
    ],
)
def test_constructors_match_pytorch(make, device):
    ours, expected = make(pb, device=device), make(torch).numpy()
    assert ours.device == device
    np.testing.assert_allclose(
        ours.numpy(), expected, rtol=3e-7 * (expected.dtype.kind == "f"), strict=True
    )


@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_side=5))
def test_indexing_is_numpy_s(data, shape):
    source = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    np.testing.assert_array_equal(pb.tensor(source)[index].numpy(), source[index], strict=True)


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_reshaping_any_view_is_numpy_s(data, shape):
    source = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    order = data.draw(st.permutations(range(len(shape))))
    expected, x = source.transpose(order), pb.tensor(source).permute(order)
    for _ in range(3):
        factor = data.draw(st.sampled_from([n for n in (1, 2, 3, 4) if source.size % n == 0]))
        new = data.draw(st.permutations([factor, -1, 1]))
        np.testing.assert_array_equal(x.reshape(new).numpy(), expected.reshape(new))


def test_views_share_memory_and_layouts_carry_through():
    x = pb.ones(2, 3, 4, 5).contiguous(memory_format=pb.channels_last)
    assert x.stride() == (x * 2 + 1).stride() == (60, 1, 15, 3)
    assert x.is_contiguous(memory_format=pb.channels_last)
    assert not x.is_contiguous()
    for view in (x[1, :, ::2], x.mT, x.flatten(2), x.data, x.split(1, 1)[2]):
        assert np.shares_memory(np.from_dlpack(view), np.from_dlpack(x))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, rows, columns: x[rows, columns],
        lambda x, rows, columns: x[:, rows, columns, 1:],
        lambda x, rows, columns: x[..., rows, None, columns],
        lambda x, rows, columns: x[:, rows, 1, columns],
        lambda x, rows, columns: x[rows[0, 0], :, rows, columns],
        lambda x, rows, columns: x[[0, -1, 1], rows, :, columns],
    ],
)
def test_indexing_by_several_tensors_is_pytorch_s(pick):
    given = np.arange(360.0).reshape(3, 4, 5, 6), [[1], [-2]], [0, 3, -1]
    ours, theirs = (pick(*map(m.tensor, given)).numpy() for m in (pb, torch))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_position_past_its_axis_does_not_read_the_next_row():
    x = pb.arange(6.0).reshape(2, 3)
    for row, column in (0, 3), (1, -4):
        with pytest.raises(IndexError, match="out of range"):
            x[pb.tensor([row]), pb.tensor([column])]


@pytest.mark.parametrize("dtype", [pb.float32, pb.float64], ids=str)
def test_logarithms_of_powers_and_the_ends_of_lerp_are_exact(dtype, device):
    if dtype not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    make = functools.partial(pb.tensor, dtype=dtype, device=device)
    assert make([2.0**n for n in range(-30, 31)]).log2().tolist() == list(range(-30, 31))
    assert make([10.0**n for n in range(10)]).log10().tolist() == list(range(10))
    below_one = 1 - 2.0 ** (-24 if dtype is pb.float32 else -53)
    assert make(below_one).log2().item() / math.log2(below_one) == pytest.approx(1)
    assert make([0.0, math.inf]).log2().tolist() == [-math.inf, math.inf]
    if device == "cpu":  # A GPU may flush subnormals.
        assert make(2.0**-149).log10().item() == pytest.approx(math.log10(2.0**-149))
    far, near = make([1e20, 1e20]), make([1.0, 1.0])
    assert far.lerp(near, 1.0).tolist() == [1, 1]
    assert far.lerp(near, make([0.0, 1.0])).tolist() == [far[0].item(), 1]


def test_methods_take_integers_in_each_of_pytorch_s_forms():
    def shapes(m):
        x = m.ones(1, 2, 1)
        results = [x.squeeze(0, 2), x.view(size=(2,)), x.permute(dims=(1, 0, 2)), x.flip(0, 1)]
        results += [*x.split(split_size=1, dim=1), *x[:0].chunk(3), x.expand(size=(4, 2, 3))]
        results += [x.roll(1, ()), x[0, 0, 0].movedim(0, -1)]
        return [tuple(y.shape) for y in results]

    assert shapes(pb) == shapes(torch)
    assert [len(part) for part in pb.ones(3).split(np.array([1, 2]))] == [1, 2]


def test_python_protocols():
    x = pb.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    assert (len(x), x.ndim, x.numel(), x.size(-1)) == (2, 2, 4, 2)
    assert [row.tolist() for row in x] == np.asarray(x).tolist() == [[1, 2], [3, 4]]
    assert (float(x[0, 1]), int(x[1, 0]), bool(x[0, 0]), f"{x.sum():.1f}") == (2, 3, True, "10.0")
    assert "abc"[pb.tensor(1)] == "b"
    assert x not in (None, "x")
    assert (3.0 in x, 5.0 in x, f"{x.sum()}", f"{x[0]}") == (True, False, "10.0", repr(x[0]))
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (twin.tolist(), twin.requires_grad) == (x.tolist(), True)


def test_whole_tensors_compare():
    x = pb.tensor([1.0, math.inf])
    assert (pb.equal(x, x + 0), pb.equal(x, x[None]), pb.equal(x, x + 1e-6)) == (True, False, False)
    assert (pb.allclose(x, x + 1e-6), pb.allclose(x, x + 1e-4)) == (True, False)


def test_repr():
    assert repr(pb.tensor([[1.0, 2.5], [1 / 3, 4.0]], requires_grad=True)) == (
        "tensor([[1.    , 2.5   ],\n        [0.3333, 4.    ]], requires_grad=True)"
    )
    assert repr(pb.tensor(1.5, dtype=pb.bfloat16)) == "tensor(1.5, dtype=pullback.bfloat16)"
    assert (
        repr(pb.arange(5000)) == "tensor([   0,    1,    2, ..., 4997, 4998, 4999], shape=(5000,))"
    )


@pytest.mark.parametrize(
    "index", [[[0, 1], [1, 0]], [pb.tensor(0), pb.tensor(1)], np.array([1, 0], np.uint8)]
)
def test_an_index_that_pytorch_and_numpy_read_differently_raises(index):
    x = pb.ones(2, 2)
    for use in (lambda: x[index], lambda: x.__setitem__(index, 0)):
        with pytest.raises(IndexError, match=r"to PyTorch.* to NumPy"):
            use()
    assert x[[[0, 1], [1, 0]], ...].shape == (2, 2, 2)


def test_numpys_names_for_options():
    x = pb.arange(6.0).reshape(2, 3)
    assert x.sum(axis=1, keepdims=True).tolist() == [[3], [12]]
    assert pb.cat([x, x], axis=1).shape == (2, 6)
    assert x.clone().cumsum_(axis=0).equal(x.cumsum(0))
    for function in (pb.sum, pb.softmax, pb.logsumexp, pb.cat):
        assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(pb.PullbackError, match="both of its names"):
        pb.mean(x, dim=0, axis=1)


def test_a_0d_cpu_tensor_may_stand_beside_a_gpus(device):
    x, scale = pb.ones(2, device=device), pb.tensor(3.0, requires_grad=True)
    out = scale * x + pb.where(x > 0, scale, x)
    assert (out.device, out.tolist()) == (device, [6, 6])
    assert pb.grad(out.sum(), scale)[0].device == "cpu"
    scaled = pb.jit(lambda y, n: y / pb.sqrt(pb.tensor(y.shape[0] * 8).float()) + n % 3)
    assert [scaled(x, pb.tensor(n)).tolist() for n in (4, 5)] == [[1.25] * 2, [2.25] * 2]
    if device != "cpu":
        with pytest.raises(pb.PullbackError, match="one device"):
            x + pb.ones(1)


def test_pytorchs_older_constructors(device):
    x = pb.Tensor(np.array([1.5, 2.5]))
    assert (type(x), x.dtype, x.tolist()) == (pb.Tensor, pb.float32, [1.5, 2.5])
    assert (pb.LongTensor(2, 3).shape, pb.LongTensor([2, 3]).tolist()) == ((2, 3), [2, 3])
    moved = x.to(device).type(pb.IntTensor)
    assert (moved.device, moved.tolist(), x.type(pb.float16).dtype) == ("cpu", [1, 2], pb.float16)
