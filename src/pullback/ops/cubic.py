"""Keys's cubic: the weight of a sample, from its distance to the point.

The two pieces use only arithmetic, so a distance may be a kernel's value, a tensor, an array or a
polynomial. `slope` is the cubic's at distance 1.
"""

from typing import Any

SLOPE = -0.75
"""PyTorch's, for sampling and for interpolation."""
ANTIALIASED_SLOPE = -0.5
"""Pillow's, which PyTorch follows when it antialiases."""


def near(distance: Any, slope: float) -> Any:
    """For a distance of up to 1."""
    return (1 - distance) * (1 + distance - (slope + 2) * distance * distance)


def far(distance: Any, slope: float) -> Any:
    """For a distance from 1 to 2."""
    return slope * (distance - 1) * (distance - 2) * (distance - 2)


def tap_weights(fraction: Any) -> list[Any]:
    """Those of the four pixels around a point that lies `fraction` past the second."""
    return [
        far(1 + fraction, SLOPE),
        near(fraction, SLOPE),
        near(1 - fraction, SLOPE),
        far(2 - fraction, SLOPE),
    ]


def spline_weights(fraction: Any) -> list[Any]:
    """The same for the cubic B-spline, which weighs coefficients and not pixels."""
    rest = 1 - fraction
    inner = (2 / 3 - x * x * (1 - x / 2) for x in (fraction, rest))
    return [rest * rest * rest / 6, *inner, fraction * fraction * fraction / 6]


TAP_WEIGHTS = {"cubic": tap_weights, "bspline": spline_weights}
"""For each mode of sampling that has four taps."""
