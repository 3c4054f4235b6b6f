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
def test_same_bits_on_every_run_and_thread_count(row, device, threads):
    dtype = next(dtype for dtype in row.dtypes if dtype in get_device(device).dtypes)
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(table.bits(table.run(row, dtype, device, row.second_order)))
    assert runs[0] == runs[1] == runs[2]


@every_row_and_dtype
def test_compiles_for_cuda(row, dtype):
    pytest.importorskip("cuda.core")
    higher = row.second_order and dtype is row.dtypes[0]
    assert table.run(row, dtype, compiling_device("sm_90"), higher).values
