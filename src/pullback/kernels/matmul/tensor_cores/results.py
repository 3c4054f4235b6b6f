"""How sums begin and end: the bias, the way out through shared memory, and adding up splits."""

from collections.abc import Iterable, Sequence
from math import gcd

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.kernels.arguments import TensorRef
from pullback.kernels.matmul.contraction import count, locate_flat
from pullback.kernels.matmul.tensor_cores.multipliers import Block, Initial, pairs_of_block
from pullback.kernels.matmul.tensor_cores.tiles import Tile
from pullback.kernels.matmul.tensor_cores.walks import Matrices, Walk
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.lang import Buffer, Builder, Term, Value, warp, warpgroup
from pullback.rounding import ceil_div

_SUM_THREADS = 256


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
    lane = k.thread % 32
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
    sharing = gcd(length // run, k.threads, 32)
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


def add_splits(p: PlanBuilder, partial: Operand, out: Operand) -> None:
    """Sums the rows of `partial` into the one axis of `out`, in an order that their shape fixes."""
    lanes = 4 if out.aligned and out.size % 4 == 0 else 1
    helpers = 8 if partial.shape[0] > 12 else 1
    groups = ceil_div(out.size, lanes * _SUM_THREADS // helpers)
    p.launch(_add_splits, groups, partial, out, lanes, helpers, threads=_SUM_THREADS)


def _add_splits(k: Builder, partial: TensorRef, out: TensorRef, lanes: int, helpers: int) -> None:
    """Each of `helpers` threads adds up some of the splits of a run, and the first adds theirs."""
    width = k.threads // helpers
    helper, own = divmod(k.thread, width)
    index = (k.group * width + own) * lanes
    is_inside = index < out.shape[0]
    total = k.variable(0.0, float32, lanes)
    for split in k.range(helper, lang.where(is_inside, partial.shape[0], 0), helpers, unroll=4):
        total.value += partial.load((split, index), lanes, aligned=True)
    result = total.value
    if helpers > 1:
        shared = k.shared(float32, k.threads * lanes)
        shared.store(k.thread * lanes, result, aligned=True)
        k.barrier()
    with k.when(is_inside & (helper == 0)):
        for other in range(1, helpers):
            result += shared.load((other * width + own) * lanes, lanes, aligned=True)
        out.store((index,), result, aligned=True)
