"""Plans contractions, and `Matmul` as one of them."""

from pullback.kernels.elementwise import fill
from pullback.kernels.matmul.contraction import Axis, Contraction, Factor
from pullback.kernels.matmul.cpu import contract_on_cpu
from pullback.kernels.matmul.gpu import contract_on_gpu
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder, planner
from pullback.ops.matmul import Matmul

ROWS_WORTH_PACKING = 512
"""From this many rows on, `b` is read so often that a row-major copy pays; and so for `a`."""


def size_in_bytes(*operands: Operand) -> int:
    return sum(x.size * x.dtype.itemsize for x in operands)


def contract(p: PlanBuilder, c: Contraction, room: int) -> None:
    """Plans `c`, no axis of which is empty, with at most about `room` bytes of workspace."""
    (contract_on_gpu if p.target.is_gpu else contract_on_cpu)(p, c.simplified(), room)


@planner(Matmul)
def plan_matmul(p: PlanBuilder, op: Matmul, a: Operand, b: Operand) -> Operand:
    result = p.empty(*op.infer(a, b))
    if a.size == 0:
        fill(p, result, 0)
        return result
    a, b, out = map(p.reshape, (a, b, result), op.matrix_shapes(a.shape, b.shape))
    *batch, rows, columns = out.shape
    room = size_in_bytes(a, b, out) // 2
    is_reread = out.size // columns >= ROWS_WORTH_PACKING * (b.size // (b.shape[-2] * columns))
    if not p.target.is_gpu and is_reread and columns > 1 and b.strides[-1] != 1:
        b, room = p.packed(b), room - size_in_bytes(b) // 2
    if not p.target.is_gpu and columns >= ROWS_WORTH_PACKING and a.strides[-1] != 1:
        a, room = p.packed(a), room - size_in_bytes(a) // 2
    a, b = (x.expand((*batch, *x.shape[-2:])) for x in (a, b))
    product = Contraction(
        *(Factor(a), Factor(b), out, None),
        batch=tuple(map(Axis, batch, a.strides, b.strides, out.strides)),
        rows=(Axis(rows, a=a.strides[-2], out=out.strides[-2]),),
        columns=(Axis(columns, b=b.strides[-1], out=out.strides[-1]),),
        depth=(Axis(a.shape[-1], a=a.strides[-1], b=b.strides[-2]),),
    )
    contract(p, product, room)
    return result
