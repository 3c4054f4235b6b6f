import numpy as np
import torch

import pullback as pb
from table import FLOATS, INTEGERS, In, case, channels_last

SHAPE = (3, 44)
POSITIVE = In(SHAPE, 0.25, 4.0)
WITHIN_ONE = In(SHAPE, -0.9, 0.9)
MASK = In(SHAPE, dtype=pb.bool)
TIES = In(SHAPE, values=lambda rng, shape: rng.integers(-2, 3, shape))
NOT_ZERO = In(SHAPE, values=lambda rng, shape: rng.choice([3, 5, 7, 250, -3, -7], shape))
SPECIAL = In(
    (6, 6),
    values=lambda rng, shape: rng.choice([np.nan, np.inf, -np.inf, 0.0, 1.5, -2.0], shape),
    constant=True,
)
PRECISE = (pb.float32, pb.float64)
WHOLE = (pb.float32, pb.int32, pb.int64)


def named(name, *inputs, **options):
    return case(name, lambda m, *xs: getattr(m, name)(*xs), *inputs, **options)


def on_special_values(*names, inputs=1):
    def function(m, *xs):
        return [getattr(m, name)(*xs) for name in names]

    return case(f"{names[0]}-special-values", function, *[SPECIAL] * inputs)


def mse(m, x, target):
    return [m.mse_loss(x, target, reduction=reduction) for reduction in ("mean", "sum", "none")]


