"""`pullback.torch.wrap`, against the same function in PyTorch."""

import functools
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pullback as pb
import pullback.torch as pbt
from bridged import assert_identical, draw, needs_cuda, on_each_device, with_gradients
from pullback.errors import AutodiffError, DeviceError, DTypeError
from pullback.torch import saving
from pullback.torch.execution import Launcher


def layer(x, weight, gain=2.0):
    """The same source serves both libraries."""
    return ((x * gain).sin() @ weight).tanh() * x[:, :1]


def loss(x, weight):
    return ((x @ weight).tanh() @ (weight.T @ weight)).softmax(1).square().mean()


SHAPES = (12, 2), (2, 3)
each_function = pytest.mark.parametrize("function", [layer, loss])
WRAPPED = {function: pbt.wrap(function) for function in (layer, loss)}


def saved_by(function, *inputs):
    """The shapes that a call saves, besides its inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        node = function(*inputs).grad_fn
    stashed = [x.layout for x in node.stasher.stashed] if node.stasher else []
    others = [x for x in saved if x.dtype is not torch.uint8 and not any(x is y for y in inputs)]
    return [tuple(x.shape) for x in (*stashed, *others)]


@on_each_device
@each_function
def test_values_and_gradients_for_each_subset_of_the_inputs(function, place):
    for needs in ((True, True), (True, False), (False, True)):
        inputs = [
            x.requires_grad_(n) for x, n in zip(draw(*SHAPES, place=place), needs, strict=True)
        ]
        assert_close(with_gradients(WRAPPED[function], *inputs), with_gradients(function, *inputs))


@on_each_device
@each_function
def test_gradcheck_to_second_order_in_both_modes(function, place):
    inputs, checks = draw(*SHAPES, place=place), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(WRAPPED[function], inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(
        WRAPPED[function], inputs, check_fwd_over_rev=True, **checks
    )


@on_each_device
def test_torch_func_in_every_nesting(place):
    def curve(x):
        return (x.sin() * x.flip(0)).sum()

    (x,), func = draw((2,), place=place), torch.func
    wrapped, x = pbt.wrap(curve), x.detach()
    for outer in (func.jacrev, func.jacfwd):
        for inner in (func.jacrev, func.jacfwd):
            assert_close(outer(inner(wrapped))(x), func.hessian(curve)(x))
    third = [func.jacrev(func.jacrev(func.grad(f)))(x) for f in (wrapped, curve)]
    assert_close(*third)


def test_vmap_of_some_inputs_along_any_axis():
    inputs = draw((12, 3, 2), (2, 3))
    mapped = [torch.vmap(f, (1, None)) for f in (WRAPPED[layer], layer)]
    assert_close(*[with_gradients(f, *inputs) for f in mapped])


@on_each_device
@each_function
def test_under_torch_compile(function, place):
    def model(x, weight):
        return WRAPPED[function](x.cos(), weight) + 1

    backend = "inductor" if place == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (12, 5):
        inputs = draw((rows, 2), (2, 3), place=place)
        assert_close(with_gradients(compiled, *inputs), with_gradients(model, *inputs))


@on_each_device
def test_follows_autocast(place):
    inputs = draw(*SHAPES, place=place, dtype=torch.float32)
    wrapped = pbt.wrap(lambda x, weight: x @ weight)
    for dtype in (torch.bfloat16, None, torch.float16):
        with torch.autocast(place, dtype, enabled=dtype is not None):
            expected = with_gradients(torch.matmul, *inputs)
            assert_close(with_gradients(wrapped, *inputs), expected, rtol=0.02, atol=0.02)


def test_arguments_and_results_nest_and_options_select_a_trace():
    def function(pair, *, by):
        return {"sum": pair[0] + pair[1]["x"] * by, "others": (pair[0] > 0, None, "text")}

    a, b = torch.arange(3), torch.ones(3, dtype=torch.int64)
    wrapped = pbt.wrap(function)
    for by in (1, 1.0, 2):
        found, expected = (f([a, {"x": b}], by=by) for f in (wrapped, function))
        assert_identical(found["sum"], expected["sum"])
        assert_identical(found["others"][0], a > 0)
        assert found["others"][1:] == (None, "text")
    assert pbt.wrap(lambda x, dtype: x.to(dtype))(a, torch.float16).dtype is torch.float16


def test_results_have_memory_of_their_own_and_pytorchs_strides():
    def function(x):
        y = x * 2
        return x, y, y, y[:, 1:], y.transpose(0, 1), x[:1].expand(2, -1, -1, -1)

    x = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    found, expected = pbt.wrap(function)(x), function(x)
    assert_identical(found, expected)
    assert len({each.untyped_storage().data_ptr() for each in (x, *found)}) == 7
    assert [found[at].stride() for at in (0, 1, 4)] == [expected[at].stride() for at in (0, 1, 4)]
    x.requires_grad_()
    assert with_gradients(pbt.wrap(pb.sin), x)[1].stride() == x.stride()


def test_unused_inputs_and_results_get_no_gradient():
    a, b, c = draw((3,), (3,), (3,))
    first, second, constant = pbt.wrap(lambda a, b, c: (a.exp() * b, c.sqrt(), b.detach()))(a, b, c)
    assert second.requires_grad
    assert not constant.requires_grad
    first.sum().backward()
    assert_close([a.grad, b.grad], [a.exp() * b, a.exp()])
    assert c.grad is None


def test_a_formula_saves_nothing_and_a_product_only_what_is_dear():
    x, weight = draw(*SHAPES)
    assert saved_by(pbt.wrap(lambda x: (x.exp() + 1).log().tanh() * x), x) == []
    assert saved_by(pbt.wrap(lambda x, w: (x @ w).exp().sin().tanh()), x, weight) == [(12, 3)]


def test_what_a_product_reads_is_saved_and_samples_of_small_planes_are_not():
    x, weight, *planes, at = draw(*SHAPES, (8, 2, 2), (8, 2, 2), (20, 3))
    assert saved_by(pbt.wrap(lambda x, w: x.sin() @ w), x, weight) == [(12, 2)]
    assert (
        saved_by(lambda a, b, at: pbt.sample_planes([a, b], at, [(0, 1), (1, 2)]), *planes, at)
        == []
    )


def test_a_value_that_is_computed_twice_is_saved_once():
    def function(x, weight):
        return x.sin() @ weight + (x.sin() @ weight.exp())

    inputs = draw(*SHAPES)
    assert_close(with_gradients(pbt.wrap(function), *inputs), with_gradients(function, *inputs))
    assert saved_by(pbt.wrap(function), *inputs).count((12, 2)) == 1


def layers(x, weight):
    for _ in range(8):
        x = (x @ weight).sin()
    return x


@on_each_device
def test_only_the_last_backward_pass_writes_over_what_was_saved(place):
    inputs, saved = draw((40, 5), (5, 5), place=place), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = pbt.wrap(layers)(*inputs)
    stash, dout = saved[0].clone(), torch.randn_like(out)
    kept = torch.autograd.grad(out, inputs, dout, retain_graph=True)
    assert torch.equal(stash, saved[0])
    assert_identical(torch.autograd.grad(out, inputs, dout), kept)
    assert not torch.equal(stash, saved[0])
    assert_close(kept, torch.autograd.grad(layers(*inputs), inputs, dout))


def test_a_backward_pass_that_fails_cannot_be_tried_again_on_spoilt_values(monkeypatch):
    def interrupted(*_):
        raise MemoryError

    out = pbt.wrap(layers)(*draw((40, 5), (5, 5))).sum()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Launcher, "run", interrupted), out.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_a_large_function_saves_less_than_the_tape_would(monkeypatch):
    inputs = draw((40, 5), (5, 5))
    usual, expected = saved_by(pbt.wrap(layers), *inputs), with_gradients(pbt.wrap(layers), *inputs)
    monkeypatch.setattr(saving, "_MANY_BYTES", 0)
    assert len(saved_by(pbt.wrap(layers), *inputs)) == len(usual) - 2
    assert_identical(with_gradients(pbt.wrap(layers), *inputs), expected)


def test_a_loss_saves_its_gradient_unless_a_scaler_could_matter():
    x, y = draw((1, 2, 26, 26), (1, 2, 26, 26), dtype=torch.float32)
    assert saved_by(pbt.ssim, x, y.detach()) == [x.shape]
    x, y = (each.detach().abs().half() for each in (x, y))
    tiny = pbt.wrap(lambda x, y: pb.ssim(x, y).float() * 2**-24)(x.requires_grad_(), y)
    assert_close(torch.autograd.grad(tiny * 2**24, x), torch.autograd.grad(pbt.ssim(x, y), x))


def test_a_result_that_no_gradient_reads_may_be_written():
    def function(x, weight):
        y = (x @ weight) * 2
        return y, (y + 1).exp()

    grads = []
    for f in (pbt.wrap(function), function):
        y, z = f(*(inputs := draw(*SHAPES)))
        grads.append(torch.autograd.grad((y.relu_() * z).sum(), inputs))
    assert_close(*grads)


def test_a_gradient_inside_the_function():
    def eikonal(points, weight):
        (slope,) = pb.grad((points @ weight).tanh().sum(), points, create_graph=True)
        return slope.square().sum(1)

    def expected(points, weight):
        slope = torch.func.grad(lambda points: (points @ weight).tanh().sum())(points)
        return slope.square().sum(1)

    inputs = draw(*SHAPES)
    assert_close(with_gradients(pbt.wrap(eikonal), *inputs), with_gradients(expected, *inputs))


@on_each_device
def test_random_numbers_follow_pytorchs_seed_in_every_pass(place):
    (x,) = draw((200,), place=place)
    noisy = pbt.wrap(lambda x: pb.dropout(x, 0.5).square() + pb.dropout(x, 0.5))

    def run(function, seed):
        torch.manual_seed(seed)
        return function(x)

    out = run(noisy, 0)
    assert_identical(run(noisy, 0), out)
    assert not torch.equal(run(noisy, 1), out)
    again = run(functools.partial(checkpoint, noisy, use_reentrant=False), 0)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert_close(torch.autograd.grad(again.sum(), x)[0], slope)
    assert_close(slope * x - curvature * x * x / 2, out)
    assert (
        len({(a == 0, b == 0) for a, b in zip(curvature.tolist(), out.tolist(), strict=True)}) == 3
    )


def test_random_numbers_under_vmap():
    x, noisy = torch.ones(2, 100), pbt.wrap(lambda x: pb.dropout(x, 0.5).sum())
    for randomness in ("same", "different"):
        masks, sums = torch.vmap(torch.func.grad_and_value(noisy), randomness=randomness)(x)
        assert_close(masks.sum(1), sums)
        assert torch.equal(*masks) == (randomness == "same")


class Clipped(pb.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


def test_a_custom_rule_sees_the_real_gradient():
    x, weight = draw((2, 1), (1, 50))
    wrapped = pbt.wrap(lambda x, w: (Clipped.apply(x) @ w).cumsum(1).exp().sum())
    for create_graph in (False, True):
        (grad,) = torch.autograd.grad(
            1e6 * wrapped(x, weight.detach()), x, create_graph=create_graph
        )
        assert grad.abs().tolist() == [[1], [1]]


def test_python_state_that_changes_is_read_again():
    settings, offset = {"gain": 2.0}, pb.ones(3)
    wrapped, x = pbt.wrap(lambda x: x * settings["gain"] + offset), torch.ones(3)
    assert wrapped(x).tolist() == [3] * 3
    settings["gain"] = 5.0
    assert wrapped(x).tolist() == [6] * 3
    offset.add_(1)
    assert wrapped(x).tolist() == [7] * 3
    out = wrapped(x.requires_grad_())
    settings["gain"] = 0.0
    assert torch.autograd.grad(out.sum(), x, retain_graph=True)[0].tolist() == [5] * 3
    with pytest.raises(AutodiffError, match="changed since"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def test_torch_compile_never_runs_a_trace_whose_state_has_changed():
    settings, (x, weight) = {"gain": 2.0}, draw(*SHAPES)
    wrapped = pbt.wrap(lambda x, weight: layer(x, weight, settings["gain"]))
    compiled = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, weight), layer(x, weight))
    settings["gain"] = 5.0
    with pytest.raises(AutodiffError, match="cannot see"):
        compiled(x, weight)


def test_what_a_compiled_call_could_not_repeat_is_refused():
    seen, parameter, total = [], pb.ones(3, requires_grad=True), pb.zeros(3)
    for function, message in (
        (lambda x: seen.append(1) or x, "would not repeat"),
        (lambda x: x * parameter, "requires a gradient"),
        (lambda x: total.add_(x), "writes to"),
        (lambda x: x.mul_(2), "cannot change"),
        (lambda x: x.data.mul_(2), "writes to"),
        (lambda x: x * x.sum().item(), "cannot read"),
    ):
        with pytest.raises(AutodiffError, match=message):
            pbt.wrap(function)(torch.ones(3))
    assert (seen, total.tolist()) == ([], [0] * 3)


def test_bad_arguments():
    x = torch.ones(3)
    with pytest.raises(DTypeError, match="nor hashable"):
        WRAPPED[layer](x, np.ones(3))
    with pytest.raises(DTypeError, match="at least one"):
        WRAPPED[layer](1, 2)
    with pytest.raises(DeviceError, match="one device"):
        WRAPPED[layer](x, x.to("meta"))
    with pytest.raises(IndexError):
        pbt.wrap(lambda x, at: (x[at], x + 1)[1])(x, torch.tensor([3]))


def test_empty_and_meta_tensors_and_more_inputs_than_an_operator_takes():
    assert WRAPPED[layer](torch.ones(0, 2), torch.ones(2, 3)).shape == (0, 3)
    assert WRAPPED[layer](*[torch.ones(x, device="meta") for x in SHAPES]).shape == (12, 3)
    many, add = [*torch.rand(70, 2)], pbt.wrap(lambda parts: pb.stack(parts).square().sum())
    assert_close(torch.func.grad(add)(many), [2 * x for x in many])


def test_a_call_keeps_no_tensor_alive():
    inputs = draw(*SHAPES)
    references = [weakref.ref(x) for x in (*inputs, *with_gradients(WRAPPED[layer], *inputs))]
    gc.disable()
    try:
        del inputs
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


FUSED = {
    "ssim": (lambda m, x, y: m.ssim(x, y, padding="same"), [(1, 2, 6, 7)] * 2),
    "local_correlation": (lambda m, x, y: m.local_correlation(x, y, 3), [(1, 1, 4, 5)] * 2),
    "splat": (lambda m, x, d: m.splat(x, d), [(1, 3, 4, 5), (1, 2, 4, 5)]),
    "attention": (
        lambda m, v, at, w: m.multi_scale_deformable_attention(v, [(2, 3), (1, 2)], at, w),
        [(1, 8, 2, 4), (1, 3, 2, 2, 2, 2), (1, 3, 2, 2, 2)],
    ),
    "correlation_lookup": (
        lambda m, *xs: m.correlation_lookup(*xs, radius=1, levels=2),
        [(1, 4, 3, 4), (1, 4, 3, 4), (1, 2, 3, 4)],
    ),
    "sample_planes": (
        lambda m, a, b, at: m.sample_planes([a, b], at, [(0, 1), (1, 2)]),
        [(2, 3, 4), (2, 4, 3), (5, 3)],
    ),
    "hash_grid": (lambda m, table, at: m.hash_grid(table, at, [2, 5]), [(2, 16, 2), (5, 2)]),
}


@on_each_device
@pytest.mark.parametrize("name", FUSED)
def test_a_fused_op_equals_its_namesake(name, place):
    function, shapes = FUSED[name]
    inputs = draw(*shapes, place=place)
    own = [pb.from_dlpack(x.detach()).requires_grad_() for x in inputs]
    out, expected = function(pbt, *inputs), function(pb, *own)
    grads = torch.autograd.grad(out.square().sum(), inputs)
    theirs = [expected, *pb.grad(expected.square().sum(), own)]
    assert_close([out, *grads], [torch.from_dlpack(x.detach()) for x in theirs])


def test_a_fused_op_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(pbt.ssim)) is pbt.ssim


def blurred_loss(x, y):
    return pbt.ssim(F.silu(x), y, reduction="none").square().mean() + pbt.ssim(x, y)


@needs_cuda
def test_on_another_stream_and_in_a_cuda_graph():
    x, y = draw((2, 3, 300, 300), (2, 3, 300, 300), place="cuda", dtype=torch.float32)

    def step():
        out = blurred_loss(x, y)
        return out.detach(), *torch.autograd.grad(out, (x, y))

    expected, stream = step(), torch.cuda.Stream()
    for _ in range(6):  # Often enough for the launches to be replayed.
        kept = x.detach().clone()
        x.detach().zero_()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            x.detach().copy_(kept)
            assert_identical(step(), expected)
        stream.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for _ in range(2):
        x.detach().uniform_()
        graph.replay()
        assert_identical(captured, step())


@needs_cuda
def test_in_the_cuda_graphs_of_torch_compile():
    compiled = torch.compile(blurred_loss, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        inputs = draw(*[(1, 3, 40, 50)] * 2, place="cuda", dtype=torch.float32, seed=seed)
        assert_close(with_gradients(compiled, *inputs), with_gradients(blurred_loss, *inputs))
