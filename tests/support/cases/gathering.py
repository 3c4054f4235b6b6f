import pullback as pb
from table import In, case, channels_last


def index(shape, size, dtype=pb.int64, low=0):
    return In(shape, dtype=dtype, values=lambda rng, shape: rng.integers(low, size, shape))


def along(name, variant, dim, *inputs, **options):
    def function(m, x, *others):
        return getattr(m, name)(x, dim, *others)

    return case(f"{name}-{variant}", function, *inputs, **options)


def permutations(rng, shape):
    return rng.random(shape).argsort()


def reducing(how, include_self):
    def function(m, x, at, source):
        return m.scatter_reduce(x, 0, at, source, how, include_self=include_self)

    dtypes = (pb.float32, pb.float64, pb.int32) if how[0] == "a" else (pb.float32,)
    return case(f"scatter_reduce-{how}", function, (5, 3), index((7, 3), 5), (7, 3), dtypes=dtypes)


CASES = [
    along("gather", "rows", 1, (5, 11), index((5, 19), 11), dtypes=(pb.float32, pb.bool)),
    along("gather", "smaller-index", 0, (4, 5, 6), index((7, 3, 5), 4), second_order=False),
    along("index_select", "rows", 0, (9, 32), index((14,), 9, pb.int32)),
    along("index_select", "channels-last", 2, channels_last(2, 3, 5, 4), index((7,), 5)),
    along(
        "scatter_add",
        "columns",
        0,
        *((6, 11), index((9, 11), 6), (9, 11)),
        dtypes=(pb.float32, pb.float64, pb.bfloat16, pb.int64, pb.uint8, pb.bool),
    ),
    along(
        "scatter_add",
        "smaller-index",
        -1,
        *((4, 11), index((3, 19), 11), (5, 20)),
        # PyTorch cannot differentiate a source that is larger than its index.
        reference=lambda x, at, source: x.scatter_add(-1, at, source[:3, :19]),
    ),
    along("scatter_add", "many-tiles", 0, (40_000,), index((30_000,), 40_000), (30_000,)),
    along("index_add", "many-tiles", 0, (700, 41), index((6000,), 700, pb.int32), (6000, 41)),
    case(
        "index_add-alpha",
        lambda m, x, at, source: m.index_add(x, 1, at, source, alpha=-1.5),
        *((2, 3, 600), index((4,), 3), (2, 4, 600)),
    ),
    case(
        "scatter",
        lambda m, x, at, source: m.scatter(x, 1, at, source),
        *((4, 9), In((3, 5), dtype=pb.int64, values=permutations), (3, 5)),
    ),
    case("scatter-a-number", lambda m, x, at: m.scatter(x, 0, at, 2.5), (6, 4), index((3, 4), 6)),
    *(reducing(how, True) for how in ("sum", "prod", "amin")),
    *(reducing(how, False) for how in ("mean", "amax")),
    case(
        "index_put",
        lambda m, x, i, j, values: m.index_put(x, (i, j), values, accumulate=True),
        *((3, 5, 4), index((2, 1), 3, low=-3), index((6,), 5), (6, 4)),
    ),
    case("fold", lambda m, x: m.fold(x, (5, 6), (2, 3), (2, 1), 1, (1, 2)), (2, 12, 15)),
    case(
        "fold-overlapping", lambda m, x: m.fold(x, (8, 7), 3, stride=2), (18, 9), second_order=False
    ),
    case("index-by-tensor", lambda m, x, at: x[1:, at], (3, 5, 4), index((2, 3), 5, low=-5)),
    case(
        "index-by-tensors",
        lambda m, x, rows, columns: x[rows, :, columns],
        *((3, 5, 4), index((2, 1), 3, low=-3), index((6,), 4)),
        second_order=False,
    ),
]
