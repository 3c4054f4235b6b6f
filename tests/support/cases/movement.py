import pullback as pb
from table import In, case, channels_last

SHAPE = (3, 4, 21)
STORED = (pb.float32, pb.float64, pb.bfloat16, pb.int64, pb.uint8, pb.bool)

CASES = [
    case("tile", lambda m, x: m.tile(x, (2, 3)), (2, 3, 4)),
    case("rot90", lambda m, x: [m.rot90(x, k, (2, 0)) for k in range(-1, 3)], (2, 3, 4)),
    case("reshape", lambda m, x: (x.reshape(4, -1), x.flatten(1), x.unflatten(2, (3, 7))), SHAPE),
    case("reshape-a-view", lambda m, x: x.permute(2, 0, 1).reshape(7, 36), SHAPE),
    case("squeeze", lambda m, x: (x.squeeze(), x.squeeze(0), x.unsqueeze(-2)), (1, 4, 1, 3)),
    case("permute", lambda m, x: (x.permute(1, 2, 0), x.transpose(0, -1), x.movedim(0, 2)), SHAPE),
    case("transpose-tiles", lambda m, x: x.mT.contiguous(), (2, 67, 141), dtypes=STORED),
    case("transpose-many-tasks", lambda m, x: x.T.contiguous(), (300, 530)),
    case("transpose-thin", lambda m, x: x.mT.contiguous().mT.contiguous(), (2, 5, 1001)),
    case(
        "to-channels-last", lambda m, x: x.contiguous(memory_format=m.channels_last), (2, 3, 20, 31)
    ),
    case("expand", lambda m, x: x.expand(2, 3, -1, 5), (3, 4, 1)),
    case("repeat", lambda m, x: x.repeat(2, 1, 3), (4, 5)),
    case("slice", lambda m, x: x[1:, :3, 2:-4], SHAPE, dtypes=STORED),
    case("slice-in-steps", lambda m, x: x[::2, 1, 1::3], SHAPE),
    case("slice-channels-last", lambda m, x: x[:, 1:, 2:, :-1], channels_last(2, 3, 6, 7)),
    case("index-forms", lambda m, x: (x[-1], x[..., None, 2], x[None, :, 1:1], x[2, 3, 4]), SHAPE),
    case(
        "slice-backwards",
        lambda m, x: x[::-1, :, 17:2:-3],
        SHAPE,
        reference=lambda x: x[..., 5:18:3].flip(0, 2),
    ),
    case("flip", lambda m, x: m.flip(x, (0, 2)), SHAPE),
    case("roll", lambda m, x: (x.roll((1, -5), (0, 2)), x.roll(7)), SHAPE),
    case("split", lambda m, x: (*x.split(8, 2), *x.chunk(2, 1), *x.unbind(0)), SHAPE),
    case(
        "narrow", lambda m, x: (x.narrow(2, -5, 3), x.select(1, 2), x.diff(2), x.diff(dim=0)), SHAPE
    ),
    case("cat", lambda m, *xs: m.cat(xs, 1), SHAPE, (3, 0, 21), (3, 2, 21), dtypes=STORED),
    case("cat-mixed", lambda m, a, b: m.cat([a, b], -1), SHAPE, In(SHAPE, dtype=pb.int32)),
    case("stack", lambda m, a, b: (m.stack([a, b]), m.stack([a, b], -1)), SHAPE, SHAPE),
    case(
        "meshgrid",
        lambda m, *xs: (*m.meshgrid(*xs, indexing="xy"), *m.meshgrid(*xs, indexing="ij")),
        (3,),
        (5,),
        (2,),
    ),
    case(
        "repeat-interleave",
        lambda m, x: (x.repeat_interleave(3, -1), m.repeat_interleave(x, 2)),
        (4, 5),
    ),
    case("diff-with-ends", lambda m, x: x.diff(1, 0, x[-1:], x[:2]), (4, 5)),
    case(
        "triangles", lambda m, x: (m.tril(x), x.triu(-1)), (2, 4, 5), dtypes=(pb.float32, pb.bool)
    ),
    case(
        "unfold",
        lambda m, x: m.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1)),
        (2, 3, 6, 5),
        second_order=False,
    ),
    case("detach", lambda m, x: x * x.detach(), SHAPE),
]
