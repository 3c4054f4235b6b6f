import pullback as pb
from table import case, channels_last

IMAGE = (2, 3, 9, 43)
VOLUME = (1, 2, 5, 6, 11)


def pooled(name, variant, x, *args, dtypes=(pb.float32,), second_order=False, **options):
    def function(m, x):
        return getattr(m, name)(x, *args, **options)

    return case(f"{name}-{variant}", function, x, dtypes=dtypes, second_order=second_order)


CASES = [
    pooled("avg_pool1d", "unbatched", (3, 37), 4, 3, 2, ceil_mode=True),
    pooled("avg_pool2d", "padded", IMAGE, 3, 2, 1, second_order=True),
    pooled("avg_pool2d", "plain", IMAGE, 2, dtypes=(pb.float64, pb.bfloat16)),
    pooled("avg_pool2d", "channels-last", channels_last(2, 8, 5, 6), 3, 2, 1, False, False),
    pooled("avg_pool1d", "moving", (1, 2, 90), 21, 1, 10, dtypes=(pb.float32, pb.float64)),
    pooled("avg_pool3d", "divisor", VOLUME, (2, 1, 3), divisor_override=5),
    pooled("adaptive_avg_pool2d", "uneven", IMAGE, (4, None)),
    pooled("adaptive_avg_pool3d", "global", VOLUME, 1),
    pooled("max_pool1d", "unbatched", (3, 70), 4, 3, 2, 2, True, dtypes=(pb.float64, pb.float16)),
    pooled("max_pool2d", "overlapping", IMAGE, 3, 2, 1, return_indices=True, second_order=True),
    pooled("max_pool2d", "many-tasks", (1, 2, 150, 211), 2, dtypes=(pb.bfloat16, pb.uint8)),
    pooled("max_pool2d", "channels-last", channels_last(2, 12, 5, 6), 3, 2, 1, second_order=True),
    pooled("max_pool2d", "large-windows", IMAGE, (5, 7), (2, 6), 2, ceil_mode=True),
    pooled("max_pool3d", "dilated", VOLUME, 2, 1, 1, (2, 1, 3), return_indices=True),
    pooled("adaptive_max_pool2d", "uneven", IMAGE, (13, 5), True, second_order=True),
    pooled("adaptive_max_pool3d", "channels-last", channels_last(1, 5, 3, 4, 5), (2, 3, None)),
    pooled("pixel_shuffle", "plain", (2, 8, 3, 5), 2, second_order=True),
    pooled("pixel_shuffle", "channels-last", channels_last(2, 18, 3, 5), 3),
    pooled("pixel_unshuffle", "unbatched", (2, 6, 9), 3),
    pooled("pixel_unshuffle", "channels-last", channels_last(2, 3, 4, 6), 2),
]
