"""Sampling at the points of a grid, and its adjoint, splatting.

Both ops take up to `MOST_DIRECTIONS` further inputs of the grid's type, and then stand for their
own derivative in the grid along each of those directions. A kernel expands the directions into a
derivative order for each axis, so a higher order takes no more passes than the first.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

from pullback.dtypes import Number, float32, integer_range, widened
from pullback.graph import NumericOp, Shape, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
    fold,
)
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, Term, only, total

__all__ = ["GridSample", "GridSampleBackward"]

Mode = Literal["nearest", "linear", "cubic", "bspline"]
Padding = Literal["zeros", "border", "reflection", "circular"]
Coordinates = Literal["normalized", "pixels", "displacement"]

MOST_DIRECTIONS = 9
"""The degree of tricubic weights. Every higher derivative is zero."""
_DIRECTIONS = tuple(f"direction{number + 1}" for number in range(MOST_DIRECTIONS))


class Sampling(NumericOp, Differentiable, frozen=True, eq=False):
    """The options of both ops.

    A grid is (N, *points, rank), but a displacement is (N, rank, *spatial). Both have x first.
    A coordinate that is NaN, or infinite under a periodic padding, makes its point's sample NaN.
    Without `propagate_nan` it is outside under "zeros", and else stays at its axis's first pixel.
    """

    mode: Mode = "linear"
    padding_mode: Padding = "zeros"
    align_corners: bool = False
    fill: Number = 0.0
    coordinates: Coordinates = "normalized"

    optional_inputs = MOST_DIRECTIONS

    if TYPE_CHECKING:

        @property
        def propagate_nan(self) -> bool: ...

    def sampled_type(self, input: Typed, grid: Typed, directions: Sequence[Typed]) -> TensorType:
        """Checks the options and these inputs, and returns the type of the samples."""
        self._check_options()
        self._check_dtypes(input, grid)
        shape = self._sampled_shape(input.shape, grid.shape)
        for x in directions:
            self.require_like("a direction", x, "grid", grid)
            self.require_dtype(input.dtype.is_floating_point, f"{input.dtype} has no derivatives")
        return TensorType(shape, input.dtype)

    def _check_options(self) -> None:
        for name, kind in (("mode", Mode), ("padding_mode", Padding), ("coordinates", Coordinates)):
            value, choices = getattr(self, name), get_args(kind)
            self.require_option(value in choices, f"{name} must be one of {choices}; got {value!r}")
        self.require_option(
            self.fill == 0 or self.padding_mode == "zeros",
            f"fill={self.fill} needs padding_mode 'zeros'; got {self.padding_mode!r}",
        )

    def _check_dtypes(self, input: Typed, grid: Typed) -> None:
        name = self._grid_name
        self.require_dtype(grid.dtype.is_floating_point, f"{name} must be floats; got {grid.dtype}")
        if input.dtype.is_floating_point:
            self.require_dtype(
                grid.dtype is input.dtype or grid.dtype is widened(input.dtype) is float32,
                f"{name} must have the input's dtype, or float32 beside a half type; "
                f"got a {input.dtype} input and a {grid.dtype} {name}",
            )
            return
        self.require_dtype(
            self.mode == "nearest",
            f"a {input.dtype} input takes only mode 'nearest'; got {self.mode!r}",
        )
        low, high = integer_range(input.dtype)
        fits = low <= self.fill <= high and self.fill == int(self.fill)
        self.require_option(fits, f"fill={self.fill} is not a value of {input.dtype}")

    def _sampled_shape(self, input: Shape, grid: Shape) -> Shape:
        rank, got = len(input) - 2, f"got input {input} and {self._grid_name} {grid}"
        self.require_shape(
            1 <= rank <= 3 and 0 not in input[2:],
            f"input must be (N, C, *spatial) with 1 to 3 spatial axes, none empty; {got}",
        )
        if self.coordinates == "displacement":
            points, expected = input[2:], ", ".join(map(str, (rank, *input[2:])))
            fits = grid[1:] == (rank, *points)
        else:
            points, expected = grid[1:-1], ", ".join((*"DHW"[-rank:], str(rank)))
            fits = len(grid) == len(input) and grid[-1] == rank
        self.require_shape(fits, f"{self._grid_name} must be (N, {expected}); {got}")
        self.require_shape(
            input[0] in (1, grid[0]), f"input's batch must be 1 or the {self._grid_name}'s; {got}"
        )
        return (grid[0], input[1], *points)

    @property
    def _grid_name(self) -> str:
        return "displacement" if self.coordinates == "displacement" else "grid"

    def sample(
        self, e: Emitter, input: Term | None, points: Sequence[Term], *, filled: bool = True
    ) -> Term | None:
        """`GridSample` of a grid and its directions. A tangent's image is not `filled`."""
        if input is None or len(points) > 1 + MOST_DIRECTIONS:
            return None
        return e(_variant(self, GridSample, filled), input, *points)

    def splat(
        self,
        e: Emitter,
        dout: Term | None,
        input: Term | None,
        points: Sequence[Term],
        wanted: Needs,
        *,
        filled: bool = True,
    ) -> MaybeTerms:
        """dinput and dgrid, each None unless `wanted`."""
        if dout is None or input is None or len(points) > 1 + MOST_DIRECTIONS or not any(wanted):
            return None, None
        op = _variant(self, GridSampleBackward, filled, *wanted)
        outputs = iter(e.outputs(op, dout, input, *points))
        return [next(outputs) if want else None for want in wanted]

    def pull(
        self,
        e: Emitter,
        dout: Term,
        input: Term,
        points: Sequence[Term],
        needs: Needs,
        *,
        filled: bool = True,
    ) -> list[Term | None]:
        """The gradients of sum(dout * samples) for the input, the grid and each direction."""
        grads = [*self.splat(e, dout, input, points, needs[:2], filled=filled)]
        for at, need in enumerate(needs[2:], 1):
            others = [*points[:at], *points[at + 1 :]]
            grads.append(self.splat(e, dout, input, others, (False, need), filled=filled)[1])
        return grads

    def saved(self, e: Emitter, call: Call) -> tuple[Term, list[Term]]:
        """The input, and the grid with its directions. Zeros stand in for an unsaved input."""
        at = self.input_names.index("input")
        points = [call.values[name] for name in self.input_names[at + 1 : len(call.types)]]
        if "input" in call.values:
            return call.values["input"], points
        return e.zeros(points[0], call.types[at].shape, call.types[at].dtype), points

    def batched(self, b: Batch) -> Results:
        at, inputs = self.input_names.index("input"), b.spread()
        input, batch = inputs[at], inputs[at + 1].shape[1]
        has_dinput = isinstance(self, GridSampleBackward) and self.input_grad
        is_shared = input.shape[1] == 1
        if is_shared and not (b.mapped[at] or has_dinput):
            inputs[at] = b.inputs[at][None]  # One image still serves every grid.
        elif is_shared:
            inputs[at] = input.expand((b.size, batch, *input.shape[2:]))
        results = b.unfold(b.apply(self, *map(fold, inputs)))
        if has_dinput and is_shared and batch != 1:
            results[0] = results[0].sum(1, keepdim=True)
        return results


