import numpy as np

import pullback as pb
from pullback.autodiff.dispatch import apply
from table import In, case, channels_last


def distinct(*shape):
    """PyTorch's topk and median break ties as they please."""
    size = int(np.prod(shape))
    return In(shape, values=lambda rng, shape: rng.permutation(size).reshape(shape) / 16 - 2)


def rising(*shape):
    return In(shape, values=lambda rng, shape: np.sort(rng.integers(0, 9, shape)), constant=True)


SMALL = In((3, 7), values=lambda rng, shape: rng.integers(0, 9, shape), constant=True)
SORTED = (pb.float32, pb.float64, pb.bfloat16, pb.int64, pb.uint8, pb.bool)


def first_places(m, x):
    """Unlike `nonzero`, the op itself can be traced."""
    return apply(pb.ir.TruePlaces(5), x > 0) if m is pb else (x > 0).nonzero()[:5, 0].int()


CASES = [
    case("true-places", first_places, In((70,), constant=True)),
    case("sort", lambda m, x: m.sort(x, stable=True), (11, 37), dtypes=SORTED),
    case(
        "sort-descending",
        lambda m, x: m.sort(x, dim=1, descending=True, stable=True),
        channels_last(2, 5, 3, 4),
    ),
    case("argsort-merged", lambda m, x: m.argsort(x, stable=True), In((2, 4500), constant=True)),
    case("topk", lambda m, x: m.topk(x, 5), distinct(3, 2100)),
    case("median-along", lambda m, x: m.median(x, 0), distinct(6, 5)),
    case("median-of-ties", lambda m, x: m.median(x.round().detach() + x - x.detach()), (5, 6)),
    case("quantile", lambda m, x, q: m.quantile(x, q, 1, True), (3, 9, 2), In((4,), 0.0, 1.0)),
    case("quantile-nearest", lambda m, x: m.quantile(x, 0.3, interpolation="nearest"), (3, 4)),
    case("searchsorted", lambda m, a, x: m.searchsorted(a, x), rising(3, 6), SMALL),
    case("bucketize", lambda m, x, a: m.bucketize(x, a, right=True), SMALL, rising(11)),
]
