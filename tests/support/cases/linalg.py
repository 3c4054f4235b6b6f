import numpy as np

import pullback as pb
from table import In, case


def regular(*shape):
    """Well conditioned, and yet in need of pivoting."""

    def draw(rng, shape):
        return rng.uniform(-0.3, 0.3, shape) + 2 * np.eye(*shape[-2:])[::-1]

    return In(shape, values=draw)


def einsum(equation, *shapes):
    return case(f"einsum {equation}", lambda m, *xs: m.einsum(equation, *xs), *shapes)


WIDE = {"dtypes": (pb.float32, pb.float64)}

CASES = [
    case("det-3", lambda m, a: m.det(a), (19, 3, 3), **WIDE),
    case("det-6", lambda m, a: m.linalg.det(a), regular(2, 6, 6)),
    case("inverse-4", lambda m, a: m.inverse(a), regular(2, 3, 4, 4), **WIDE),
    case("solve-vectors", lambda m, a, b: m.linalg.solve(a, b), regular(5, 2, 2), (5, 2)),
    case("solve-shared", lambda m, a, b: m.linalg.solve(a, b), regular(7, 7), (2, 7, 3)),
    case("matrix_exp", lambda m, a: m.matrix_exp(a), In((5, 3, 3), -1.0, 1.0), **WIDE),
    case("cross", lambda m, a, b: m.cross(a, b, 1), (4, 3, 5), (1, 3, 5)),
    einsum("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    einsum("...ii,j,...jk", (2, 3, 3), (4,), (5, 1, 4, 2)),
]
