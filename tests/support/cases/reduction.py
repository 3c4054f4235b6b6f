import numpy as np

import pullback as pb
from table import FLOATS, INTEGERS, In, case, channels_last

SHAPE = (5, 6, 37)
POSITIVE = In(SHAPE, 0.0, 2.0)
TIES = In(SHAPE, values=lambda rng, shape: rng.integers(0, 4, shape))
WITH_NAN = In(
    SHAPE, values=lambda rng, shape: rng.choice([np.nan, *range(40)], shape), constant=True
)
WITH_ZEROS = In((6, 5), values=lambda rng, shape: rng.choice([0.0, 0.5, 1.5, -1.0, 2.0], shape))


def over(name, *dims, **options):
    return lambda m, x: [getattr(m, name)(x, dim=dim, **options) for dim in dims]


CASES = [
    case("sum", over("sum", None, 0, 2), POSITIVE, dtypes=(*FLOATS, *INTEGERS, pb.bool)),
    case("sum-several-axes", over("sum", 1, (0, 2), (0, 1), keepdim=True), POSITIVE),
    case("sum-long-rows", over("sum", None, 1), In((3, 40_004), 0.0, 2.0)),
    case("sum-odd-rows", over("sum", 1), In((7, 1501), 0.0, 2.0)),
    case("sum-long-columns", over("sum", 0), In((5000, 19), 0.0, 2.0)),
    case("sum-short-rows", over("sum", 1), In((5000, 3), 0.0, 2.0)),
    case("sum-channels-last", over("sum", (0, 2, 3), 1), channels_last(3, 10, 9, 11, low=0.0)),
    case(
        "sum-of-views", lambda m, x: (x[:, 1:, 2:].sum(), x[..., :1].expand(SHAPE).sum(2)), POSITIVE
    ),
    case(
        "sum-of-nothing",
        lambda m, x: (x.sum(), x.sum(0), x.sum(1), x.mean(0)),
        (0, 3),
        second_order=False,
    ),
    case("sum-of-one", lambda m, x, y: (x.sum(0), y.sum(1), y.amax(1)), (), (4, 1)),
    case("mean", over("mean", None, 1, (0, 2)), POSITIVE, dtypes=FLOATS),
    case(
        "mean-past-float16",
        over("mean", None),
        In((100_000,), 1.0, 2.0, constant=True),
        dtypes=(pb.float16,),
    ),
    case("amax", over("amax", (), 0, 2), TIES, dtypes=(pb.float32, pb.int64, pb.uint8, pb.bool)),
    case("amin", over("amin", (), 0, 2), TIES, dtypes=(pb.float32, pb.float16, pb.int32)),
    case(
        "extremes-with-nan", lambda m, x: (x.amax(2), x.amin(0), x.argmax(2), x.argmin(1)), WITH_NAN
    ),
    case("nanmean", lambda m, x: (m.nanmean(x, 2), m.nansum(x, 0, True)), WITH_NAN),
    case("max-with-indices", lambda m, x: (*x.max(1), *x.min(2, keepdim=True), x.max()), TIES),
    case("argmax", over("argmax", None, 1), TIES, dtypes=(pb.float32, pb.int32)),
    case("prod", lambda m, x: (x.prod(0), x.prod(1, keepdim=True), x[:2].prod()), WITH_ZEROS),
    case("prod-of-each-dtype", over("prod", 1), (7, 5), dtypes=(*FLOATS, *INTEGERS, pb.bool)),
    case("cumsum", over("cumsum", 0, 2), POSITIVE, dtypes=(*FLOATS, *INTEGERS, pb.bool)),
    case("cumprod", over("cumprod", 0, 1), WITH_ZEROS, dtypes=(*FLOATS, pb.int32)),
    case(
        "scans-of-one-and-none",
        lambda m, x, y: (x.cumsum(0), x.cumprod(0), y.cumsum(0), y.cumprod(0), y.prod(0)),
        *((), (0, 3)),
        second_order=False,
    ),
    case("any-and-all", lambda m, x: (x.any(0), x.all(0), x.any(), x.all(), x.all(())), TIES),
    case("cosine-similarity", lambda m, a, b: m.cosine_similarity(a, b), (4, 5, 3), (5, 1)),
    case("var", lambda m, x: (x.var(), x.var(1, keepdim=True), x.std(2, correction=0)), SHAPE),
    case("norm", lambda m, x: [x.norm(p, dim=1) for p in (2, 1, 3, np.inf)] + [x.norm()], SHAPE),
    case("norm-with-zeros", lambda m, x: x.norm(0.5, dim=1), WITH_ZEROS, second_order=False),
    case("logsumexp", over("logsumexp", 0, (1, 2)), In(SHAPE, 95.0, 105.0)),
]
