import pullback as pb
from table import FLOATS, case, channels_last

IMAGE = (2, 3, 9, 43)
STORED = (pb.float32, pb.float64, pb.bfloat16, pb.int64, pb.uint8, pb.bool)


def padded(name, x, amounts, mode, value=None, **options):
    return case(f"pad-{name}", lambda m, x: m.pad(x, amounts, mode, value), x, **options)


def resized(name, x, mode, dtypes=(pb.float32,), **options):
    def function(m, x):
        return m.interpolate(x, mode=mode, **options)

    return case(f"interpolate-{name}", function, x, dtypes=dtypes)


CASES = [
    padded("constant", IMAGE, (2, 5, 1, 3), "constant", 1, dtypes=STORED),
    padded("constant-every-axis", (3, 4, 21), (-2, 3, 1, -1, 0, 2), "constant", -1.5),
    padded("replicate", IMAGE, (2, 5, 1, 3), "replicate", dtypes=(pb.float32, pb.float16)),
    padded("replicate-many-tasks", (1, 2, 150, 211), (6, 6, 6, 6), "replicate"),
    padded("reflect", IMAGE, (30, 25, 8, 7), "reflect"),
    padded("reflect-long-rows", (1, 2, 40_000), (20_000, -3), "reflect"),
    padded("circular", IMAGE, (-2, 5, 9, 4), "circular"),
    padded("vector", (7,), (2, 1), "constant"),
    padded("volume", (1, 2, 4, 5, 11), (1, 2, 3, 0, 2, 1), "reflect"),
    padded("channels-last", channels_last(2, 12, 5, 6), (2, 1, 1, 3), "replicate"),
    padded("three-channels-last", channels_last(2, 3, 5, 21), (2, 1, 1, 3), "reflect"),
    resized("linear", (2, 3, 37), "linear", size=90),
    resized("linear-long-rows", (1, 2, 3001), "linear", scale_factor=0.7),
    resized("bilinear", IMAGE, "bilinear", FLOATS, scale_factor=2),
    resized("bilinear-corners", IMAGE, "bilinear", size=(14, 30), align_corners=True),
    resized("bilinear-many-tasks", (1, 2, 150, 211), "bilinear", scale_factor=1.41),
    resized("bilinear-one-axis", IMAGE, "bilinear", size=(20, 43)),
    resized("bilinear-channels-last", channels_last(2, 40, 5, 6), "bilinear", scale_factor=2),
    resized("bilinear-three-channels-last", channels_last(*IMAGE), "bilinear", scale_factor=2),
    resized("trilinear", (1, 2, 4, 5, 11), "trilinear", size=(7, 3, 20)),
    resized("trilinear-channels-last", channels_last(1, 8, 3, 4, 5), "trilinear", scale_factor=3),
    resized("bicubic", IMAGE, "bicubic", scale_factor=(2, 1.7)),
    resized("bicubic-channels-last", channels_last(2, 8, 5, 6), "bicubic", size=(9, 4)),
    case(
        "interpolate-bicubic-large",
        lambda m, x: m.interpolate(x, scale_factor=2, mode="bicubic"),
        channels_last(1, 8, 170, 160),
        second_order=False,
    ),
    resized("antialias", (2, 3, 30, 43), "bilinear", size=(7, 20), antialias=True),
    resized(
        "antialias-in-two-passes",
        (1, 3, 90, 83),
        "bicubic",
        (pb.float32, pb.bfloat16),
        scale_factor=0.1,
        antialias=True,
    ),
    resized("nearest", IMAGE, "nearest", (pb.float32, pb.uint8), size=(20, 31)),
    resized("nearest-channels-last", channels_last(2, 12, 5, 6), "nearest", scale_factor=2),
    resized("nearest-exact", (1, 2, 4, 5, 11), "nearest-exact", size=(7, 3, 20)),
    resized("area", IMAGE, "area", size=(20, 8)),
    resized("area-long-windows", (1, 3, 2500), "area", size=2),
]
