"""The functions of `pullback.torch`, under each of PyTorch's transforms and modes."""

import functools
import importlib
import inspect
import itertools
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pullback as pb
import pullback.torch as pbt
from bridged import assert_identical, draw, needs_cuda, on_each_device, with_gradients
from processes import run_python
from pullback.torch.execution import launcher_for
from pullback.torch.schemas import OPERATORS


class Case(NamedTuple):
    function: object
    """`function(m, *inputs)`, where `m` is `pullback.torch` or `pullback`."""
    shapes: list


def regions(m, x):
    rows = [[1, 0.3, 0.2, 2.6, 2.1], [0, -0.5, 1.0, 3.5, 2.5]]
    boxes = x.new_tensor(rows) if m is pbt else pb.tensor(rows, dtype=x.dtype, device=x.device)
    return m.roi_align(x, boxes, (2, 1), 0.9, aligned=True)


IMAGE, GRID = (2, 2, 3, 4), (2, 2, 3, 2)
CASES = {
    "grid_sample": Case(lambda m, x, grid: m.grid_sample(x, grid, fill=0.5), [IMAGE, GRID]),
    "warp": Case(lambda m, x, d: m.warp(x, d, "cubic", "circular"), [(1, 2, 5), (2, 1, 5)]),
    "interpolate": Case(lambda m, x: m.interpolate(x, None, (1.7, 0.8), "bilinear"), [IMAGE]),
    "pad": Case(lambda m, x: m.pad(x, (2, 1, 0, 1), "reflect"), [IMAGE]),
    "conv": Case(lambda m, *xs: m.conv1d(*xs, 2, 1, groups=2), [(2, 2, 6), (4, 1, 3), (4,)]),
    "conv_transpose": Case(lambda m, *xs: m.conv_transpose1d(*xs, stride=2), [(2, 3), (2, 1, 2)]),
    "roi_align": Case(regions, [IMAGE]),
    "deform_conv2d": Case(
        lambda m, x, offset, w, b, mask: m.deform_conv2d(x, offset, w, b, (2, 2), mask=mask),
        [(1, 2, 3, 4), (1, 4, 2, 2), (2, 2, 1, 2), (2,), (1, 2, 2, 2)],
    ),
}
each_case = pytest.mark.parametrize("name", CASES)


def bridged(name, place, dtype=torch.float64):
    function, shapes = CASES[name]
    return functools.partial(function, pbt), draw(*shapes, place=place, dtype=dtype)


@on_each_device
@each_case
def test_equals_pullback(name, place):
    function, inputs = bridged(name, place)
    own = [pb.from_dlpack(x.detach()).requires_grad_() for x in inputs]
    out, expected = function(*inputs), CASES[name].function(pb, *own)
    grads = torch.autograd.grad(out.square().sum(), inputs)
    theirs = [expected, *pb.grad(expected.square().sum(), own)]
    assert_close([out, *grads], [torch.from_dlpack(x.detach()) for x in theirs])


@on_each_device
@each_case
def test_gradcheck(name, place):
    function, inputs = bridged(name, place)
    checks = {"fast_mode": True, "check_batched_grad": True}
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(function, inputs, **checks, **forward)
    assert torch.autograd.gradgradcheck(function, inputs, **checks, check_fwd_over_rev=True)


@on_each_device
@each_case
def test_gradcheck_for_each_subset_of_the_inputs(name, place):
    """A rule takes other paths when an input needs no gradient, as the grid of an R1 penalty."""
    function, inputs = bridged(name, place)
    for needs in itertools.product((False, True), repeat=len(inputs)):
        if any(needs) and not all(needs):
            some = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
            assert torch.autograd.gradcheck(function, some, fast_mode=True, check_forward_ad=True)
            assert torch.autograd.gradgradcheck(
                function, some, fast_mode=True, check_fwd_over_rev=True
            )


def test_third_order():
    function, inputs = bridged("warp", "cpu")

    def slopes(*inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)

    assert torch.autograd.gradgradcheck(slopes, inputs, fast_mode=True)


@on_each_device
@pytest.mark.parametrize("name", ["warp", "conv", "roi_align"])
def test_hessians_agree_in_every_nesting(name, place):
    function, inputs = bridged(name, place)
    every = tuple(range(len(inputs)))

    def loss(*inputs):
        return function(*inputs).square().sum()

    expected = torch.autograd.functional.hessian(loss, tuple(inputs))
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(outer(inner(loss, every), every)(*inputs), expected)


