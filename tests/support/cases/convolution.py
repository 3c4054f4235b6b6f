import pullback as pb
from table import FLOATS, case, channels_last


def conv(name, **options):
    """Without TF32, which has a tolerance and tests of its own."""

    def function(m, *inputs):
        exact = {"precision": "highest"} if m is pb else {}
        return getattr(m, name)(*inputs, **exact | options)

    return function


def blur(m, x, along_rows, along_columns):
    x = m.conv2d(x, along_rows, padding=(0, 6), groups=2)
    return m.conv2d(x, along_columns, groups=2)


def on_views(m, x, w):
    """The weight is a transposed slice, and the sum sends a broadcast gradient back."""
    return m.conv2d(x[:, :, 1:], w[1:3, :, ::2].transpose(0, 1), padding=1).sum((0, 2))


EVERYTHING = {"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2)}

CASES = [
    case(
        "conv2d-of-patches",
        lambda m, x, w, b: m.conv2d(x, w, b, (4, 5)),
        (2, 3, 14, 10),
        (9, 3, 4, 5),
        (9,),
        dtypes=(pb.float32, pb.bfloat16),
    ),
    case("conv-separable", blur, (1, 2, 30, 53), (2, 1, 1, 13), (2, 1, 5, 1)),
    case(
        "conv-everything", conv("conv2d", groups=2, **EVERYTHING), (2, 4, 8, 7), (6, 2, 3, 2), (6,)
    ),
    case(
        "conv-dense",
        conv("conv2d", padding=1),
        *(channels_last(2, 8, 7, 9), (16, 8, 3, 3), (16,)),
        dtypes=(pb.float32, pb.bfloat16),
    ),
    case(
        "conv-depthwise",
        conv("conv2d", padding=1, groups=8),
        *(channels_last(2, 8, 5, 21), (8, 1, 3, 3), (8,)),
        dtypes=FLOATS,
    ),
    case("conv-same-unbatched", conv("conv1d", padding="same"), (2, 75), (1, 2, 5)),
    case(
        "conv-transpose",
        conv("conv_transpose3d", stride=(1, 3, 2), padding=(1, 0, 1), output_padding=(0, 2, 1)),
        *((1, 2, 3, 4, 5), (2, 1, 3, 2, 3), (1,)),
    ),
    case("conv-of-views", on_views, (2, 2, 6, 7), (4, 3, 5, 3), second_order=False),
    case("conv-of-nothing", conv("conv2d"), (0, 2, 4, 4), (3, 2, 3, 3), (3,), second_order=False),
]