_S = TypeVar("_S", bound=Sampling)


@functools.lru_cache(1024)
def _variant(op: Sampling, kind: type[_S], filled: bool, *wanted: bool) -> _S:
    fill = op.fill if filled else 0.0
    last: tuple[bool, ...] = (*wanted, op.propagate_nan)
    return kind(op.mode, op.padding_mode, op.align_corners, fill, op.coordinates, *last)


def _moved(points: Sequence[Term], tangents: MaybeTerms) -> Iterable[list[Term]]:
    """The terms of the product rule: the grid's tangent is one more direction."""
    for at, tangent in enumerate(tangents):
        if tangent is not None:
            yield [*points[:at], tangent, *points[at + 1 :]] if at else [*points, tangent]


class GridSample(Sampling, frozen=True, eq=False):
    """The input, interpolated at each point. An input of batch 1 serves every grid."""

    propagate_nan: bool = True

    input_names = ("input", "grid", *_DIRECTIONS)

    def infer(self, input: Typed, grid: Typed, *directions: Typed) -> TensorType:
        return self.sampled_type(input, grid, directions)

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names[0 if any(needs[1:]) else 1 : len(needs)]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return self.pull(e, only(grads), *self.saved(e, call), needs)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        input, points = self.saved(e, call)
        if not input.dtype.is_floating_point:
            return (None,)
        moves = [self.sample(e, input, moved) for moved in _moved(points, tangents[1:])]
        return (total([self.sample(e, tangents[0], points, filled=False), *moves]),)


class GridSampleBackward(Sampling, frozen=True, eq=False):
    """The gradients of `GridSample`. dinput is `dout` splatted, and reads only the input's type."""

    input_grad: bool = True
    grid_grad: bool = True
    propagate_nan: bool = True

    input_names = ("dout", "input", "grid", *_DIRECTIONS)
    output_names = ("dinput", "dgrid")

    @property
    def present_outputs(self) -> tuple[str, ...]:
        return ("dinput",) * self.input_grad + ("dgrid",) * self.grid_grad

    def infer(
        self, dout: Typed, input: Typed, grid: Typed, *directions: Typed
    ) -> tuple[TensorType, ...]:
        self.require_option(self.input_grad or self.grid_grad, "needs input_grad or grid_grad")
        self.require_float(input.dtype)
        self.require_like("dout", dout, "samples", self.sampled_type(input, grid, directions))
        present = (input,) * self.input_grad + (grid,) * self.grid_grad
        return tuple(TensorType(x.shape, x.dtype) for x in present)

    def reads(self, needs: Needs) -> Iterable[str]:
        unread = {"dout": not any(needs[1:]), "input": not self.grid_grad}
        return [name for name in self.input_names[: len(needs)] if not unread.get(name)]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        """dinput's gradient is an image to sample, and dgrid's is one more direction."""
        input, points = self.saved(e, call)
        image = grads[0] if self.input_grad else None
        direction = grads[-1] if self.grid_grad else None

        def through(input: Term, points: list[Term], *, filled: bool) -> MaybeTerms:
            ddout = self.sample(e, input, points, filled=filled) if needs[0] else None
            if "dout" not in call.values:
                return [ddout, *(None for _ in needs[1:])]
            wanted = (needs[1] and filled, *needs[2:])
            return [ddout, *self.pull(e, call.values["dout"], input, points, wanted, filled=filled)]

        parts = [] if image is None else [through(image, points, filled=False)]
        if direction is not None:
            parts.append(through(input, [*points, direction], filled=True))
        return [total(terms) for terms in zip(*parts, strict=True)]

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        dout, (input, points) = call.values["dout"], self.saved(e, call)
        wanted = (self.input_grad, self.grid_grad)
        parts = [
            self.splat(e, tangents[0], input, points, wanted),
            self.splat(e, dout, tangents[1], points, (False, self.grid_grad), filled=False),
            *(self.splat(e, dout, input, moved, wanted) for moved in _moved(points, tangents[2:])),
        ]
        return [total(part[at] for part in parts) for at in range(2) if wanted[at]]