@on_each_device
@each_case
def test_vmap_of_values_and_gradients(name, place):
    function, inputs = bridged(name, place)

    def both(*inputs):
        out, pull = torch.func.vjp(function, *inputs)
        return out, *pull(out)

    count = len(inputs)
    for mapped in {(0,), (count - 1,), tuple(range(count))}:
        dims = tuple(-1 if at in mapped else None for at in range(count))
        items = [[x * k if at in mapped else x for at, x in enumerate(inputs)] for k in (1, 0.7)]
        stacked = [
            torch.stack(xs, -1) if dim else xs[0] for *xs, dim in zip(*items, dims, strict=True)
        ]
        expected = [torch.stack(xs) for xs in zip(*(both(*item) for item in items), strict=True)]
        assert_close(torch.vmap(both, dims)(*stacked), expected)


@on_each_device
def test_a_box_with_no_image_raises_by_the_next_call(place):
    (x,) = draw(IMAGE, place=place)
    good, bad = (x.new_tensor([[image, 0, 0, 2, 2]]) for image in (1, 2))
    for _ in range(6):  # Enough for the launches of a backward pass to become a CUDA graph.
        expected = with_gradients(lambda x: pbt.roi_align(x, good, 2), x)
    if place == "cuda":
        assert pbt.roi_align(x, bad, 2).isnan().all()
    with pytest.raises(IndexError, match=r"^roi_align: "):
        pbt.roi_align(x, good if place == "cuda" else bad, 2)
    assert all(map(torch.equal, with_gradients(lambda x: pbt.roi_align(x, good, 2), x), expected))


def test_vmap_over_boxes_and_over_nothing():
    (x,) = draw(IMAGE)
    boxes = torch.tensor([[[0, 0, 0, 2, 2.0]], [[1, 1, 0, 3, 2]]], dtype=torch.float64)
    mapped = torch.vmap(lambda each: pbt.roi_align(x, each, 2))
    assert_close(mapped(boxes), torch.stack([pbt.roi_align(x, each, 2) for each in boxes]))
    assert mapped(boxes[:0]).shape == (0, 1, 2, 2, 2)


class Calls(TorchDispatchMode):
    """The first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.namespace == "pullback":
            self.first.setdefault(operator, arguments)
        return operator(*arguments, **keywords or {})


@on_each_device
@pytest.mark.slow
def test_opcheck(place):
    with Calls() as calls:
        for name in CASES:
            function, inputs = bridged(name, place)
            with_gradients(function, *inputs)
    assert calls.first.keys() == {operator.overload for operator in OPERATORS.values()}
    for operator, arguments in calls.first.items():
        fresh = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
        if "roi_align" in operator.name():
            fresh[1] = fresh[1].detach()
        torch.library.opcheck(operator, tuple(fresh))


def test_an_operator_has_defaults_and_may_skip_an_output():
    x, grid, dout = draw(IMAGE, GRID, (2, 2, 2, 3))
    assert_identical(torch.ops.pullback.grid_sample(x, grid), pbt.grid_sample(x, grid))
    backward = torch.ops.pullback.grid_sample_backward
    dinput, dgrid = backward(dout, x, grid, input_grad=False)
    assert dinput.shape == (0,)
    assert_close(dgrid, backward(dout, x, grid)[1])


def network(x, flow, weight):
    """Each function, with options that depend on the input's size."""
    height, width = x.shape[2:]
    x = pbt.pad(pbt.warp(x, flow), (0, width % 2 + 1, 1, 0), "replicate")
    x = pbt.interpolate(pbt.conv2d(x, weight, None, 2, 1), scale_factor=1.5, mode="bilinear")
    x = pbt.interpolate(pbt.conv_transpose2d(x, weight), (height, width))
    x = pbt.deform_conv2d(pbt.grid_sample(x, flow.movedim(1, -1)), flow, weight[..., :1, :1])
    return pbt.roi_align(x, [weight[0, 0, :1].detach().repeat(1, 2)[:, :4].abs()], 2).sum() + x


