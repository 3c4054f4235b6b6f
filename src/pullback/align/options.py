"""The choices that a user has."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal, get_args

from pullback.align.errors import InputError

Model = Literal["dense", "fold-free", "affine"]
MetricName = Literal["correlation", "squares", "information"]


@dataclass(frozen=True)
class Options:
    model: Model = "dense"
    metric: MetricName = "correlation"
    smoothness: float = 1.0
    steps: int = 30

    def __post_init__(self) -> None:
        for name, choices in ("model", get_args(Model)), ("metric", get_args(MetricName)):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"align: {name} must be one of {choices}; got {value!r}")
        if not (isinstance(self.smoothness, numbers.Real) and 0 <= self.smoothness < math.inf):
            raise InputError(
                f"align: smoothness must be a finite number, at least 0; got {self.smoothness!r}"
            )
        if not (isinstance(self.steps, numbers.Integral) and self.steps >= 1):
            raise InputError(f"align: steps must be an integer, at least 1; got {self.steps!r}")
