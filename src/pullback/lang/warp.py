"""A warp's matrix instructions, and the moves that feed them, where `Target.has_tensor_cores`.

Their operands are *words*: uint32 lanes that hold memory's bits as they are, which is two float16
or bfloat16 (the first in the low half) or one float32. Indices count a buffer's own elements.
Below, a thread's `row` is its lane in the warp // 4, and its `pair` is its lane % 4.
"""

from pullback.dtypes import DType, bfloat16, float16, float32, uint32
from pullback.lang.instructions import Access, Opcode
from pullback.lang.memory import Buffer, as_index, as_mask
from pullback.lang.value import Term, Value, current_builder, pure

THREADS = 32


def to_words(x: Value, dtype: DType) -> Value:
    """Rounds float32 lanes to nearest: in pairs to a half type, or singly to TF32 for float32."""
    assert x.dtype is float32, f"only float32 is rounded to words, not {x.dtype}"
    return pure(Opcode.TO_WORDS, uint32, x.lanes * dtype.itemsize // 4, (x,), dtype)


def from_words(words: Value, dtype: DType) -> Value:
    """The elements of type `dtype` in `words`, as float32 lanes."""
    if dtype is float32:
        return words.bitcast(float32)
    return pure(Opcode.FROM_WORDS, float32, 2 * words.lanes, (words,), dtype)


def load_words(buffer: Buffer, index: Term, words: int = 1, mask: Value | None = None) -> Value:
    """1, 2 or 4 words from an address that is a multiple of their size; 0 if `mask` is false."""
    args = (as_index(index), *as_mask(mask, 1))
    return current_builder.get().produce(Opcode.LOAD_WORDS, uint32, words, args, raw_access(buffer))


def store_words(buffer: Buffer, index: Term, words: Value, mask: Value | None = None) -> None:
    """The reverse of `load_words`. A result needs `Buffer.store`, so that more can fuse with it."""
    assert words.dtype is uint32, f"words are uint32, not {words.dtype}"
    args = (as_index(index), words, *as_mask(mask, 1))
    current_builder.get().effect(Opcode.STORE_WORDS, args, raw_access(buffer, written=True))


def copy_async(
    shared: Buffer,
    index: Term,
    source: Buffer,
    start: Term,
    mask: Value | None = None,
    *,
    nbytes: int = 16,
    cached: bool = False,
) -> None:
    """Starts to copy 4, 8 or 16 bytes, aligned to their size, from a global buffer.

    Where `mask` is false it reads nothing, and writes zeros. A copy of 16 bytes goes past the
    multiprocessor's own cache unless `cached`.
    """
    assert (shared.memory.space, source.memory.space) == ("shared", "global")
    args = (as_index(index), as_index(start), *as_mask(mask, 1))
    detail = (raw_access(shared, written=True), raw_access(source), nbytes, cached or nbytes < 16)
    current_builder.get().effect(Opcode.COPY_ASYNC, args, detail)


def commit_copies() -> None:
    """Makes a group, perhaps an empty one, of this thread's copies since the last group."""
    current_builder.get().effect(Opcode.COMMIT_COPIES, ())


def wait_for_copies(pending: int = 0) -> None:
    """Waits for all but this thread's `pending` latest groups. Other threads need a barrier too."""
    current_builder.get().effect(Opcode.WAIT_FOR_COPIES, (), pending)


def load_matrices(shared: Buffer, index: Term, count: int = 4, transposed: bool = False) -> Value:
    """A warp reads 1, 2 or 4 matrices, each of 8 aligned rows of 16 bytes, a word for each thread.

    Lane `8 * m + r` gives the `index` of row `r` of matrix `m`. A thread gets word `pair` of row
    `row`; or if `transposed`, the 16-bit elements `row` of rows `2 * pair` and `2 * pair + 1`.
    """
    detail = (raw_access(shared), transposed)
    k = current_builder.get()
    return k.produce(Opcode.LOAD_MATRICES, uint32, count, (as_index(index),), detail)


def mma(dtype: DType, a: Value, b: Value, sums: Value) -> Value:
    """A warp adds a (16 rows) times b (8 columns) to float32 sums. All of it must get here.

    With 4 words of `a` and 2 of `b`, the depth is 8 words: 16 halves, or 8 float32, whose low 13
    bits are ignored (TF32). With 2 and 1 it is 4 words. A thread holds
    - of `a`: word `pair` of rows `row` and `row + 8`, and then word `pair + 4` of the same rows;
    - of `b`: words `pair` and `pair + 4` of column `row`;
    - of the sums: columns `2 * pair` and `2 * pair + 1` of row `row`, and then of `row + 8`.
    """
    assert dtype in (bfloat16, float16, float32), f"tensor cores do not multiply {dtype}"
    assert (a.dtype, b.dtype, sums.dtype) == (uint32, uint32, float32)
    assert (a.lanes, b.lanes, sums.lanes) in ((4, 2, 4), (2, 1, 4))
    return current_builder.get().produce(Opcode.MMA, float32, 4, (a, b, sums), dtype)


def raw_access(buffer: Buffer, written: bool = False) -> Access:
    """The `detail` of an instruction that moves a buffer's bits as they are."""
    target = current_builder.get().target
    assert target.has_tensor_cores, f"{target.arch} has no words"
    buffer.memory.written |= written
    return Access(buffer.memory, aligned=True, origin=buffer.origin)