# Inductor takes too long over this on a CPU, where a test of the patch runs it.
@pytest.mark.parametrize(
    ("place", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=needs_cuda)]
)
@pytest.mark.slow
def test_one_compiled_graph_serves_every_size(place, backend):
    torch.compiler.reset()
    compiled = torch.compile(network, backend=backend, fullgraph=True, dynamic=True)
    for stance, size in (("default", (9, 12)), ("fail_on_recompile", (14, 11))):
        inputs = draw((5, 2, *size), (5, 2, *size), (2, 2, 3, 3), place=place)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, *inputs), with_gradients(network, *inputs))


def test_compiling_with_floats_that_change():
    def resized(x, factor):
        return pbt.pad(pbt.interpolate(x, scale_factor=factor), (1, 0), value=factor)

    (x,), compiled = draw(IMAGE), torch.compile(resized, backend="aot_eager", fullgraph=True)
    for factor in (1.5, 2.0, 2.5):
        assert_identical(compiled(x, factor), resized(x, factor))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiling_a_function_itself(fullgraph):
    inputs = draw(IMAGE, GRID)
    compiled = torch.compile(pbt.grid_sample, backend="aot_eager", fullgraph=fullgraph)
    assert_identical(with_gradients(compiled, *inputs), with_gradients(pbt.grid_sample, *inputs))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_pytorchs_dtypes(place, dtype):
    grid, weight, bias = draw(GRID, (2, 1, 3, 3), (2,), place=place, dtype=torch.float32)
    (x,) = draw(IMAGE, place=place, dtype=dtype)
    for function in (
        lambda m, x, *_: m.interpolate(x, 5, mode="bilinear"),
        lambda m, x, *_: m.interpolate(x, 2, mode="area"),
        lambda m, x, *_: m.pad(x, (1, 1, 1, 1), "reflect"),
        lambda m, x, grid, *_: m.grid_sample(x, grid, align_corners=False),
        lambda m, x, _, weight, bias: m.conv2d(x, weight, bias, groups=2),
    ):
        with torch.autocast(place, torch.bfloat16):
            ours, theirs = (with_gradients(function, m, x, grid, weight, bias) for m in (pbt, F))
        assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
    boxes, offset = draw((1, 5), (2, 18, 1, 2), place=place, dtype=torch.float16)
    with torch.autocast(place, torch.bfloat16):
        assert pbt.roi_align(x, boxes * 0, 2).dtype is dtype
        assert pbt.deform_conv2d(x, offset, weight, bias).dtype is dtype


@on_each_device
@each_case
def test_deterministic_mode_changes_no_bit(name, place):
    function, inputs = bridged(name, place)
    expected = with_gradients(function, *inputs)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(with_gradients(function, *inputs), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@on_each_device
def test_views_are_read_in_place(place):
    x, grid = draw((2, 9, 7, 9), (1, 2, 4, 5), place=place, dtype=torch.float32)
    views = x[:, 1:, 1::2, 1:].transpose(2, 3), grid.movedim(1, -1).expand(2, 4, 5, 2)
    negated = torch._neg_view(-views[0]), views[1]
    sample = functools.partial(F.grid_sample, align_corners=False)
    for inputs in (views, negated):
        assert_close(with_gradients(pbt.grid_sample, *inputs), with_gradients(sample, *inputs))


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_follow_the_inputs_layout(place, layout):
    """So many points make the kernels work channels-last, whatever they are given."""
    x, grid = draw((1, 8, 3, 3), (1, 6, 6, 2), place=place, dtype=torch.float32)
    x = x.contiguous(memory_format=layout)
    out, dx, _ = with_gradients(pbt.grid_sample, x, grid)
    assert out.is_contiguous(memory_format=layout)
    assert dx.stride() == x.stride()
    assert_close(out, F.grid_sample(x, grid, align_corners=False))
    fakes = [torch.empty_like(each, device="meta") for each in (x, grid)]
    assert pbt.grid_sample(*fakes).stride() == out.stride()


def test_threads_follow_pytorchs_setting_and_change_no_bit():
    inputs, results, own = draw((2, 3, 90, 90), (2, 200, 200, 2)), [], pb.get_num_threads()
    for threads in (3, torch.get_num_threads()):
        torch.set_num_threads(threads)
        results.append(with_gradients(pbt.grid_sample, *inputs))
        assert (pbt.execution._cpu().pool.threads, pb.get_num_threads()) == (threads, own)
    assert_identical(*results)


SAMPLING = """
import os, psutil, torch
import pullback.torch as pbt

torch.set_num_threads(8)
x, grid = torch.rand(2, 3, 300, 300).exp(), torch.rand(2, 200, 200, 2)  # PyTorch's team starts.
expected = torch.nn.functional.grid_sample(x, grid, align_corners=False).numpy()
is_right = lambda: abs(pbt.grid_sample(x, grid).numpy() - expected).max() < 1e-3
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it counts on GNU's OpenMP")


@on_linux
def test_kernels_run_on_pytorchs_own_threads():
    code = f"""{SAMPLING}
import threading
native = lambda: psutil.Process().num_threads() - threading.active_count()
before = native()
print(is_right(), native() - before)
"""
    is_right, started = run_python(code)
    assert is_right == "True"
    assert int(started) < 7  # The workers of a pool of our own. A library may start one lazily.


@on_linux
@pytest.mark.parametrize("first", ["pass", "is_right()"])
def test_a_forked_child_does_not_wait_for_the_threads_that_it_lost(first):
    code = f"""{SAMPLING}
{first}
if (child := os.fork()) == 0:
    import signal
    signal.alarm(60)
    os._exit(0 if is_right() else 1)
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code) == ["0"]


