"""Plans contractions, and `Matmul` as one of them."""

from pullback.dtypes import bfloat16, float16, float32, widened
from pullback.kernels.matmul.contraction import Axis, Contraction, Factor, count
from pullback.kernels.matmul.cpu import contract_on_cpu
from pullback.kernels.matmul.gpu import contract_on_gpu
from pullback.kernels.matmul.tensor_cores.packing import Packing
from pullback.kernels.matmul.tensor_cores.schedule import multiply
from pullback.kernels.matmul.tensor_cores.tiles import COSTS
from pullback.kernels.matmul.tensor_cores.walks import product_of
from pullback.kernels.matmul.tiny import are_tiny, multiply_tiny
from pullback.kernels.pointwise.elementwise import fill, launch_elementwise
from pullback.kernels.reduction.planners import sum_products
from pullback.ops.arithmetic import Mul
from pullback.ops.logic import Cast
from pullback.ops.matmul import Matmul, MixedMatmul
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, size_in_bytes

ROWS_WORTH_PACKING = 512
"""From this many rows on, `b` is read so often that a row-major copy pays; and so for `a`."""
_LONG_RUN = 32
_LEAST_TENSOR_RESULTS = 256
"""In each matrix of a batch. Fewer leave nearly all of a tensor-core tile idle."""
_SIDE_WORTH_THIRDS, _DEPTH_WORTH_THIRDS, _WORK_WORTH_THIRDS = 20, 32, 1 << 23
_LARGEST_TILE = max(max(tile.rows, tile.columns) for tile in COSTS)


def contract(p: PlanBuilder, c: Contraction, room: int) -> None:
    """Plans `c`, no axis of which is empty, with at most about `room` bytes of workspace.

    A bias must have no gaps along the result's fastest axis.
    """
    c = c.simplified()
    if _is_worth_thirds(p, c):
        multiply(p, product_of([c])._replace(is_strict=True), room)
    else:
        (contract_on_gpu if p.target.is_gpu else contract_on_cpu)(p, c, room)


def _is_worth_thirds(p: PlanBuilder, c: Contraction) -> bool:
    """Whether it is a float32 product that is quicker in thirds, on tensor cores."""
    if not p.target.has_warpgroups or {c.a.data.dtype, c.b.data.dtype} != {float32}:
        return False
    batch, rows, columns, depth = map(count, c.axes)
    fills_tiles = min(rows, columns) >= _SIDE_WORTH_THIRDS and depth >= _DEPTH_WORTH_THIRDS
    return bool(fills_tiles and batch * rows * columns * depth >= _WORK_WORTH_THIRDS)


def plan_matmul(
    p: PlanBuilder, op: Matmul, a: Operand, b: Operand, bias: Operand | None = None
) -> Operand:
    result = p.empty(*op.infer(a, b, *([] if bias is None else [bias])))
    if a.size == 0:
        if bias is None:
            fill(p, result, 0)
        else:
            launch_elementwise(p, Cast(bias.dtype), widened(bias.dtype), [bias], [result])
        return result
    a, b, out = map(p.reshape, (a, b, result), op.matrix_shapes(a.shape, b.shape))
    (rows, columns), is_gpu = out.shape[-2:], p.target.is_gpu
    if bias is None and a.shape[-1] == 1 and (columns >= _LONG_RUN or columns == 1 or is_gpu):
        launch_elementwise(p, Mul(), widened(out.dtype), [a, b], [out])
        return result
    if bias is None and are_tiny(a, b, out):
        multiply_tiny(p, a, b, out)
        return result
    if bias is None and _is_by_a_vector(a, b, out, 1 if is_gpu else _LONG_RUN):
        factors = [a.unsqueeze(a.rank), b.unsqueeze(b.rank - 2)][:: 1 if columns == 1 else -1]
        shape = (*out.shape[:-1], a.shape[-1], columns)
        sum_products(p, [x.expand(shape) for x in factors], out.unsqueeze(out.rank - 1))
        return result
    dtype = op.half if isinstance(op, MixedMatmul) else a.dtype
    is_half = dtype in (bfloat16, float16)
    if p.target.has_tensor_cores and is_half and rows * columns >= _LEAST_TENSOR_RESULTS:
        a, b = (x if x.dtype is dtype else p.apply(Cast(dtype), x) for x in (a, b))
        _multiply_on_tensor_cores(p, a, b, out, bias)
        return result
    room = size_in_bytes(a, b, out) // 2
    is_reread = out.size // columns >= ROWS_WORTH_PACKING * (b.size // (b.shape[-2] * columns))
    if not is_gpu and is_reread and columns > 1 and b.strides[-1] != 1:
        b, room = p.packed(b), room - size_in_bytes(b) // 2
    if not is_gpu and columns >= ROWS_WORTH_PACKING and a.strides[-1] != 1:
        a, room = p.packed(a), room - size_in_bytes(a) // 2
    contract(p, _contraction(Factor(a), Factor(b), out, bias and p.packed(bias)), room)
    return result


def _is_by_a_vector(a: Operand, b: Operand, out: Operand, run: int) -> bool:
    """Whether a matrix is read once, in such runs. Packing it would only cost time."""
    if 1 not in out.shape[-2:]:
        return False
    matrix = a if out.shape[-1] == 1 else b
    runs = [size for size, stride in matrix.axes()[-2:] if stride == 1]
    return matrix.size == out.size * a.shape[-1] and max(runs, default=0) >= run


def _contraction(left: Factor, right: Factor, out: Operand, bias: Operand | None) -> Contraction:
    *batch, rows, columns = out.shape
    a, b = (x.data.expand((*batch, *x.data.shape[-2:])) for x in (left, right))
    bias_stride = 0 if bias is None else bias.strides[0]
    return Contraction(
        left._replace(data=a),
        right._replace(data=b),
        out,
        bias,
        batch=tuple(map(Axis, batch, a.strides, b.strides, out.strides)),
        rows=(Axis(rows, a=a.strides[-2], out=out.strides[-2]),),
        columns=(Axis(columns, b=b.strides[-1], out=out.strides[-1], bias=bias_stride),),
        depth=(Axis(a.shape[-1], a=a.strides[-1], b=b.strides[-2]),),
    )


def _multiply_on_tensor_cores(
    p: PlanBuilder, a: Operand, b: Operand, out: Operand, bias: Operand | None
) -> None:
    """A factor with short runs is repacked along the depth, if several tiles read it."""
    room, factors = size_in_bytes(a, b, out), [Factor(a), Factor(b)]
    product = product_of([_contraction(factors[0], factors[1], out, bias).simplified()])
    _, rows, columns, depth = product.sizes()[0]
    choices = [
        (Packing(a, a.rank - 1), product.a, columns),
        (Packing(b, b.rank - 2), product.b, rows),
    ]
    for side, (packing, matrices, readers) in enumerate(choices):
        if not matrices.is_quick and readers > _LARGEST_TILE and packing.nbytes < room:
            factors[side] = Factor(packing.plan(p).narrow(packing.axis, 0, depth), is_padded=True)
            room -= packing.nbytes
    multiply(p, product_of([_contraction(factors[0], factors[1], out, bias).simplified()]), room)
