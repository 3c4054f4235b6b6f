"""The choices that a user has."""

import numbers
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from pullback.align.errors import InputError
from pullback.align.field import Field

Model = Literal["translation", "rigid", "affine", "fold-free", "dense"]
MetricName = Literal["auto", "correlation", "squares", "information", "self-similarity"]
Start = Literal["identity"] | tuple[tuple[float, ...], ...]
"""The rows of a matrix from the fixed world to the moving one."""
MOST_SMOOTHNESS = 1e6
"""Far past the point at which a field is flat, and short of that at which float32 overflows."""


@dataclass(frozen=True)
class Options:
    model: Model = "fold-free"
    metric: MetricName = "auto"
    smoothness: float | None = None
    """None leaves it to the pair."""
    steps: int = 20
    initial: Start | None = None
    """It replaces the search."""
    initial_field: Field | None = field(default=None, repr=False)
    """An earlier result that is more than a matrix. `initial` is then the matrix nearest to it."""

    def facts(self) -> dict[str, Any]:
        """For a summary."""
        return {x.name: getattr(self, x.name) for x in fields(self) if x.repr}

    def __post_init__(self) -> None:
        for name, choices in ("model", get_args(Model)), ("metric", get_args(MetricName)):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise InputError(f"align: {name} must be one of {choices}; got {value!r}")
        smoothness = 1 if self.smoothness is None else self.smoothness
        if not (isinstance(smoothness, numbers.Real) and 0 <= smoothness <= MOST_SMOOTHNESS):
            raise InputError(
                f"align: smoothness must be from 0 to {MOST_SMOOTHNESS:,.0f}; got {smoothness!r}"
            )
        if not (isinstance(self.steps, numbers.Integral) and self.steps >= 1):
            raise InputError(f"align: steps must be an integer, at least 1; got {self.steps!r}")
