import pullback as pb
from table import In, case

SHAPE = (6, 5, 7)
CHANCES = In(SHAPE, 0.05, 0.95)
CERTAIN = In(SHAPE, values=lambda rng, shape: rng.choice([0.0, 1.0], shape))
WEIGHT = In((5,), 0.5, 2.0, constant=True)
LABELS = In((6, 7), dtype=pb.int64, values=lambda rng, shape: rng.choice([-100, *range(5)], shape))


def reduced(name, **options):
    """The loss under each reduction."""
    return lambda m, *inputs: [
        getattr(m, name)(*inputs, reduction=reduction, **options)
        for reduction in ("none", "mean", "sum")
    ]


def with_logits(m, x, target, weight, pos_weight):
    return m.binary_cross_entropy_with_logits(x, target, weight, pos_weight=pos_weight)


def indices(*shape):
    return In(shape, dtype=pb.int64, values=lambda rng, shape: rng.integers(0, 5, shape))


CASES = [
    case("l1_loss", reduced("l1_loss"), SHAPE, SHAPE),
    case("huber_loss", reduced("huber_loss", delta=0.7), SHAPE, SHAPE),
    case("smooth_l1_loss", reduced("smooth_l1_loss", beta=0.7), SHAPE, SHAPE),
    case(
        "weighted-differences",
        lambda m, x, target, weight: [
            getattr(m, f"{kind}_loss")(x, target, weight=weight) for kind in ("mse", "l1", "huber")
        ],
        *(SHAPE, SHAPE, CHANCES),
        second_order=False,
    ),
    case("binary_cross_entropy", reduced("binary_cross_entropy"), CHANCES, CHANCES),
    case(
        "binary_cross_entropy-certain",
        reduced("binary_cross_entropy"),
        *(CERTAIN, In(SHAPE, values=CERTAIN.values, constant=True)),
        second_order=False,
    ),
    case(
        "binary_cross_entropy_with_logits",
        with_logits,
        In(SHAPE, values=lambda rng, shape: rng.choice([-200, -2, 0, 0.5, 200], shape)),
        *(CHANCES, In(SHAPE, 0.5, 2.0, constant=True), In((7,), 0.5, 2.0, constant=True)),
    ),
    case("nll_loss", reduced("nll_loss"), In(SHAPE, -3.0, 0.0), LABELS),
    case("cross_entropy", reduced("cross_entropy", label_smoothing=0.2), SHAPE, LABELS, WEIGHT),
    case(
        "cross_entropy-of-probabilities",
        reduced("cross_entropy", label_smoothing=0.2),
        *(SHAPE, CHANCES, WEIGHT),
    ),
    case("embedding", lambda m, i, weight: m.embedding(i, weight, -2), indices(3, 4), (5, 7)),
    case("one_hot", lambda m, i: m.one_hot(i, 6), indices(3, 4)),
]
