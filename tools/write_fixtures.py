"""Adds a file to tests/fixtures, which every later version must open. See docs/graph-format.md.

    python tools/write_fixtures.py ops 0.2          # A graph of all that no fixture holds yet.
    python tools/write_fixtures.py step 0.2         # A forward and backward pass, with constants.
    python tools/write_fixtures.py checkpoint 0.2

Beside each goes an .npz of what to expect, from PyTorch in float64. Only random numbers are
pullback's own.
"""

import argparse
import contextlib
import functools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

import pullback as pb
import stored
import table
from cases import CASES
from cases.regions import nms
from pullback.autodiff.dispatch import apply
from table import In, as_list, case

STEPS_BEFORE, STEPS_AFTER = 3, 3


def in_float64(x):
    """A tensor of pullback's as one of PyTorch's."""
    values = x.double().numpy() if x.is_floating_point() else x.numpy()
    return torch.tensor(values, requires_grad=x.requires_grad)


def as_stored(x):
    values = x.detach().numpy()
    return values.astype(np.float32) if x.is_floating_point() else values


# Rows for what the table of ops does not reach.


def optimiser_row(name, **options):
    def step_twice(m, start, grad):
        parameter = start.detach().clone().requires_grad_()
        optimiser = getattr(pb.optim if m is pb else torch.optim, name)([parameter], 0.1, **options)
        for factor in (1.0, -0.3):
            parameter.grad = grad * factor
            optimiser.step()
        return parameter.detach()

    return case(f"{name} {options}", step_twice, In((4,), constant=True), In((4,), constant=True))


def random_row():
    def draw(m):
        pb.manual_seed(1)
        return pb.rand(4), pb.randn(4), pb.randint(1000, (4,))

    return case("random", draw, reference=lambda: [*map(in_float64, draw(pb))])


def order_row():
    def draw(m):
        return apply(pb.ir.Random((2, 9), "order", pb.int64), pb.tensor(1))

    return case("order", draw, reference=lambda: in_float64(draw(pb)))