CASES = [
    *(named(name, SHAPE, dtypes=PRECISE) for name in ("exp", "expm1", "sin", "cos", "erf", "erfc")),
    *(named(name, SHAPE) for name in ("atan", "sinh", "cosh", "exp2", "square")),
    *(named(name, SHAPE, dtypes=FLOATS) for name in ("sigmoid", "tanh", "silu")),
    *(named(name, POSITIVE, dtypes=PRECISE) for name in ("sqrt", "log", "log1p")),
    *(named(name, POSITIVE) for name in ("rsqrt", "reciprocal", "log2", "log10")),
    *(named(name, WITHIN_ONE) for name in ("tan", "asin", "acos")),
    *(
        named(name, SHAPE, dtypes=(pb.float32, pb.int32))
        for name in ("floor", "ceil", "round", "trunc")
    ),
    *(named(name, TIES, dtypes=WHOLE) for name in ("abs", "sign", "neg", "relu")),
    *(named(name, SHAPE, SHAPE, dtypes=FLOATS + INTEGERS) for name in ("add", "mul")),
    *(named(name, TIES, TIES, dtypes=WHOLE) for name in ("sub", "maximum", "minimum")),
    *(
        named(name, TIES, TIES, dtypes=(pb.float32, pb.int64))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    ),
    *(named(f"logical_{name}", MASK, TIES) for name in ("and", "or", "xor")),
    named("div", SHAPE, POSITIVE, dtypes=FLOATS),
    named("remainder", In(SHAPE, -20, 20), NOT_ZERO, dtypes=(*WHOLE, pb.uint8)),
    case(
        "integer-division",
        lambda m, a, b: [a // b, a % b, m.div(a, b, rounding_mode="trunc")],
        *(In(SHAPE, -20, 20), NOT_ZERO),
        dtypes=(pb.int64,),
    ),
    named("pow", POSITIVE, SHAPE, dtypes=PRECISE),
    named("atan2", SHAPE, SHAPE),
    case("lerp", lambda m, a, b, t: [m.lerp(a, b, x) for x in (t, 0.25, 0.75)], *[SHAPE] * 3),
    case("round-decimals", lambda m, x: [x.round(decimals=n) for n in (1, -1)], In(SHAPE, -30, 30)),
    named("where", MASK, SHAPE, (44,), dtypes=(pb.float32, pb.bfloat16, pb.int64, pb.bool)),
    named("logical_not", TIES),
    case("sqrt-of-integers", lambda m, x: m.sqrt(x), SHAPE, dtypes=(pb.uint8,)),
    case("divide-integers", lambda m, a, b: a / b, SHAPE, NOT_ZERO, dtypes=(pb.int64,)),
    case(
        "rounded-division",
        lambda m, a, b: [m.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")],
        In(SHAPE, -20, 20),
        NOT_ZERO,
        dtypes=WHOLE,
    ),
    case(
        "bitwise",
        lambda m, a, b: (a & b, a | b, a ^ b, ~a),
        SHAPE,
        SHAPE,
        dtypes=(*INTEGERS, pb.bool),
    ),
    case("integer-powers", lambda m, a, b: a ** abs(b), SHAPE, SHAPE, dtypes=(pb.int32, pb.int64)),
    case("constant-powers", lambda m, x: [x**p for p in (2, 3, 4, 0.5, -0.5, -1, 1.7)], POSITIVE),
    case("powers-of-negatives-and-zero", lambda m, x: [x**p for p in (0, 1, 2, 5)], TIES),
    case(
        "numbers",
        lambda m, x: (x + 1, 2 - x, x * 0.1, 3 / (x + 3), x / 7, 2**x),
        SHAPE,
        dtypes=FLOATS,
    ),
    case(
        "integer-numbers", lambda m, x: (x + 1, x * 100, x * 0.5, x > 2.5), SHAPE, dtypes=INTEGERS
    ),
    case("alpha", lambda m, a, b: (m.add(a, b, alpha=3), m.sub(a, b, alpha=0.5)), SHAPE, SHAPE),
    case(
        "clamp",
        lambda m, x: (x.clamp(-0.5, 1), x.clamp(min=0.25), x.clamp(max=1)),
        SHAPE,
        dtypes=(pb.float32, pb.float16, pb.int32),
    ),
    case(
        "clamp-by-tensors", lambda m, x, a, b: m.clamp(x, a, b), SHAPE, In((44,), -2, 0.5), (3, 1)
    ),
    case("masked-fill", lambda m, x, mask: x.masked_fill(mask, 3.0), SHAPE, MASK),
    case("broadcast", lambda m, a, b, c: a * b - c, (2, 1, 5, 1), (3, 1, 19), ()),
    case("mixed-layouts", lambda m, a, b: a * b, channels_last(2, 3, 5, 9), (2, 3, 5, 9)),
    case("short-rows", lambda m, a, b: a * b, (40, 30, 2), (2,)),
    case(
        "unaligned-view",
        lambda m, x: x[1:, 1:-2].exp() * x[:-1, 3:],
        (9, 41),
        dtypes=(pb.float32, pb.float16),
    ),
    case("many-tasks", lambda m, a, b: m.tanh(a * b), (301, 257), (301, 257)),
    case("empty", lambda m, a, b: m.exp(a * b), (0, 3), (1, 3)),
    case("mixed-dtypes", lambda m, a, b, c: a * b + c, SHAPE, In(SHAPE, dtype=pb.int64), MASK),
    case(
        "casts",
        lambda m, x: [x.to(t) for t in (m.float32, m.int32, m.int64, m.uint8, m.bool)],
        In(SHAPE, 0.0, 100.0, constant=True),
        dtypes=(pb.float32, pb.bfloat16, pb.int64, pb.uint8, pb.bool),
    ),
    case("mse-loss", mse, SHAPE, SHAPE, dtypes=FLOATS),
    case(
        "nan-to-num",
        lambda m, x: m.nan_to_num(x, 1.0, 2.0, -3.0),
        SPECIAL,
        reference=lambda x: torch.nan_to_num(x, 1.0, 2.0, -3.0),
    ),
    on_special_values("isnan", "isinf", "isfinite"),
    on_special_values(
        "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "relu"
    ),
    on_special_values(
        "maximum", "minimum", "add", "mul", "div", "isclose", "eq", "ne", "lt", "ge", inputs=2
    ),
]