@on_each_device
def test_a_repeated_call_notices_every_change(place):
    """Each follows a call that has the same options and sizes, and so has left a shortcut."""
    (storage,) = draw((129,), place=place, dtype=torch.float32)
    x = storage.detach()[:128].view(1, 2, 8, 8)

    def check(x):
        assert_identical(pbt.pad(x, (4, 4)), F.pad(x, (4, 4)))

    shifted, regrouped = storage.detach()[1:].view(x.shape), x.view(1, 1, 16, 8)
    for changed in (shifted, regrouped, x.mT, x.int(), torch._neg_view(x), x.to("meta")):
        check(x)
        check(changed)
    assert pbt.pad(storage[:128].view(x.shape), (4, 4)).requires_grad
    assert pbt.pad(x, (4, 4), value=0.0)[0, 0, 0, 0].item() == 0
    assert pbt.pad(x, (4, 4), value=-0.0)[0, 0, 0, 0].signbit()
    with Calls() as calls:
        pbt.pad(x, (4, 4))
    assert [*calls.first] == [torch.ops.pullback.pad.default]
    assert torch.func.grad(lambda k: (k * pbt.pad(x, (4, 4))).sum())(x.new_ones(())) != 0
    assert "pullback.pad" in make_fx(lambda: pbt.pad(x, (4, 4)), pre_dispatch=True)().code


def test_an_option_that_is_a_tensor_is_read_to_its_last_digit():
    for value in torch.tensor([0.12341, 0.12344]):
        assert pbt.pad(torch.zeros(1, 2), (1, 0), value=value)[0, 0] == value


