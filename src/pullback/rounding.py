"""Rounding and bounding whole numbers, such as sizes."""

from typing import Any

import numpy as np


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_share(a: int, most: int) -> int:
    """The size of a part, if `a` is cut evenly into the fewest parts of at most `most`."""
    return ceil_div(a, ceil_div(a, most))


def smaller(a: Any, b: Any) -> Any:
    """`min`, for arrays too. Ints give an int."""
    return min(a, b) if type(a) is type(b) is int else np.minimum(a, b)


def larger(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is type(b) is int else np.maximum(a, b)


def next_power_of_two(a: int) -> int:
    return 1 << max(a - 1, 0).bit_length()
