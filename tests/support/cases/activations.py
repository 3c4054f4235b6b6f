import numpy as np

from table import In, case

ORDINARY = In((3, 33), -7.0, 7.0)
# Corners, which have no second derivative, and values at which exponentials overflow.
HARD = [-3.0, 0.0, 3.0, 6.0, -1.0, 1.0, -1e-3, 1e-3, 21.0, -800.0, -90.0, 90.0, 800.0]
AWKWARD = In((3, 33), values=lambda rng, shape: np.resize(HARD, shape))


def named(name, *options, **keywords):
    label = "-".join(map(str, (name, *options, *keywords.values())))
    return case(label, lambda m, x: getattr(m, name)(x, *options, **keywords), ORDINARY)


def awkward(m, x):
    names = ("leaky_relu", "elu", "selu", "gelu", "logsigmoid", "mish", "relu6", "hardswish")
    return [m.softplus(x, 2.0, 3.0), m.hardsigmoid(x), *(getattr(m, name)(x) for name in names)]


CASES = [
    case(
        "softmax-of-few-channels", lambda m, x: m.softmax(x, -1), (2, 2801, 3), second_order=False
    ),
    case(
        "gelu-tanh-far",
        lambda m, x: m.gelu(x, approximate="tanh"),
        In((9,), -1e15, 1e15),
        second_order=False,
    ),
    named("leaky_relu"),
    named("leaky_relu", -0.5),
    named("elu"),
    named("selu"),
    named("celu", 0.5),
    named("gelu"),
    named("gelu", approximate="tanh"),
    named("softplus", 2.0, 3.0),
    named("logsigmoid"),
    named("mish"),
    named("relu6"),
    named("hardtanh", -0.5, 2.0),
    named("hardswish"),
    case("hardsigmoid", lambda m, x: m.hardsigmoid(x), ORDINARY, second_order=False),
    case("activations-awkward", awkward, AWKWARD, second_order=False),
    case("prelu", lambda m, x, weight: m.prelu(x, weight), ORDINARY, (33,)),
    case("glu", lambda m, x: m.glu(x, 0), (6, 33)),
]
