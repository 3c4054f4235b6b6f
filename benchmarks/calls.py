"""For each public function, how to draw a call of it. `sweep.py` times them.

An entry is named for its function, and after a space for a variant. It takes a `Draw`, and gives
the arguments, of which a last dict holds the keywords.
"""

import math
import random

import torch

CALLS = {}


class Draw:
    """Seeded shapes of about `elements` elements, and PyTorch's tensors of them."""

    def __init__(self, seed, elements, is_last):
        self.rng, self.elements, self.is_last = random.Random(seed), elements, is_last
        torch.manual_seed(self.rng.getrandbits(32))
        self.pick = lambda *choices: self.rng.choice(choices)

    def size(self, low, high):
        """As often from 10 to 100 as from 100 to 1,000."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high)))))

    def sizes(self, rank, taken=1, least=1):
        """Of `rank` axes that, times `taken`, make up the elements."""
        side = (self.elements * self.rng.uniform(0.5, 2) / taken) ** (1 / rank)
        return [max(round(side * self.rng.uniform(0.7, 1.4)), least) for _ in range(rank)]

    def floats(self, *shape, low=-2.0, high=2.0):
        """In the second layout, axis 1 is fastest: or of a matrix, axis 0."""
        x = torch.empty(shape).uniform_(low, high)
        if self.is_last and len(shape) > 1:
            axis = int(len(shape) > 2)
            x = x.movedim(axis, -1).contiguous().movedim(-1, axis)
        return x.requires_grad_()

    def like(self, x, **bounds):
        return self.floats(*x.shape, **bounds)

    def image(self, rank=2, channels=None, share=1, **bounds):
        most = self.elements ** (1 / 3) / share ** (1 / 2)
        batch, channels = self.size(1, min(most, 16)), channels or self.size(2, min(most, 128))
        return self.floats(
            batch, channels, *self.sizes(rank, batch * channels * share, 8), **bounds
        )

    def rows(self, **bounds):
        width = self.size(4, self.elements**0.65)
        return self.floats(*self.sizes(1, width), width, **bounds)

    def any(self, **bounds):
        return self.pick(self.rows, self.image)(**bounds)

    def axis(self, x):
        return self.pick(*(axis for axis, size in enumerate(x.shape) if size > 1))

    def mask(self, x=None):
        return (self.any() if x is None else self.like(x)) > 0

    def integers(self, high, *shape):
        return torch.randint(high, shape)

    def matrices(self, share=1):
        size = self.pick(2, 3, 3, 4, 4, 6)
        count = self.sizes(1, size * size * share)[0]
        return (
            (self.floats(count, size, size, low=-0.3, high=0.3) + torch.eye(size))
            .detach()
            .requires_grad_()
        )


def entry(names):
    def add(draw):
        CALLS.update(dict.fromkeys(names.split(", "), draw))
        return draw

    return add


def on(names, more, make=Draw.any, **bounds):
    """Functions of one tensor, and of the further arguments `more(d, x)`."""
    entry(names)(lambda d: (x := make(d, **bounds), *more(d, x)))


def nothing(d, x):
    return ()


def an_axis(d, x):
    return (d.axis(x),)


def another(d, x):
    """Of the same shape, or now and then one that broadcasts."""
    shape = [n if axis == 1 else 1 for axis, n in enumerate(x.shape)]
    return (d.floats(*d.pick(x.shape, x.shape, shape), low=0.5),)


def positions(d, x):
    return (axis := d.axis(x)), d.integers(x.shape[axis], *x.shape)


def a_row_of_positions(d, x):
    return (axis := d.axis(x)), d.integers(x.shape[axis], x.shape[axis])


# Elementwise.

on(
    "abs, atan, ceil, celu, clone, cos, cosh, elu, erf, erfc, exp, exp2, expm1, floor, gelu, "
    "hardsigmoid, hardswish, hardtanh, isfinite, isinf, isnan, leaky_relu, logsigmoid, mish, "
    "nan_to_num, neg, relu, relu6, round, selu, sigmoid, sign, silu, sin, sinh, softplus, square, "
    "tanh, trunc, tril, triu, dropout, zeros_like, ones_like, rand_like, randn_like",
    nothing,
)
on("acos, asin, tan, log, log10, log1p, log2, reciprocal, rsqrt, sqrt", nothing, low=0.1, high=0.9)
on(
    "add, atan2, div, eq, ge, gt, isclose, le, lt, maximum, minimum, mul, ne, remainder, sub",
    another,
)
entry("floor_divide")(lambda d: [(x := d.any()).detach(), another(d, x)[0].detach()])
on("pow", another, low=0.1)
on("pow number, mul number, add number, full_like", lambda d, x: (d.pick(2, 3, 0.5),), low=0.1)
on("addcdiv, addcmul, lerp", lambda d, x: (d.like(x), d.like(x, low=0.5)))
on("clamp, clip", lambda d, x: (-0.5, 1.0))
on("allclose, equal", lambda d, x: (x.detach().clone(),))
on("prelu", lambda d, x: (d.floats(x.shape[1]),))
on("masked_fill", lambda d, x: (d.mask(x), 1.5))
on("where", lambda d, x: (d.like(x), d.like(x)), Draw.mask)
on("bitwise_not, logical_not, nonzero", nothing, Draw.mask)
on(
    "bitwise_and, bitwise_or, bitwise_xor, logical_and, logical_or, logical_xor",
    lambda d, x: (d.mask(x),),
    Draw.mask,
)
entry("glu")(lambda d: (d.image(channels=2 * d.size(1, 16)), 1))

# Constructors.

entry("zeros, ones, rand, randn")(lambda d: d.sizes(2))
entry("arange, randperm")(lambda d: d.sizes(1))
entry("eye")(lambda d: d.sizes(2))
entry("full")(lambda d: (d.sizes(2), 1.5))
entry("linspace")(lambda d: (-1, 1, *d.sizes(1)))
entry("randint")(lambda d: (1000, d.sizes(2)))
entry("meshgrid")(lambda d: (*map(d.floats, d.sizes(2)), {"indexing": "ij"}))
on("multinomial", lambda d, x: (d.size(1, x.shape[1]), True), Draw.rows, low=0.0)
on("multinomial distinct", lambda d, x: (d.size(1, x.shape[1]),), Draw.rows, low=0.0)

# Reductions, scans and order.

on(
    "amax, amin, argmax, argmin, cumsum, logsumexp, log_softmax, max, mean, median, min, nanmean, "
    "nansum, softmax, std, sum, var",
    an_axis,
)
on("sum all, max all, argmax all, median all, norm all, var all", nothing)
on("sum channels, mean channels", lambda d, x: ((0, 2, 3),), Draw.image)
on("sum pixels, amax pixels", lambda d, x: (1,), Draw.image)
on("prod, cumprod", an_axis, low=0.99, high=1.01)
on("all, any", an_axis, Draw.mask)
on("norm, normalize", lambda d, x: (2, d.axis(x)))
on("cosine_similarity", lambda d, x: (d.like(x),))
on("sort, argsort", lambda d, x: ({"dim": d.axis(x), "stable": True},))
on("quantile", lambda d, x: (0.3, d.axis(x)))
on("topk", lambda d, x: (d.size(1, min(x.shape[1], 100)),), Draw.rows)
on("bucketize", lambda d, x: (torch.linspace(-2, 2, d.size(4, 4000)),))
entry("searchsorted")(lambda d: ((x := d.rows().detach()).sort().values.contiguous(), d.like(x)))

# Moving elements.

on("flatten, squeeze", nothing)
on("t", nothing, Draw.rows)
on("unsqueeze, unbind", lambda d, x: (0,), Draw.image)
on("reshape", lambda d, x: ((x.shape[0], -1),))
on("unflatten", lambda d, x: (1, (1, -1)))
on("transpose, movedim", lambda d, x: (0, -1))
on("permute", lambda d, x: (d.rng.sample(range(x.ndim), x.ndim),))
on("broadcast_to", lambda d, x: ((2, *x.shape),))
on("select", lambda d, x: (d.axis(x), 0))
on("narrow", lambda d, x: (-1, 1, x.shape[-1] // 2))
on("chunk", lambda d, x: (3, d.axis(x)))
on("split", lambda d, x: (x.shape[1] // 2, 1))
on("diff", lambda d, x: (1, d.pick(1, -1)))
on("flip", lambda d, x: ([d.axis(x)],))
on("roll", lambda d, x: ((3, -2), (-2, -1)))
on("roll one", lambda d, x: (3, d.axis(x)))
on("rot90", lambda d, x: (1, (-2, -1)))
on("tile", lambda d, x: ((2, 1),))
on("repeat_interleave", lambda d, x: (2, d.axis(x)))
on(
    "pad",
    lambda d, x: ((1, 2, 2, 1), d.pick("constant", "reflect", "replicate", "circular")),
    Draw.image,
)
entry("cat, stack")(lambda d: ([x := d.any(), d.like(x)], d.axis(x)))
entry("stack long")(
    lambda d: ([d.floats(n) for n in [d.size(8, 512)] * d.size(4, min(d.elements / 64, 3000))],)
)
entry("pixel_shuffle")(lambda d: (d.image(channels=4 * d.size(1, 8)), 2))
entry("pixel_unshuffle")(lambda d: (d.floats(2, 4, *(2 * n for n in d.sizes(2, 32))), 2))
entry("unfold")(lambda d: (d.image(share=8), 3, {"padding": 1}))
on("masked_select", lambda d, x: (d.mask(x),))
on("gather", positions)
on("index_select", a_row_of_positions)
on("index_add", lambda d, x: (*a_row_of_positions(d, x), d.like(x)))
on("scatter_reduce", lambda d, x: (*positions(d, x), d.like(x), d.pick("amax", "mean")))
on("scatter", lambda d, x: (axis := d.axis(x), d.like(x).argsort(axis), d.like(x)))
on("scatter_add", lambda d, x: (*positions(d, x), d.like(x)))
on("index_put", lambda d, x: ((d.integers(len(x), len(x)),), d.like(x), True), Draw.rows)
entry("embedding")(lambda d: (d.integers(len(x := d.rows()), len(x)), x))
entry("one_hot")(lambda d: (d.integers(n := d.size(2, 100), *d.sizes(1, n)), n))


@entry("fold")
def fold(d):
    kernel, stride = d.pick((3, 1), (2, 2), (8, 8), (4, 2))
    batch, channels, *windows = d.image(share=kernel * kernel).shape
    size = [(n - 1) * stride + kernel for n in windows]
    return (
        d.floats(batch, channels * kernel**2, math.prod(windows)),
        size,
        kernel,
        {"stride": stride},
    )


# Products.


@entry("matmul, mm")
def product(d):
    rows, depth, columns = (d.sizes(2, 8)[0] for _ in range(3))
    return d.floats(rows, depth), d.floats(depth, columns)


@entry("bmm")
def batched_product(d):
    rows, depth, columns = (d.size(8, min(d.elements**0.4, 128)) for _ in range(3))
    (batch,) = d.sizes(1, rows * depth * 2)
    return d.floats(batch, rows, depth), d.floats(batch, depth, columns)


@entry("scaled_dot_product_attention")
def attention(d):
    shape = (d.size(1, 4), d.size(1, 8), d.sizes(2, 16)[0], d.pick(32, 64))
    return [d.floats(*shape) for _ in range(3)]


entry("linear")(lambda d: ((pair := product(d))[0], d.like(pair[1].T), d.floats(pair[1].shape[1])))
entry("dot")(lambda d: (x := d.floats(*d.sizes(1)), d.like(x)))
entry("outer")(lambda d: [*map(d.floats, d.sizes(2))])
on("matmul tiny", lambda d, x: (d.like(x),), Draw.matrices)
on("matmul vectors", lambda d, x: (d.floats(*x.shape[:2], 1),), Draw.matrices)
entry("matmul points")(
    lambda d: (d.floats(n := d.pick(2, 3, 4), n), d.floats(*d.sizes(1, n), n, 1))
)
on("matmul vector", lambda d, x: (d.floats(x.shape[1]),), Draw.rows)
entry("einsum")(lambda d: ("bij,bjk->bik", *batched_product(d)))
entry("einsum dots")(lambda d: ("nchw,nchw->nhw", x := d.image(), d.like(x)))
on("det, inverse, matrix_exp", nothing, Draw.matrices, share=4)
on("linalg.solve", lambda d, x: (d.floats(*x.shape[:2]),), Draw.matrices, share=4)
entry("cross")(lambda d: (x := d.floats(*d.sizes(1, 3), 3), d.like(x), -1))

# Losses and normalisation.

on("huber_loss, l1_loss, mse_loss, smooth_l1_loss", lambda d, x: (d.like(x).detach(),))
on(
    "binary_cross_entropy, binary_cross_entropy_with_logits",
    lambda d, x: (d.mask(x).float(),),
    low=0.1,
    high=0.9,
)
on("cross_entropy", lambda d, x: (d.integers(x.shape[1], len(x), *x.shape[2:]),))
on("nll_loss", lambda d, x: (d.integers(x.shape[1], len(x)),), Draw.rows)


def affine(d, x, axis=1):
    return d.floats(x.shape[axis]), d.floats(x.shape[axis])


on("batch_norm", lambda d, x: (None, None, *affine(d, x), True), Draw.image)
on("instance_norm", lambda d, x: (None, None, *affine(d, x)), Draw.image)
on("layer_norm", lambda d, x: (x.shape[-1:], *affine(d, x, -1)), Draw.rows)
entry("group_norm")(
    lambda d: (x := d.image(channels=(n := d.pick(2, 8, 32)) * d.size(1, 8)), n, *affine(d, x))
)

# Images.


def convolution(rank, is_transposed=False, kernel=None, **options):
    def draw(d):
        x, size = d.image(rank, share=4), kernel or d.pick(1, 3, 3, 5 if rank < 3 else 3)
        channels = [d.size(4, 64), x.shape[1]][:: -1 if is_transposed else 1]
        chosen = {"stride": d.pick(1, 1, 2), "padding": size // 2} | options
        return x, d.floats(*channels, *[size] * rank), chosen

    return draw


for rank in (1, 2, 3):
    image = {"make": Draw.image, "rank": rank}
    entry(f"conv{rank}d")(convolution(rank))
    entry(f"conv_transpose{rank}d")(convolution(rank, is_transposed=True))
    on(
        f"max_pool{rank}d, avg_pool{rank}d",
        lambda d, x: d.pick((2,), (3, 2, 1), (3, 1, 1)),
        **image,
    )
    on(
        f"adaptive_max_pool{rank}d, adaptive_avg_pool{rank}d",
        lambda d, x: (d.pick(1, 3, 7),),
        **image,
    )
    on(f"dropout{rank}d", nothing, **image)

entry("conv2d dilated")(convolution(2, kernel=3, stride=1, dilation=2))
on(
    "conv2d depthwise",
    lambda d, x: (d.floats(n := x.shape[1], 1, k := d.pick(3, 7), k), None, 1, k // 2, 1, n),
    Draw.image,
)
on(
    "conv2d patches",
    lambda d, x: (
        d.floats(d.size(32, 384), 3, k := d.pick(4, 8, 16 if min(x.shape[2:]) > 16 else 8), k),
        None,
        k,
    ),
    Draw.image,
    channels=3,
    share=2,
)
on("max_pool2d large", lambda d, x: (d.size(6, min(x.shape[2:])),), Draw.image)
on("max_pool2d wide", lambda d, x: (k := d.pick(5, 9, 13), 1, k // 2), Draw.image, share=8)
on(
    "interpolate",
    lambda d, x: (None, d.pick(0.5, 1.5, 2), d.pick("nearest", "bilinear", "bicubic")),
    Draw.image,
    share=2,
)
entry("affine_grid")(
    lambda d: (d.floats(n := d.size(1, 8), 2, 3), (n, 1, *d.sizes(2, 2 * n, 2)), False)
)


@entry("grid_sample")
def grid_sample(d):
    x = d.image(rank := d.pick(2, 3), share=4)
    grid = torch.rand(len(x), *x.shape[2:], rank) * 2 - 1
    return x, grid.requires_grad_(), {"align_corners": False}


on("warp", lambda d, x: (d.floats(len(x), 2, *x.shape[2:]),), Draw.image, share=4)
