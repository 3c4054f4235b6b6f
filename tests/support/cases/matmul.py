import pullback as pb
from table import FLOATS, In, case


def matmul(m, a, b):
    return a @ b


def with_vectors(m, a, v):
    return a @ v, v @ a.transpose(1, 2), v @ v


CASES = [
    case("matmul-tiny", lambda m, a, b: a @ b, (2, 9, 3, 3), (2, 9, 3, 3)),
    case(
        "matmul-tiny-blocks", lambda m, a, b: a @ b, (17, 5, 2), (2, 17, 2, 6), second_order=False
    ),
    case("matmul-columns", lambda m, a, b: a @ b, (3, 4), (2, 20, 4, 1)),
    case("matmul-long-vectors", lambda m, a, b, c: (a @ b, c @ a), (35, 70), (70,), (35,)),
    case("matmul", matmul, (36, 40), (40, 44), dtypes=FLOATS),
    case("matmul-broadcast", matmul, (2, 1, 5, 7), In((3, 7, 9), order=(0, 2, 1))),
    case("matmul-vectors", with_vectors, (2, 5, 7), (7,), second_order=False),
    case(
        "products-of-one-rank",
        lambda m, a, v: (m.bmm(a, a.mT), m.mm(a[0], a[1].T), m.dot(v, v), m.outer(v, a[0, 0])),
        *((2, 5, 7), (7,)),
        second_order=False,
    ),
    case("matmul-of-nothing", matmul, (3, 0), (0, 4), second_order=False),
    case(
        "linear",
        lambda m, *inputs: m.linear(*inputs),
        *((2, 18, 40), (44, 40), (44,)),
        dtypes=(pb.float32, pb.bfloat16),
    ),
    case(
        "linear-half",
        lambda m, x, w, b: (m.linear(x, w, b), m.linear(x[..., :0], w[:, :0], b)),
        *((2, 18, 40), (44, 40), (44,)),
        dtypes=(pb.float16,),
    ),
]
