"""Weighted sums of samples from a table of levels, which are never stored one by one.

For each sample n and head g, the three ops are the partial derivatives of one number:

    the sum over queries q, points p and taps t of
    weights[q, p] * share(grid[q, p], t) * dot(table[row(grid[q, p], t)], values[q])

It is linear in the table, the values and the weights. So any derivative of one op is another of
them, with a gradient or a tangent in the place of one of those three. As in `ops.sampling`, further
inputs are directions in which to differentiate along the grid.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any, Literal, TypeVar

from pullback.dtypes import widened
from pullback.graph import Shape, TensorType, Typed
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, Term, total

__all__ = ["TableProducts", "TableSample", "TableSplat"]

MOST_LEVELS = 32
"""Their sizes are arguments of a launch."""
MOST_ROWS = 2**28
"""Of a table, and of any count that a kernel holds in an int32."""
LONGEST_AXIS = 2**23
"""Of a level. A float32 can tell its pixels apart."""
PRIMES = (1, 2654435761, 805459861)
"""By which x, y and z enter a hash."""
_DIRECTIONS = ("direction1", "direction2", "direction3")


class Weighted(Differentiable, frozen=True):
    """The options of all three ops.

    The table is (N, rows, heads, C), values are (N, Q, heads, C), weights (N, Q, heads, points),
    and the grid (N, Q, heads, points, rank), with x first. Samples are linear, and follow the
    rules of `GridSample`.
    """

    shapes: tuple[Shape, ...]
    """Of the levels, whose pixels lie one after another in the table's rows."""
    counts: tuple[int, ...]
    """How many of a query's points lie in each level."""
    coordinates: Literal["unit", "normalized", "pixels"] = "unit"
    """A unit coordinate runs from 0 to 1 where a normalized one runs from -1 to 1."""
    padding_mode: Literal["zeros", "border"] = "zeros"
    align_corners: bool = False
    window: int = 0
    """If not 0, an even width. A point's taps are then the nearest so many pixels on each axis.
    Each has a weight of its own, with x slowest, and no share that the grid could change."""
    hashed_rows: int = 0
    """If not 0, a power of two. Head g then has level g alone, a cube, in so many rows, and one
    point in it. A level with more pixels than that finds a pixel's row by a hash."""

    optional_inputs = len(_DIRECTIONS)

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def rows(self) -> int:
        return self.hashed_rows or sum(map(prod, self.shapes))

    @property
    def weight_count(self) -> int:
        """For each query and head."""
        return sum(self.counts) * int(max(self.window, 1) ** self.rank)

    def checked_types(self, *inputs: Typed) -> dict[str, TensorType]:
        """Checks the options and the inputs, and gives the type of the table, values and grid."""
        self._check_options()
        given = dict(zip(self.input_names, inputs, strict=False))
        features, grid = inputs[0], given["grid"]
        self.require_float(features.dtype)
        self.require_shape(len(features.shape) == 4, f"{self.input_names[0]} must have 4 axes")
        self.require_shape(len(grid.shape) == 5, "the grid must have 5 axes")
        (batch, _, heads, channels), queries = features.shape, grid.shape[1]
        heads = len(self.shapes) if self.hashed_rows else heads
        shapes = {
            "table": (batch, self.rows, heads, channels),
            "values": (batch, queries, heads, channels),
            "weights": (batch, queries, heads, self.weight_count),
            "grid": (batch, queries, heads, sum(self.counts), self.rank),
        }
        for name, x in given.items():
            if name not in shapes:
                self.require_like("a direction", x, "grid", grid)
                continue
            self.require_shape(
                x.shape == shapes[name], f"{name} must be {shapes[name]}; got {x.shape}"
            )
            may_be_wide = name in ("weights", "grid") and x.dtype is widened(features.dtype)
            self.require_dtype(
                x.dtype is features.dtype or may_be_wide,
                f"a {x.dtype} {name} cannot go with {features.dtype} features",
            )
        self.require_shape(queries * self.weight_count < 8 * MOST_ROWS, "has too many points")
        directions = len(inputs) - self.input_names.index("grid") - 1
        self.require_option(directions <= self._degree, f"takes at most {self._degree} directions")
        return {name: TensorType(x, given.get(name, features).dtype) for name, x in shapes.items()}

    def _check_options(self) -> None:
        shapes, counts = self.shapes, self.counts
        self.require_option(
            1 <= len(shapes) <= MOST_LEVELS
            and 1 <= self.rank <= 3
            and all(len(x) == self.rank and 1 <= min(x) <= max(x) <= LONGEST_AXIS for x in shapes)
            and self.rows <= MOST_ROWS // 2**self.rank,
            f"needs 1 to {MOST_LEVELS} levels of one rank from 1 to 3, not too large; got {shapes}",
        )
        if self.hashed_rows:
            is_cubes = all(len(set(shape)) == 1 for shape in shapes)
            fits = self.hashed_rows > 0 and self.hashed_rows.bit_count() == 1 and counts == (1,)
            self.require_option(fits and is_cubes and not self.window, f"cannot hash with {self}")
        else:
            fits = len(counts) == len(shapes) and min(counts) >= 0
            self.require_option(fits, f"needs a count for each level; got {counts}")
        is_plain = (self.coordinates, self.padding_mode) == ("pixels", "zeros")
        self.require_option(
            not self.window or (self.window > 0 and self.window % 2 == 0 and is_plain),
            "a window must be even, in pixels, and padded with zeros",
        )

    @property
    def _degree(self) -> int:
        """Of the shares, as polynomials in a point. Every higher derivative is zero."""
        return 0 if self.window else self.rank

    @property
    def _roles(self) -> tuple[str, ...]:
        """What each output is the derivative for."""
        return self.present_outputs

    def _partials(
        self, e: Emitter, terms: Mapping[str, Term], points: Sequence[Term], roles: Collection[str]
    ) -> dict[str, Term]:
        """The derivatives for these `roles`, along the directions after the grid in `points`."""
        found, spare = {}, self._degree - (len(points) - 1)
        if spare < 0:
            return {}
        if "table" in roles:
            found["table"] = e(
                _variant(self, TableSplat), terms["values"], terms["weights"], *points
            )
        if "values" in roles:
            found["values"] = e(
                _variant(self, TableSample), terms["table"], terms["weights"], *points
            )
        if any(wanted := ("weights" in roles, "grid" in roles and spare > 0)):
            op = _variant(self, TableProducts, *wanted)
            outputs = e.outputs(op, terms["table"], terms["values"], terms["weights"], *points)
            found.update(zip(op._roles, outputs, strict=True))
        return found

    def _saved(self, e: Emitter, call: Call) -> tuple[dict[str, Term], list[Term]]:
        """The inputs before the grid, and the rest. Zeros stand in for one that was not saved."""
        at = self.input_names.index("grid")
        points = [call.values[name] for name in self.input_names[at : len(call.types)]]
        terms = {
            name: call.values[name] if name in call.values else e.zeros(points[0], x.shape, x.dtype)
            for name, x in zip(self.input_names[:at], call.types, strict=False)
        }
        return terms, points

    def reads(self, needs: Needs) -> Iterable[str]:
        """A linear input's gradient reads all inputs but itself."""
        names, at = self.input_names[: len(needs)], self.input_names.index("grid")
        return [name for i, name in enumerate(names) if i >= at or sum(needs) > needs[i]]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        terms, points = self._saved(e, call)
        needed = {name for name, need in zip(self.input_names, needs, strict=False) if need}
        parts = []
        for role, grad in zip(self._roles, grads, strict=True):
            if grad is None:
                continue
            if role == "grid":
                factors, along, roles = terms, [*points, grad], needed
            else:
                factors, along, roles = {**terms, role: grad}, points, needed - {role}
            parts.append(part := self._partials(e, factors, along, roles))
            for at, name in enumerate(_DIRECTIONS, 1):
                if name in needed:
                    others = self._partials(e, factors, [*along[:at], *along[at + 1 :]], ["grid"])
                    part.update((name, x) for x in others.values())
        return [total(part.get(name) for part in parts) for name in self.input_names[: len(needs)]]

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        terms, points = self._saved(e, call)
        parts = []
        for name, tangent in zip(self.input_names, tangents, strict=False):
            if tangent is None:
                continue
            if name in terms:
                roles = set(self._roles) - {name}
                parts.append(self._partials(e, {**terms, name: tangent}, points, roles))
                continue
            at = len(points) if name == "grid" else _DIRECTIONS.index(name) + 1
            along = [*points[:at], tangent, *points[at + 1 :]]
            parts.append(self._partials(e, terms, along, self._roles))
        return [total(part.get(role) for part in parts) for role in self._roles]


