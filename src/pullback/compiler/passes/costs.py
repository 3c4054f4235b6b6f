"""What fusion weighs: bytes that move, instructions that run, and what a kernel can be given."""

import functools
from collections.abc import Iterable
from math import prod

from pullback import lang
from pullback.dtypes import DType, int32
from pullback.graph import Typed
from pullback.lang import Builder, Target
from pullback.lang.instructions import Opcode
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Map

BYTES_PER_INSTRUCTION = 0.2
"""Memory moves about this much while an instruction runs on one element, on any device."""
MOST_STEPS = 48
"""In one kernel, so that compiling stays quick."""
_MOST_TENSORS = 16
_MOST_SCALARS = 11  # WebGPU binds this many as uniforms.
_SLOW = {Opcode.DIV: 6, Opcode.SQRT: 6, Opcode.CALL: 30, Opcode.FOR: 200}
_ANY_TARGET = Target("cpu", "any", is_gpu=False, vector_bytes=16)


def size_of(x: Typed) -> int:
    return prod(x.shape)


def bytes_of(x: Typed) -> int:
    return prod(x.shape) * x.dtype.itemsize


@functools.lru_cache(1024)
def instructions(op: Elementwise, compute: DType, inputs: int) -> int:
    """Roughly how many the formula of `op` takes."""

    def write(k: Builder) -> None:
        buffer: lang.Buffer = k.buffer(compute)
        op.formula(*(buffer[number] for number in range(inputs)))

    body = Builder("cost", _ANY_TARGET, int32).build(write).body
    return sum(_SLOW.get(instruction.opcode, 1) for instruction in body) - inputs


def work_of(op: Map) -> int:
    return sum(instructions(x.op, x.compute, len(x.arguments)) for x in op.formula.steps)


def fits(target: Target, inputs: Iterable[Typed], outputs: int, most: int = _MOST_TENSORS) -> bool:
    """Whether one kernel can take these tensors."""
    sizes = [size_of(x) for x in inputs]
    scalars = sizes.count(1)
    tensors = len(sizes) - scalars + outputs
    return tensors <= min(target.max_buffers, most) and scalars <= _MOST_SCALARS
