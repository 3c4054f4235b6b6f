"""Getting results into buffers that the caller owns."""

from collections.abc import Mapping

from pullback.compiler.lowering import compile_in_parallel
from pullback.compiler.program import Program, place
from pullback.errors import DTypeError, ShapeError
from pullback.kernels.pointwise.movement import copy
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def place_in_buffers(
    where: str, p: PlanBuilder, results: Mapping[str, Operand], buffers: Mapping[str, Operand]
) -> Program:
    """The program that leaves each result in the caller's buffer of its name.

    A result is written there directly if it is laid out alike, and otherwise copied.
    """
    landed: dict[int, int] = {}
    for name, result in results.items():
        out = buffers[name]
        if out.shape != result.shape:
            raise ShapeError(f"{where}: {name} must have shape {result.shape}; got {out.shape}")
        if out.dtype is not result.dtype:
            raise DTypeError(f"{where}: {name} must be {result.dtype}; got {out.dtype}")
        if result.slot >= p.given and result.slot not in landed and _can_land(p, result, out):
            landed[result.slot] = out.slot
        else:
            copy(p, result, out)
    compile_in_parallel(p.device, p.launches)
    return place(p, (), landed)


def _can_land(p: PlanBuilder, result: Operand, out: Operand) -> bool:
    whole = p.slots[result.slot]
    is_whole = result.offset == 0 and (result.size, result.dtype) == (whole.size, whole.dtype)
    is_alike = result.is_dense(result.order) and out.is_dense(result.order)
    return is_whole and is_alike and (out.aligned or not p.target.is_gpu)