def test_functions_take_the_arguments_of_their_namesakes():
    def arguments(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    for name in set(pbt.__all__) - {"Patch", "compile_report", "patch", "wrap"}:
        assert arguments(getattr(pbt, name)) == arguments(getattr(pb, name)), name


def test_a_result_never_aliases_its_input():
    (x,) = draw(IMAGE)
    for out in (pbt.pad(x, (0, 0)), pbt.interpolate(x, x.shape[2:])):
        assert_identical(out, x)
        assert out.data_ptr() != x.data_ptr()


def test_empty_and_integer_tensors():
    x, grid = draw((0, 2, 3, 4), (0, 2, 3, 2))
    assert [y.shape for y in with_gradients(pbt.grid_sample, x, grid)[1:]] == [x.shape, grid.shape]
    assert pbt.roi_align(*draw(IMAGE), [], 2).shape == (0, 2, 2, 2)
    labels = torch.arange(3).view(1, 1, 3)
    assert pbt.warp(labels, torch.ones(1, 1, 3), "nearest", fill=7).tolist() == [[[1, 2, 7]]]


def test_changing_a_saved_input_is_caught():
    x, grid = (each.clone() for each in draw(IMAGE, GRID))
    out = pbt.grid_sample(x, grid)
    grid += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


X = torch.zeros(IMAGE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pbt.grid_sample(X.numpy(), X), "expects a torch.Tensor, not numpy.ndarray"),
        (lambda: pbt.grid_sample(X, X), r"grid must be \(N, H, W, 2\)"),
        (lambda: pbt.grid_sample(X.to("meta"), X.to("meta")), r"grid must be \(N, H, W, 2\)"),
        (lambda: pbt.warp(X, X.to("meta")), "on one device; got cpu and meta"),
        (lambda: pbt.warp(X, X, ["cubic"]), "mode must be one of"),
        (lambda: pbt.pad(X.short(), (1, 1)), "got torch.int16"),
        (lambda: pbt.pad(X.to_sparse(), (1, 1)), "takes dense tensors"),
        (lambda: pbt.interpolate(X), "needs either size or scale_factor"),
        (lambda: pbt.conv2d(X, X, "bias"), "expects a torch.Tensor, not str"),
        (lambda: pbt.conv3d(X, X), "the input must have 5 axes"),
        (lambda: pbt.roi_align(X, [X], 2), "a list of boxes holds"),
        (lambda: pbt.deform_conv2d(X, X, X), "offset must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_an_old_or_missing_pytorch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.11 or newer; got 2\.9\.1"):
        importlib.reload(pbt.requirement)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        importlib.reload(pbt.requirement)


def test_tf32_follows_pytorchs_switch():
    inputs = [x.to("meta") for x in draw((1, 8, 4), (8, 8, 1))]

    def precision(**options):
        with Calls() as calls:
            pbt.conv1d(*inputs, **options)
        return "highest" if "highest" in calls.first.popitem()[1][2:] else "default"

    assert (precision(), precision(precision="highest")) == ("default", "highest")
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert precision() == "highest"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert precision() == "highest"
    finally:
        torch.backends.cudnn.conv.fp32_precision = "tf32"


@needs_cuda
def test_work_goes_to_the_current_stream():
    x, grid = draw(IMAGE, GRID, place="cuda")
    expected, stream = with_gradients(pbt.grid_sample, x * 2, grid), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        out = pbt.grid_sample(late.add_(x * 2), grid)
        dgrid = with_gradients(lambda _: out, grid)[1]
    stream.synchronize()
    assert_identical([out, dgrid], expected[::2])


@needs_cuda
def test_replayed_launches_read_new_values_on_any_stream():
    x, grid, dout = (
        each.detach()
        for each in draw((1, 3, 256, 256), (1, 256, 256, 2), (1, 3, 256, 256), place="cuda")
    )
    own = [pb.from_dlpack(each) for each in (dout, x, grid)]
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for _ in range(8):
            grid.uniform_(-1, 1)
            expected = [torch.from_dlpack(each) for each in pb.grid_sample_backward(*own)]
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                assert_identical(torch.ops.pullback.grid_sample_backward(dout, x, grid), expected)
    assert launcher_for(pb.ir.GridSampleBackward(), (dout, x, grid))._replays.graphs


CAPTURE = """
import torch, pullback.torch as pbt

def step():
    out = pbt.interpolate(pbt.grid_sample(x, grid), scale_factor=2, mode="bilinear")
    return out, *torch.autograd.grad(out, (x, grid), out)

x, grid = (torch.rand(2, 9, 20, n, device="cuda", requires_grad=True) for n in (30, 2))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = step()
pbt.execution._launcher.cache_clear(), pbt.shortcuts._known.clear()
for _ in range(2):
    x.detach().normal_(), grid.detach().uniform_(-1, 1)
    graph.replay()
    assert all(map(torch.equal, captured, step()))
"""


CAPTURE_BOXES = """
import pytest, torch, pullback as pb, pullback.torch as pbt
x, boxes = torch.ones(2, 3, 8, 8, device="cuda"), torch.ones(1, 5, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = pbt.roi_align(x, boxes, 2)
boxes[0, 0] = 2
graph.replay()
with pytest.raises(IndexError, match="roi_align"):
    pb.synchronize()
boxes[0, 0] = 1
graph.replay()
pb.synchronize()
assert (out == 1).all()
"""


@needs_cuda
def test_a_cuda_graph_reports_a_box_with_no_image():
    subprocess.run([sys.executable, "-c", CAPTURE_BOXES], check=True)


@needs_cuda
def test_cuda_graph_from_the_very_first_use():
    subprocess.run([sys.executable, "-c", CAPTURE], check=True)
