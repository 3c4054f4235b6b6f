"""How the IR names and describes a tensor."""

from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import force_setattr

from pullback.dtypes import DType, check_dtype
from pullback.errors import ShapeError

Shape = tuple[int, ...]

SYMBOLIC_INTS: set[type] = set()
"""Types of size that another library's compiler traces. Reading one as an int would fix it."""


class Typed(Protocol):
    """Anything with a shape and a dtype: all that a shape rule looks at."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    """What a shape rule infers."""

    shape: Shape
    dtype: DType


class TensorId(int):
    """Names one value in a graph."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"TensorId({int(self)})"

    def __str__(self) -> str:
        return f"%{int(self)}"


class TensorIr(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """A value in a graph: its id, shape and dtype."""

    id: TensorId
    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        # Plain ints and lists are welcome, but must not change how the value hashes or prints.
        if type(self.id) is not TensorId or type(self.shape) is not tuple:
            force_setattr(self, "id", TensorId(self.id))
            force_setattr(self, "shape", tuple(self.shape))
        check_shape(self.shape)
        check_dtype(self.dtype)

    def __str__(self) -> str:
        return f"{self.id}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def check_shape(shape: Shape) -> Shape:
    """Returns `shape` if a tensor can have it."""
    if len(shape) > 64:
        raise ShapeError(f"a tensor may have at most 64 axes; got {len(shape)}")
    count = 1
    for size in shape:
        if type(size) in SYMBOLIC_INTS:
            continue
        if not isinstance(size, int) or size < 0:
            raise ShapeError(f"sizes must be integers of at least 0; got shape {shape}")
        count *= max(size, 1)
    # Offsets in bytes must fit a signed 64-bit integer, with room for arithmetic on them.
    if count >= 2**58:
        raise ShapeError(f"a tensor must have fewer than 2**58 elements; got shape {shape}")
    return shape