_W = TypeVar("_W", bound=Weighted)


def _variant(op: Weighted, kind: type[_W], *wanted: bool) -> _W:
    shared: list[Any] = [getattr(op, name) for name in Weighted.__struct_fields__]
    return kind(*shared, *wanted)


class TableSample(Weighted, frozen=True):
    """For each query and head, the weighted sum of the table's samples at its points."""

    input_names = ("table", "weights", "grid", *_DIRECTIONS)
    output_names = ("values",)

    def infer(self, *inputs: Typed) -> TensorType:
        return self.checked_types(*inputs)["values"]


class TableSplat(Weighted, frozen=True):
    """The transpose of `TableSample`: each query's values, weighted and added at its points."""

    input_names = ("values", "weights", "grid", *_DIRECTIONS)
    output_names = ("table",)

    def infer(self, *inputs: Typed) -> TensorType:
        return self.checked_types(*inputs)["table"]


class TableProducts(Weighted, frozen=True):
    """The dot product of each sample with its query's values, and the weighted slope of that.

    They are the gradients of `TableSample` for the weights and the grid. The first reads only the
    type of the weights.
    """

    products: bool = True
    slopes: bool = False

    input_names = ("table", "values", "weights", "grid", *_DIRECTIONS)
    output_names = ("dweights", "dgrid")

    @property
    def present_outputs(self) -> tuple[str, ...]:
        return ("dweights",) * self.products + ("dgrid",) * self.slopes

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("weights",) * self.products + ("grid",) * self.slopes

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        self.require_option(self.products or self.slopes, "needs products or slopes")
        self.require_option(not (self.window and self.slopes), "a window has no slopes")
        types = self.checked_types(*inputs)
        return tuple(types[role] for role in self._roles)
