"""What assigning at a tensor of positions needs, beyond a gather."""

from pullback.dtypes import int32, int64
from pullback.graph import Op, TensorType, Typed

__all__ = ["LastMention"]


class LastMention(Op, frozen=True):
    """For each of `size` places, the number of the last position that names it, or else -1."""

    size: int

    input_names = ("positions",)

    def infer(self, positions: Typed) -> TensorType:
        self.require_dtype(
            positions.dtype in (int32, int64), f"takes int32 or int64; got {positions.dtype}"
        )
        self.require_shape(
            len(positions.shape) == 1 and positions.shape[0] < 2**31,
            f"takes one row of fewer than 2**31 positions; got shape {positions.shape}",
        )
        return TensorType((self.size,), int32)
