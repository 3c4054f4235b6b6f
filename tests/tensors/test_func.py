"""`pb.func`, against `torch.func` and against loops."""

import numpy as np
import pytest
import torch

import pullback as pb
import table
from cases import CASES
from pullback import func
from pullback.autodiff import dispatch
from pullback.autodiff.trees import leaves, map_leaves


def close(ours, theirs, tolerance=1e-5):
    for found, expected in zip(leaves(ours), leaves(theirs), strict=True):
        table.assert_close(found.numpy(), expected.detach().numpy(), tolerance)


def both(program, *shapes, device="cpu", wrap=lambda f: f):
    """Compares `program(m, *inputs)` between the libraries."""
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(-1, 1, shape), np.float32) for shape in shapes]
    ours = wrap(lambda *xs: program(pb, *xs))(*(pb.tensor(x, device=device) for x in arrays))
    theirs = program(torch, *map(torch.tensor, arrays))
    close(ours, theirs)
    assert map_leaves(lambda x: x.requires_grad, ours) == map_leaves(
        lambda x: x.requires_grad, theirs
    )


def check_row(row, device):
    """Some inputs differ between two examples. Values and gradients must be those of a loop."""
    dtype = next(dtype for dtype in row.dtypes if dtype is not pb.float64 or device == "cpu")
    inputs = table.make_inputs(row, dtype, device)
    rng = np.random.default_rng([*row.name.encode()])
    is_mapped = [at == rng.integers(len(inputs)) or rng.random() < 0.4 for at in range(len(inputs))]
    if not any(is_mapped) or row.name.startswith(("assign", "batch_norm", "instance_norm")):
        is_mapped = [True] * len(inputs)  # What is written to cannot be shared.
    others = [
        x * 0.9 if x.requires_grad and own else x for x, own in zip(inputs, is_mapped, strict=True)
    ]

    def run(*xs):
        xs = [x.detach().requires_grad_(y.requires_grad) for x, y in zip(xs, inputs, strict=True)]
        outputs = table.as_list(row.function(pb, *xs))
        roots, moving = ([x for x in group if x.requires_grad] for group in (outputs, xs))
        seeds = [(y.detach() * 2).cos() for y in roots]
        return outputs + leaves(pb.grad(roots, moving, seeds, allow_unused=True) if roots else ())

    stacked = [
        pb.stack([x, y], -1) if own else x
        for x, y, own in zip(inputs, others, is_mapped, strict=True)
    ]
    found = func.vmap(run, tuple(-1 if own else None for own in is_mapped))(*stacked)
    expected = [pb.stack(pair) for pair in zip(run(*inputs), run(*others), strict=True)]
    close(found, expected, 4 * table.TOLERANCE.get(dtype, 1e-5))


ROWS = [row for row in CASES if row.inputs]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_vmap_of_each_row_of_the_table(row):
    check_row(row, "cpu")


def model(m, w, x):
    return (m.tanh(x @ w["a"]) * w["b"]).square().sum()


def per_example(m, a, b, x):
    gradient = m.func.grad(lambda w, x: model(m, w, x))
    return m.func.vmap(gradient, (None, 0))({"a": a, "b": b}, x)


def nested_maps(m, a, b, x):
    inner = m.func.vmap(
        lambda p, q: {"dot": p @ q, "same": (b, q[0])}, (1, None), {"dot": -1, "same": 0}
    )
    return m.func.vmap(inner, (None, 0), 0, chunk_size=2)(a, x)


def pair(m, p, q):
    return m.sin(p).sum(0) * q, {"norm": (p * q).norm()}


def through_the_map(m, a, b, x):
    loss = m.func.grad_and_value(lambda a: m.func.vmap(lambda y: (y @ a).cumsum(0).amax())(x).sum())
    return loss(a), m.func.jvp(m.func.vmap(lambda y: y.sort().values.exp()), (x,), (x * x,))


def outer_tape(m, a, b, x):
    a = a.clone().requires_grad_()
    forces = m.func.vmap(m.func.grad(lambda y: model(m, {"a": a, "b": b}, y)))(x)
    return forces, m.autograd.grad(forces.square().sum(), a)


def with_aux(m, a, b, x):
    def f(p):
        return p.sin() * b, p.cos()

    out, pull, aux = m.func.vjp(f, b, has_aux=True)
    jacobians = m.func.jacrev(f, has_aux=True)(b), m.func.jacfwd(f, has_aux=True)(b)
    return out, aux, pull(b), pull(out), jacobians, m.func.jvp(f, (b,), (b,), has_aux=True)


def writes(m, a, b, x):
    def change(y):
        y[0] += 1
        out = y * 2
        out[1:] = b[:2]
        return out

    x = x.clone()
    return m.func.vmap(change)(x), x


