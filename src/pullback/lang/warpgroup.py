"""Products by four warps together, straight from shared memory, where `Target.has_warpgroups`.

They run in the background: `begin`, some `multiply`, `commit`, and later `wait`. Every thread of
the warpgroup, which is 128 threads from a multiple of 128 on, must get to each of these.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pullback.dtypes import float32
from pullback.lang import warp
from pullback.lang.instructions import Opcode
from pullback.lang.memory import Buffer, Variable, as_index
from pullback.lang.value import Term, Value, current_builder

THREADS = 4 * warp.THREADS


class Matrix(NamedTuple):
    """An operand in shared memory, in lines of 128 bytes that start at a multiple of 1024.

    The 16-byte chunk `c` of line `n` lies at chunk `c ^ n % 8`. A line runs along the depth of one
    row; or, for a half type with a `panel`, across 64 rows at one depth.
    """

    shared: Buffer
    start: Term
    """The index of its first element, were the chunks in order."""
    panel: int = 0
    """The elements from each 64 rows to the next."""


def publish() -> None:
    """Lets products see what this thread wrote to shared memory, after the next barrier."""
    current_builder.get().effect(Opcode.PUBLISH, ())


def begin(sums: Sequence[Variable]) -> None:
    """Hands the sums to the products that follow. Nothing else may touch them before a `wait`."""
    current_builder.get().effect(Opcode.BEGIN_PRODUCTS, (), [x.register for x in sums])


def multiply(a: Matrix | Value, b: Matrix, sums: Variable, *, adds: bool = True) -> None:
    """Adds a (64 rows) times b (up to 256 columns) over 32 bytes of depth. float32 is cut to TF32.

    Each warp holds 16 rows: for every 8 columns in turn, four lanes as `warp.mma` has them. It may
    give its rows of `a` as the four words that `warp.mma` takes, which were made before `begin`.
    Unless it `adds`, the product replaces the sums.
    """
    k, matrices = current_builder.get(), [x for x in (a, b) if isinstance(x, Matrix)]
    assert k.target.has_warpgroups, f"{k.target.arch} has no warpgroups"
    assert b.shared.dtype is not float32 or not any(x.panel for x in matrices), "TF32 has no panels"
    detail = ([(warp.raw_access(x.shared), x.panel) for x in matrices], sums.register, adds)
    first = as_index(a.start) if isinstance(a, Matrix) else a
    k.effect(Opcode.GROUP_PRODUCT, (first, as_index(b.start)), detail)


def commit() -> None:
    """Makes a group of the products since the last one."""
    current_builder.get().effect(Opcode.COMMIT_PRODUCTS, ())


def wait(sums: Sequence[Variable], pending: int = 0) -> None:
    """Waits for all but the `pending` latest groups of products."""
    current_builder.get().effect(
        Opcode.WAIT_FOR_PRODUCTS, (), ([x.register for x in sums], pending)
    )


def store_matrices(shared: Buffer, index: Term, words: Value, transposed: bool = False) -> None:
    """The reverse of `warp.load_matrices`. It takes one warp, but came with warpgroups."""
    detail = (warp.raw_access(shared, written=True), transposed)
    current_builder.get().effect(Opcode.STORE_MATRICES, (as_index(index), words), detail)