def other_rows():
    boxes = In((6, 4), values=lambda rng, _: rng.random((6, 4)) + np.arange(4) // 2, constant=True)

    def kept_then_minus_ones(boxes, scores):
        kept = nms(boxes, scores, 0.4)
        return F.pad(kept, (0, len(boxes) - len(kept)), value=-1)

    def constants(m):
        return [pb.tensor(values).float() for values in stored.samples().values()]

    def through(name, function, reference, *inputs):
        return case(name, lambda _, *xs: function(*xs), *inputs, reference=reference)

    def certain_draw(m):
        m.manual_seed(1)
        return m.multinomial(m.eye(3), 1)

    def twice_sine(x):
        return x.sin().sin()

    def sample(m, image, grid):
        return m.grid_sample(image, grid, align_corners=False)

    def mixed(a, b):
        return apply(pb.ir.MixedMatmul(pb.bfloat16, pb.float32), a, b)

    def biased(a, b, bias):
        return apply(pb.ir.BiasedMatmul(), a, b, bias)

    def backwards(x):
        return apply(pb.ir.CumulativeProduct(0, reverse=True), x)

    def places(x):
        return apply(pb.ir.TruePlaces(2), x > x.median())

    def spoil(rng, shape):
        return np.where(rng.random(shape) < 0.3, np.nan, rng.uniform(-1, 1, shape))

    def at_the_edge(image, grid):
        return F.grid_sample(image, grid.nan_to_num(-2.0), "bilinear", "border", False)

    def unmarked(image, boxes):
        """Its four samples lie on pixels."""
        return image[..., 1::2, 1::2]

    mark = pb.ir.RoiAlign((2, 2), 1.0, 1, False, bad_reads_nan=True)
    region = In((1, 5), values=lambda *_: np.array([[0.0, 0, 0, 4, 4]]), constant=True)
    keep = pb.ir.GridSample("linear", "border", propagate_nan=False)
    spoilt = (1, 1, 3, 3), In((1, 2, 3, 2), values=spoil)
    suppress, crop = pb.ir.Nms(0.4), pb.ir.PadBackward((1,), (2,), "constant")
    return [
        optimiser_row("SGD", weight_decay=0.1),
        optimiser_row("SGD", maximize=True),
        optimiser_row("SGD", momentum=0.9, dampening=0.2),
        optimiser_row("SGD", momentum=0.9, nesterov=True, maximize=True),
        optimiser_row("Adam", weight_decay=0.1),
        optimiser_row("AdamW", amsgrad=True, maximize=True),
        random_row(),
        order_row(),
        through("true places", places, lambda x: (x > x.median()).nonzero()[:2, 0].int(), (7,)),
        case("certain draw", certain_draw),
        case("constants", constants, reference=lambda: [*map(in_float64, constants(pb))]),
        case("ranges", lambda m: [m.arange(2, 11, 3), m.linspace(-1, 2, 5)]),
        case("wrap", lambda m, x: m.pad(x, (2, 1), "circular"), (1, 2, 4)),
        case("fixed grid", sample, (1, 1, 3, 3), In((1, 2, 2, 2), -1, 1, constant=True)),
        through("checkpoint", functools.partial(pb.checkpoint, twice_sine), twice_sine, (4,)),
        through("nms", functools.partial(apply, suppress), kept_then_minus_ones, boxes, (6,)),
        through("mixed product", mixed, torch.matmul, (2, 3), (3, 2)),
        through("biased product", biased, lambda a, b, bias: a @ b + bias, (2, 3), (3, 2), (2,)),
        through("products backwards", backwards, lambda x: x.flip(0).cumprod(0).flip(0), (4,)),
        through("NaN grid", functools.partial(apply, keep), at_the_edge, *spoilt),
        through("marked regions", functools.partial(apply, mark), unmarked, (1, 1, 4, 4), region),
        through("crop", functools.partial(apply, crop), lambda x: x[1:-2], (6,)),
    ]


def with_derivatives(grad, outputs, inputs, order):
    """The outputs, and then `order` times the gradients of a function of the last results."""
    results = latest = as_list(outputs)
    leaves = [x for x in inputs if x.requires_grad]
    for _ in range(order):
        if roots := [y for y in latest if y.requires_grad]:
            seeds = [(y * y + 1).sqrt() for y in roots]  # With y itself, those of a norm cancel.
            latest = list(grad(roots, leaves, seeds, create_graph=True, materialize_grads=True))
            results = results + latest
    return results


def shrunk(row):
    """The row on the smallest inputs that both it and its reference can take."""
    for most in (5, 7, 16):
        inputs = [replace(x, shape=tuple(min(n, most) for n in x.shape)) for x in row.inputs]
        small = replace(row, inputs=tuple(inputs))
        with contextlib.suppress(Exception):
            table.check(small, small.dtypes[0], "cpu", higher=False)
            return small
    return row


class Part:
    """A row on its own inputs, which become constants, with derivatives up to `order`."""

    def __init__(self, row, order):
        self.row, self.order = row, order
        self.inputs = table.make_inputs(row, row.dtypes[0], "cpu")
        program, results = pb.trace(self.run), [y.numpy() for y in self.run()]
        self.features = stored.features(program)
        self.cost = sum(y.nbytes for y in results) + sum(map(len, program.constants.values()))
        self.cost += 80 * len(program.nodes)
        if not all(y.any() and np.isfinite(y).all() for y in results):
            self.cost += 10**6  # Zeros and NaN say little of what an op means.

    def run(self):
        outputs = self.row.function(pb, *self.inputs)
        return with_derivatives(pb.grad, outputs, self.inputs, self.order)

    def expected(self):
        inputs = [*map(in_float64, self.inputs)]
        outputs = table.reference(self.row, *inputs)
        results = with_derivatives(torch.autograd.grad, outputs, inputs, self.order)
        return {f"{self.row.name} {self.order}.{at}": as_stored(y) for at, y in enumerate(results)}


def cheapest_cover(parts, missing):
    chosen = []
    while useful := [part for part in parts if part.features & missing]:
        chosen.append(min(useful, key=lambda part: part.cost / len(part.features & missing)))
        missing = missing - chosen[-1].features
    if missing:
        sys.exit(
            f"add rows to tests/support/cases, or to other_rows, for: {', '.join(sorted(missing))}"
        )
    return chosen


def write_ops(path):
    if not (missing := stored.missing_features()):
        sys.exit("the fixtures already hold every op")
    rows = [row for row in CASES + other_rows() if row.dtypes[0] not in (pb.float16, pb.bfloat16)]
    parts = [Part(row, order) for row in map(shrunk, rows) for order in range(2 + row.second_order)]
    chosen = cheapest_cover(parts, missing)
    expected = {name: values for part in chosen for name, values in part.expected().items()}
    pb.trace(lambda: [y for part in chosen for y in part.run()]).save(path)
    return expected


def write_step(path):
    def step(functions, grad, weight, bias, head, target, image, grid):
        features = functions.silu(functions.conv2d(image, weight, bias, 2, 1))
        sampled = functions.grid_sample(features, grid, align_corners=False)
        loss = functions.mse_loss((sampled.flatten(1) @ head).tanh(), target)
        return loss, *grad(loss, [weight, bias, head, image, grid])

    rng = np.random.default_rng(0)
    shapes = [(4, 3, 3, 3), (4,), (24, 2), (2, 2), (2, 3, 7, 6), (2, 2, 3, 2)]
    tensors = [pb.tensor(rng.uniform(-1, 1, x), dtype=pb.float32).requires_grad_() for x in shapes]
    *constants, image, grid = tensors
    pb.trace(functools.partial(step, pb, pb.grad, *constants), image, grid).save(path)
    results = step(F, torch.autograd.grad, *map(in_float64, tensors))
    names = ["loss", *(f"{name} gradient" for name in ("weight", "bias", "head", "image", "grid"))]
    expected = dict(zip(names, map(as_stored, results), strict=True))
    return {"input image": image.numpy(), "input grid": grid.numpy()} | expected


def write_checkpoint(path):
    """PyTorch trains from the same first weights, on the same batches, and never stops."""
    pb.manual_seed(0)
    ours, theirs = stored.trainings(pb), stored.trainings(torch)
    for name, run in theirs.items():
        first = ours[name]["model"].state_dict()
        run["model"].double().load_state_dict({key: in_float64(x) for key, x in first.items()})
    pb.manual_seed(1)
    stored.train(theirs, STEPS_BEFORE + STEPS_AFTER, in_float64)
    pb.manual_seed(1)
    stored.train(ours, STEPS_BEFORE)
    state = {
        "runs": {name: {k: x.state_dict() for k, x in run.items()} for name, run in ours.items()},
        "rng": pb.get_rng_state(),
        "steps left": STEPS_AFTER,
        "samples": {name: pb.tensor(values) for name, values in stored.samples().items()},
        "plain": stored.PLAIN,
    }
    pb.save(state, path)
    return stored.weights(theirs)


WRITERS = {
    "ops": (write_ops, ".graph"),
    "step": (write_step, ".graph"),
    "checkpoint": (write_checkpoint, ".safetensors"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=WRITERS)
    parser.add_argument("version", help="the first version of pullback that can read it")
    arguments = parser.parse_args()
    write, suffix = WRITERS[arguments.kind]
    path = stored.FOLDER / f"{arguments.kind}-{arguments.version}{suffix}"
    for taken in filter(Path.exists, (path, path.with_suffix(".npz"))):
        sys.exit(f"{taken} exists, and a fixture is never written again; give another version")
    np.savez_compressed(path.with_suffix(".npz"), **write(path))


if __name__ == "__main__":
    main()
