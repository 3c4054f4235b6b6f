"""A search along a line for a point that meets the strong Wolfe conditions.

It is algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization. The constants and
safeguards are PyTorch's, so that both take the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from pullback.tensors.core import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9
_SMALLEST_MOVE = 1e-9


class Trial(NamedTuple):
    """What the function is at `length` along the line."""

    length: float
    loss: float
    slope: float
    grad: Tensor

    def improves_on(self, start: "Trial") -> bool:
        """False of a loss that is NaN, so that the search steps back from it."""
        return self.loss <= start.loss + _DECREASE * self.length * start.slope

    def is_level(self, start: "Trial") -> bool:
        return abs(self.slope) <= -_CURVATURE * start.slope


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, length: float, reach: float, most: int
) -> tuple[Trial, int]:
    """The best trial, and how many it took: at most `most` after the first.

    `reach` is how far a parameter moves for each unit of length.
    """
    earlier, latest, count = start, attempt(length), 1
    while count <= most:
        is_past = not latest.improves_on(start) or (count > 2 and latest.loss >= earlier.loss)
        if not is_past and latest.is_level(start):
            return latest, count
        if is_past or latest.slope >= 0:
            found, more = _zoom(attempt, start, (earlier, latest), reach, most + 1 - count)
            return found, count + more
        low = latest.length + 0.01 * (latest.length - earlier.length)
        earlier, latest = latest, attempt(_cubic_minimum(earlier, latest, low, 10 * latest.length))
        count += 1
    return _best_first(start, latest)[0], count


def _best_first(a: Trial, b: Trial) -> tuple[Trial, Trial]:
    return (b, a) if b.loss < a.loss else (a, b)


def _zoom(
    attempt: Callable[[float], Trial],
    start: Trial,
    ends: tuple[Trial, Trial],
    reach: float,
    most: int,
) -> tuple[Trial, int]:
    """Narrows an interval that holds such a point."""
    (best, other), was_near = _best_first(*ends), False
    for count in range(most):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < _SMALLEST_MOVE:
            return best, count
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near = min(high - length, length - low) < margin
        if is_near and (was_near or length in (low, high)):  # It would hardly narrow.
            length, is_near = min(max(length, low + margin), high - margin), False
        trial, was_near = attempt(length), is_near
        if not trial.improves_on(start) or trial.loss >= best.loss:
            best, other = _best_first(best, trial)
        elif trial.is_level(start):
            return trial, count + 1
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best, most


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Of the cubic through two trials, within bounds; or the middle of those, if it has none."""
    span = b.length - a.length
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / span if span else math.nan
    square = bend * bend - a.slope * b.slope
    root = math.copysign(math.sqrt(square), span) if 0 <= square < math.inf else math.nan
    divisor = b.slope - a.slope + 2 * root
    if math.isnan(divisor) or divisor == 0:
        return (low + high) / 2
    return min(max(b.length - span * (b.slope + root - bend) / divisor, low), high)
