"""Every row of the table of ops, on every back end."""

import pytest

import pullback as pb
import table
from cases import CASES
from foreign import compiling_device
from pullback.backends import get_device

every_row = pytest.mark.parametrize("row", CASES, ids=lambda row: row.name)
every_row_and_dtype = pytest.mark.parametrize(
    ("row", "dtype"),
    [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in CASES for dtype in row.dtypes],
)


@every_row_and_dtype
def test_matches_pytorch(row, dtype, device):
    if not {dtype, *(x.dtype or dtype for x in row.inputs)} <= set(get_device(device).dtypes):
        with pytest.raises(pb.PullbackError, match="has no"):
            table.run(row, dtype, device, higher=False)
    else:
        table.check(row, dtype, device)


@every_row
def test_matches_pytorch_when_compiled(row, device, is_software):
    if is_software and CASES.index(row) % 4:
        pytest.skip("a software adapter compiles a quarter of the rows under jit")
    dtype = next(dtype for dtype in row.dtypes if dtype in get_device(device).dtypes)
    table.check(row, dtype, device, wrap=pb.jit)


@every_row
def test_same_bits_on_every_run_and_thread_count(row, device, threads):
    dtype = next(dtype for dtype in row.dtypes if dtype in get_device(device).dtypes)
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(table.bits(table.run(row, dtype, device, row.second_order)))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).sum(),
        lambda x: x.sum(1).amax(0),
        lambda x: x[..., 1:].mT.contiguous(),
        lambda x: pb.pad(x, (1, 1, 2, 2), "reflect"),
        lambda x: pb.interpolate(x, scale_factor=1.5, mode="bilinear"),
        lambda x: pb.max_pool2d(x, 2),
        lambda x: pb.warp(x, x[:, :2]),
        lambda x: pb.conv2d(x, x[:, :1, :3, :3], groups=32),
        lambda x: pb.conv2d(x, x[:, :, :3, :3]),
        lambda x: x @ x,
    ],
)
def test_kernels_with_64_bit_indices_compile_for_cuda(function):
    pytest.importorskip("cuda.bindings")
    x = pb.zeros(32, 32, 2048, 2048, device=compiling_device("sm_90"), requires_grad=True)
    out = function(x)
    assert pb.grad(out, x, out)[0].shape == x.shape


@every_row_and_dtype
def test_compiles_for_cuda(row, dtype):
    pytest.importorskip("cuda.bindings")
    higher = row.second_order and dtype is row.dtypes[0]
    assert table.run(row, dtype, compiling_device("sm_90"), higher).values
