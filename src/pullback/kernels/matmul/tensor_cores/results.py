"""How sums begin and end: the bias, and the way out through shared memory."""

from collections.abc import Iterable, Sequence
from math import gcd

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.kernels.matmul.contraction import count, locate_flat
from pullback.kernels.matmul.tensor_cores.multipliers import Block, Initial, pairs_of_block
from pullback.kernels.matmul.tensor_cores.tiles import Tile
from pullback.kernels.matmul.tensor_cores.walks import Matrices, Walk
from pullback.lang import Buffer, Builder, Term, Value, warp, warpgroup


def initial_sums(
    k: Builder, bias: Matrices | None, phase: Value, corner: Sequence[Value], is_added: Value
) -> Initial:
    """The bias, if there is one. Each of its elements is loaded once."""
    if bias is None:
        return lambda row, column: 0.0
    (batch, top, left), walk = corner, bias.walk(k, phase)
    start = locate_flat(walk.batch, batch).a + walk.shift
    loaded: dict[int, Value] = {}

    def read(row: Value, column: Value) -> Term:
        index = start
        for axes, at in ((walk.down, top + row), (walk.across, left + column)):
            index += locate_flat(axes, lang.minimum(at, count(axes) - 1)).a
        if index.id not in loaded:
            loaded[index.id] = bias.data.buffer.load(index, mask=is_added)
        return loaded[index.id]

    return read


def staged_shape(tile: Tile, dtype: DType, across: bool) -> tuple[int, int]:
    """The lines of a tile of results, and their pitch, which is padded against bank conflicts."""
    if across:
        return tile.rows, tile.columns + 8
    return tile.columns, tile.rows + (4 if dtype is float32 else 8)


def stage_results(
    k: Builder, staged: Buffer, pitch: int, across: bool, blocks: Iterable[Block]
) -> None:
    """Lays the sums out in lines that run the way in which the result is contiguous."""
    lane = k.thread % warp.THREADS
    for top, left, sums in blocks:
        corner = top * pitch + left if across else left * pitch + top
        if k.target.has_warpgroups and staged.dtype is not float32:
            down, right = lane // 8 % 2 * 8, lane // 16 * 8
            line, start = (down, right) if across else (right, down)
            index = corner + ((line + lane % 8) * pitch + start)
            warpgroup.store_matrices(staged, index, warp.to_words(sums, staged.dtype), not across)
            continue
        for number, (row, column) in enumerate(pairs_of_block(k)):
            pair = [sums[2 * number], sums[2 * number + 1]]
            if across:
                staged.store(corner + (row * pitch + column), lang.pack(pair), aligned=True)
            else:
                for i, value in enumerate(pair):
                    staged.store(corner + ((column + i) * pitch + row), value)


def store_results(
    k: Builder, tile: Tile, staged: Buffer, out: Matrices, walk: Walk, corner: Sequence[Value]
) -> None:
    """Neighbouring threads write neighbouring runs of the staged lines."""
    batch, top, left = corner
    across, run, _ = out.runs
    lines, pitch = staged_shape(tile, staged.dtype, across)
    slow, fast, length = walk.down, walk.across, tile.columns
    if not across:
        slow, fast, length, top, left = fast, slow, tile.rows, left, top
    sharing = gcd(length // run, k.threads, warp.THREADS)
    start = locate_flat(walk.batch, batch).a + walk.shift
    elements = [k.thread % sharing * run + first for first in range(0, length, sharing * run)]
    offsets = [start + locate_flat(fast, left + element).a for element in elements]
    end = lang.minimum(lines, count(slow) - top)
    for line in k.range(k.thread // sharing, end, k.threads // sharing, unroll=2):
        line_start = locate_flat(slow, top + line).a
        for element, offset in zip(elements, offsets, strict=True):
            values = staged.load(line * pitch + element, run, aligned=True)
            with k.when(left + element < count(fast)):
                out.data.buffer.store(line_start + offset, values, aligned=True)
