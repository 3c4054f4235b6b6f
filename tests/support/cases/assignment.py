import pullback as pb
from table import In, case, channels_last

SHAPE = (3, 4, 21)
STORED = (pb.float32, pb.float64, pb.bfloat16, pb.int64, pb.uint8, pb.bool)


def assigning(index):
    def assign(m, x, value, *others):
        out = x.clone()
        out[index(*others)] = value
        return out

    return assign


def distinct(count, size):
    """Positions, some of them from the end."""

    def draw(rng, shape):
        return rng.permutation(size)[:count] - size * rng.integers(2, size=count)

    return In((count,), dtype=pb.int64, values=draw)


def every_third(shape):
    def draw(rng, shape):
        return rng.permutation(shape[0] * shape[1]).reshape(shape) % 3 == 0

    return In(shape, dtype=pb.bool, values=draw)


CASES = [
    case("assign-slice", assigning(lambda: (slice(1, 3), 2)), SHAPE, (21,), dtypes=STORED),
    case("assign-steps", assigning(lambda: (..., slice(1, 20, 3))), SHAPE, (4, 7), dtypes=STORED),
    case("assign-channel", assigning(lambda: (slice(None), 1)), channels_last(2, 3, 4, 5), (4, 5)),
    case("assign-rows", assigning(lambda i: i), (7, 5), (3, 5), distinct(3, 7), dtypes=STORED),
    case("assign-points", assigning(lambda i: (i, ..., i)), SHAPE, (2, 4), distinct(2, 3)),
    case("assign-mask", assigning(lambda mask: mask), SHAPE, (21,), every_third((3, 4))),
    case("assign-mask-rows", assigning(lambda mask: mask), SHAPE, (4, 21), every_third((3, 4))),
    case("addcmul", lambda m, *xs: m.addcmul(*xs, value=0.3), SHAPE, (21,), (4, 1)),
    case("addcdiv", lambda m, *xs: m.addcdiv(*xs, value=-2), SHAPE, SHAPE, In(SHAPE, 0.5)),
]
