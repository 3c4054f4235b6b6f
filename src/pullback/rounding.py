"""Rounding whole numbers, such as sizes, upwards."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    return 1 << max(a - 1, 0).bit_length()
