import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel

import pullback as pb
from table import FLOATS, In, case, channels_last

SHAPE = (3, 6, 5, 7)
CHANNELS = ((6,), (6,))
RUNNING = (In((6,), constant=True), In((6,), 0.5, 2.0, constant=True))


def batch_norm(m, x, *affine):
    return m.batch_norm(x, None, None, *affine, training=True)


def with_running_statistics(name):
    def normalise(m, x, weight, bias, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        return getattr(m, name)(x, mean, variance, weight, bias, True, 0.3, 0.01), mean, variance

    return normalise


def evaluating(m, x, weight, bias, mean, variance):
    return m.batch_norm(x, mean, variance, weight, bias), m.batch_norm(x, mean, variance)


def layer_norm(m, x, weight, bias):
    return m.layer_norm(x, weight.shape, weight, bias), m.layer_norm(x, x.shape[-1:])


def group_norm(m, x, *affine):
    return m.group_norm(x, 2, *affine)


def softmaxes(m, x):
    return m.softmax(x, -1), m.log_softmax(x, 1)


def attention(**options):
    def attend(m, *inputs):
        with sdpa_kernel(SDPBackend.MATH):  # PyTorch's other kernels have no second derivative.
            return m.scaled_dot_product_attention(*inputs, **options)

    return attend


def with_a_blind_query(rng, shape):
    return (rng.random(shape) < 0.6) & (np.arange(shape[0]) > 0)[:, None]


QUERY, KEY, VALUE = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)
MIXED = (In((6,), dtype=pb.float32),) * 2

CASES = [
    case("batch_norm", batch_norm, SHAPE, *CHANNELS, dtypes=FLOATS[:2]),
    case(
        "batch_norm-mixed",
        batch_norm,
        *(channels_last(*SHAPE), *MIXED),
        dtypes=(pb.bfloat16,),
        second_order=False,
    ),
    case("batch_norm-running", with_running_statistics("batch_norm"), SHAPE, *CHANNELS, *RUNNING),
    case("batch_norm-evaluating", evaluating, SHAPE, *CHANNELS, *RUNNING),
    case("instance_norm", with_running_statistics("instance_norm"), SHAPE, *CHANNELS, *RUNNING),
    case("group_norm", group_norm, SHAPE, *CHANNELS),
    case("layer_norm", layer_norm, SHAPE, (5, 7), (5, 7)),
    case("normalize", lambda m, x: m.normalize(x), SHAPE),
    case("softmax", softmaxes, In(SHAPE, 95.0, 105.0)),
    case("softmax-half", softmaxes, SHAPE, dtypes=(pb.float16,), second_order=False),
    case("attention-half", attention(), QUERY, KEY, VALUE, dtypes=(pb.bfloat16, pb.float16)),
    case("attention-causal", attention(is_causal=True), QUERY, KEY, VALUE),
    case(
        "attention-masked",
        attention(scale=0.5, enable_gqa=True),
        *(QUERY, (2, 2, 7, 8), (2, 2, 7, 8), In((5, 7), dtype=pb.bool, values=with_a_blind_query)),
        second_order=False,
    ),
]