PROGRAMS = [
    per_example,
    nested_maps,
    through_the_map,
    outer_tape,
    with_aux,
    writes,
    lambda m, a, b, x: m.func.jacrev(lambda p, q: pair(m, p, q), (0, 1))(a, b),
    lambda m, a, b, x: m.func.jacfwd(lambda p, q: pair(m, p, q), (1, 0))(a, b),
    lambda m, a, b, x: m.func.vmap(m.func.hessian(lambda y: model(m, {"a": a, "b": b}, y)))(x),
    lambda m, a, b, x: m.func.grad(m.func.grad(m.func.grad(m.sin)))(b[0]),
]


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_transforms_match_pytorch(program, wrap, device):
    if wrap is pb.jit and program is outer_tape:
        program = lambda *args: map_leaves(lambda x: x.detach(), outer_tape(*args))  # noqa: E731
    both(program, (3, 4), (4,), (5, 3), device=device, wrap=wrap)


def test_a_0d_example_promotes_as_a_0d_tensor():
    x, scales = pb.ones(3).half(), pb.tensor([0.5, 2.0]).double()
    assert func.vmap(lambda s: x * s)(scales).dtype is pb.float16
    assert func.vmap(lambda s: s * scales[0])(x).dtype is pb.float64


def test_no_examples():
    assert func.vmap(lambda x: pb.conv1d(x, pb.ones(2, 1, 3)))(pb.ones(0, 1, 1, 5)).shape == (
        0,
        1,
        2,
        3,
    )


def test_an_op_without_a_rule_runs_for_each_example(monkeypatch):
    x = pb.rand(3, 4, 5).requires_grad_()
    monkeypatch.setattr(pb.ir.CumulativeSum, "batched", None)
    out = func.vmap(lambda y: dispatch.apply(pb.ir.CumulativeSum(1), y))(x)
    close([out, pb.grad(out, x, out)], [x.cumsum(2), pb.grad(x.cumsum(2), x, out)])


def test_randomness():
    def draw(x):
        return x + pb.rand(4)

    x = pb.zeros(3, 4)
    assert len({*func.vmap(draw, randomness="different")(x).flatten().tolist()}) == 12
    assert len({*func.vmap(draw, randomness="same")(x).flatten().tolist()}) == 4
    jacobian, out = func.jacrev(
        lambda y: (pb.checkpoint(lambda z: z * pb.rand(4), y),) * 2, has_aux=True
    )(pb.ones(4))
    assert jacobian.sum(1).equal(out)
    with pytest.raises(pb.PullbackError, match="randomness"):
        func.vmap(lambda y: pb.dropout(y))(x)


def test_gradients_of_a_module_for_each_example():
    net = pb.nn.Sequential(
        pb.nn.Conv2d(2, 4, 3), pb.nn.GroupNorm(2, 4), pb.nn.Flatten(), pb.nn.Linear(16, 3)
    )
    own, x, y = dict(net.named_parameters()), pb.rand(3, 2, 4, 4), pb.tensor([2, 0, 1])

    def loss(weights, x, y):
        return pb.cross_entropy(func.functional_call(net, weights, x[None]), y[None])

    found = func.vmap(func.grad(loss), (None, 0, 0))(own, x, y)
    assert all(a is b for a, b in zip(own.values(), net.parameters(), strict=True))
    for at in range(3):
        expected = pb.grad(pb.cross_entropy(net(x[at : at + 1]), y[at : at + 1]), [*own.values()])
        close([g[at] for g in found.values()], expected, 1e-4)


def test_what_vmap_cannot_do_raises_and_changes_nothing():
    x, shared, kept = pb.rand(3, 2, 4), pb.zeros(2, 4), []
    weight, norm = pb.ones(4, requires_grad=True), pb.nn.BatchNorm1d(4)
    for mistake in (
        lambda y: y * y[0, 0].item(),
        lambda y: y[y > 0.5],
        lambda y: shared.add_(y),
        lambda y: (y * weight).sum().backward(),
        norm,
    ):
        with pytest.raises(pb.PullbackError, match="vmap"):
            func.vmap(mistake)(x)
    assert not shared.any()
    assert not norm.running_mean.any()
    assert weight.grad is None
    func.vmap(lambda y: kept.append(y) or y)(x)
    assert "mapped" in repr(kept[0])
    for mistake in (
        lambda: kept[0] + 1,
        lambda: func.vmap(pb.add)(x, shared),
        lambda: func.vmap(pb.add, (0,))(x, x),
        lambda: func.vmap(pb.add)(x, 1.0),
        lambda: func.vmap(pb.sin, 3)(x),
        lambda: func.vmap(pb.sin, 0, None)(x),
    ):
        with pytest.raises(pb.PullbackError, match=r"^vmap"):
            mistake()
