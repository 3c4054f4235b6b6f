"""`pb.autograd.Function`, against PyTorch's; and ops that have no derivatives."""

import functools

import numpy as np
import pytest
import torch

import pullback as pb
import table
from pullback.autodiff import dispatch
from pullback.autodiff.trees import leaves
from pullback.ops.elementwise import Elementwise


@functools.cache
def swish(m):
    """Its derivatives are half as large again as the true ones, so that those cannot pass."""

    class Swish(m.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, weight, shift=0.0):
            gate = (x * weight + shift).sigmoid()
            return x * gate, gate, x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:2], output[1])
            ctx.save_for_forward(*inputs[:2], output[1])
            ctx.mark_non_differentiable(output[2])

        @staticmethod
        def backward(ctx, by_out, by_gate, _):
            x, weight, gate = ctx.saved_tensors
            inner = 1.5 * (by_out * x + by_gate) * gate * (1 - gate)
            return 1.5 * by_out * gate + inner * weight, inner * x, None

        @staticmethod
        def jvp(ctx, dx, dweight, _):
            x, weight, gate = ctx.saved_tensors
            dgate = 1.5 * (dx * weight + x * dweight) * gate * (1 - gate)
            return 1.5 * dx * gate + x * dgate, dgate, None

    return lambda x, weight: Swish.apply(x, weight)[0]


def second_order(m, f, x, weight):
    first = m.autograd.grad(f(x, weight).square().sum(), (x, weight), create_graph=True)
    return first, m.autograd.grad(sum(g.sin().sum() for g in first), (x, weight))


def backward_through_vmap(m, f, x, weight):
    return second_order(m, m.func.vmap(m.func.vmap(f), (0, None)), x, weight)


def vmap_of_grad(m, f, x, weight):
    return m.func.vmap(m.func.grad(lambda *xs: f(*xs).sum(), (0, 1)), (0, None))(x, weight)


def forward_mode(m, f, x, weight):
    hessian = m.func.hessian(lambda w: f(x, w).square().sum())(weight)
    return hessian, m.func.jvp(m.func.vmap(lambda y: f(y, weight)), (x,), (x.cos(),))


def checkpointed(m, f, x, weight):
    def twice(x, weight):
        return f(f(x.sin(), weight).exp(), weight)

    return second_order(m, functools.partial(pb.checkpoint, twice) if m is pb else twice, x, weight)


@pytest.mark.parametrize("compiled", ["nothing", "function", "program"])
@pytest.mark.parametrize(
    "program", [second_order, backward_through_vmap, vmap_of_grad, forward_mode, checkpointed]
)
def test_matches_pytorch(program, compiled):
    arrays = [np.random.default_rng(0).uniform(-1, 1, shape) for shape in ((3, 4), (4,))]
    f = pb.jit(swish(pb)) if compiled == "function" else swish(pb)
    run = functools.partial(program, pb, f)
    ours = (pb.jit(run) if compiled == "program" else run)(
        *(pb.tensor(x, requires_grad=True) for x in arrays)
    )
    theirs = program(torch, swish(torch), *(torch.tensor(x, requires_grad=True) for x in arrays))
    for found, expected in zip(leaves(ours), leaves(theirs), strict=True):
        table.assert_close(found.numpy(), expected.detach().numpy(), 1e-12)


class Rounded(pb.autograd.Function):
    """Passes the gradient where the input is small. It keeps a tensor as a plain attribute."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.masks, ctx.factor = [x.abs() < limit], 2.0
        assert ctx.needs_input_grad == (x.requires_grad, False)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(ctx.factor) * ctx.masks[0], None


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_attributes_of_the_context(wrap, device):
    f = wrap(lambda x: Rounded.apply(x, 1.0) + x)
    for values, expected in (([0.4, 1.6], [3, 1]), ([-3.0, 0.1], [1, 3])):
        x = pb.tensor(values, device=device, requires_grad=True)
        f(x).sum().backward()
        assert x.grad.tolist() == expected


def test_an_input_that_is_changed_in_place_and_one_that_is_returned():
    class Doubled(pb.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.mark_dirty(x)
            ctx.set_materialize_grads(False)
            return x.copy_(pb.tensor(x.numpy() * 2)), y

        @staticmethod
        def backward(ctx, by_x, by_y):
            return (by_x * 5, None) if by_y is None else (None, -by_y)

    x, y = pb.ones(2, requires_grad=True), pb.ones(2, requires_grad=True)
    changed = x * 3
    first, second = Doubled.apply(changed, y)
    assert first is changed
    assert (changed.tolist(), y.is_leaf) == ([6, 6], True)
    assert pb.grad(changed.sum(), x, retain_graph=True)[0].tolist() == [15, 15]
    assert pb.grad(second.sum(), y)[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda g: g, "must return 2 values"),
        (lambda g: (g, g), "must be None"),
        (lambda g: (g[:2], None), "returned shape"),
        (lambda g: (g.numpy(), None), "expects a pullback tensor"),
    ],
)
def test_a_backward_that_does_not_fit_raises(returned, message):
    class Wrong(Rounded):
        @staticmethod
        def backward(ctx, grad):
            return returned(grad)

    with pytest.raises(pb.PullbackError, match=f"^Wrong.backward: .*{message}"):
        Wrong.apply(pb.ones(3, requires_grad=True), 1.0).sum().backward()


def test_a_missing_derivative_is_never_taken_for_zero():
    class Cube(Elementwise, frozen=True):
        def formula(self, x):
            return x * x * x

    def cube(x):
        return dispatch.apply(Cube(), x) + x

    x = pb.tensor([2.0], requires_grad=True)
    assert cube(x).item() == 10
    for mistake in (
        lambda: cube(x).backward(),
        lambda: pb.jit(cube)(x).backward(),
        lambda: pb.jvp(cube, (x,), (x,)),
    ):
        with pytest.raises(pb.PullbackError, match=r"^Cube: has no rule"):
            mistake()
    with pytest.raises(pb.PullbackError, match="must define jvp"):
        pb.jvp(lambda y: Rounded.apply(y, 1.0), (x,), (x,))
    with pytest.raises(pb.PullbackError, match="cannot hold the derivatives of Rounded"):
        pb.trace(lambda y: Rounded.apply(y, 1.0), x)


def test_forward_may_record_a_tape_for_backward_to_walk():
    class Inner(pb.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with pb.enable_grad():
                ctx.x = x.detach().requires_grad_()
                ctx.y = ctx.x.square()
            return ctx.y.detach()

        @staticmethod
        def backward(ctx, grad):
            ctx.y.backward(grad)
            return ctx.x.grad

    x = pb.tensor([3.0], requires_grad=True)
    assert pb.grad(Inner.apply(x), x)[0].item() == 6
    with pytest.raises(pb.PullbackError, match="positional"):
        Inner.apply(x=x)
