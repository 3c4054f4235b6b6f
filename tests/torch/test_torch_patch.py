"""`pullback.torch.patch` on unchanged PyTorch code."""

import concurrent.futures
import itertools
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import conv2d, grid_sample, interpolate, pad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import pullback.torch as pbt
from benchmarks.bridge import train
from bridged import assert_identical, draw, needs_cuda, on_each_device, with_gradients
from pullback.torch import determinism, routes

SHAPES = (2, 3, 5, 6), (2, 4, 7, 2)
EVERYTHING = {"grid_sample": 1, "interpolate": 1, "pad": 1}


def model(x, grid):
    """It has imported its functions by name, before any patch."""
    x = interpolate(grid_sample(x, grid, align_corners=False), scale_factor=2.0, mode="bilinear")
    return pad(x, (1, 2, 0, 1), "replicate")


def direct(x, grid):
    x = pbt.interpolate(pbt.grid_sample(x, grid), scale_factor=2.0, mode="bilinear")
    return pbt.pad(x, (1, 2, 0, 1), "replicate")


def is_ours(out):
    return "Pullback" in out.grad_fn.name()


def state():
    """All that a patch touches."""
    vision = routes.torchvision_routes()
    operators = [route.operator for route in (*routes.composite_routes(), *vision)]
    return (
        [(torch._C._dispatch_dump_table(x.name()), dict(x.py_kernels)) for x in operators],
        [getattr(module, attribute) for module, attribute, _ in routes.detours(vision)],
        torch.compiler.config.cache_key_tag,
    )


@on_each_device
def test_it_takes_a_model_and_gives_it_back(place):
    inputs, before = draw(*SHAPES, place=place), state()
    expected = with_gradients(model, *inputs)
    with warnings.catch_warnings(action="error"), pbt.patch() as patch:
        assert state() != before
        patched = with_gradients(model, *inputs)
    assert_close(patched, expected)
    assert_identical(patched, with_gradients(direct, *inputs))
    assert not is_ours(model(*inputs))
    assert (patch.taken, state()) == (EVERYTHING, before)


def test_patches_nest_and_end_in_any_order():
    inputs, before = draw(*SHAPES), state()
    first = pbt.patch()
    with pytest.raises(ZeroDivisionError), pbt.patch() as second:
        model(*inputs) + 1 / 0
    third = pbt.patch()
    first.undo()
    first.undo()
    assert is_ours(model(*inputs))
    third.undo()
    assert (first.taken, second.taken, third.taken) == (EVERYTHING,) * 3
    assert state() == before


def test_threads_may_run_while_patches_come_and_go():
    inputs, stop = draw(*SHAPES), threading.Event()
    expected = model(*inputs)

    def work():
        while not stop.is_set():
            assert_close(model(*inputs), expected)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        with pbt.patch():
            assert is_ours(pool.submit(model, *inputs).result())
        workers = [pool.submit(work) for _ in range(2)]
        try:
            for _ in range(10):
                pbt.patch().undo()
        finally:
            stop.set()
        assert [worker.result() for worker in workers] == [None, None]


@on_each_device
def test_modes_and_transforms(place):
    x, grid = inputs = draw(*SHAPES, place=place)
    runs = {
        "inference": torch.inference_mode()(lambda f: f(*inputs)),
        "vmap": lambda f: torch.vmap(f, (None, 0))(x, torch.stack([grid, -grid])),
        "jvp": lambda f: torch.func.jvp(f, (x, grid), (x, grid)),
        "grad": lambda f: torch.func.grad(lambda g: f(x, g).square().sum())(grid),
    }
    for name, run in runs.items():
        with pbt.patch() as patch:
            assert_identical(run(model), run(direct))
        assert patch.taken == EVERYTHING, name


@on_each_device
def test_deterministic_mode(place):
    inputs = draw(*SHAPES, place=place)
    torch.use_deterministic_algorithms(True)
    try:
        with pbt.patch() as patch:
            assert_identical(with_gradients(model, *inputs), with_gradients(direct, *inputs))
            assert patch.taken == EVERYTHING
            # PyTorch 2.11 cannot trace its own replicate padding in this mode.
            compiled = torch.compile(model, backend="aot_eager")
            assert_identical(with_gradients(compiled, *inputs), with_gradients(direct, *inputs))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_runs_patched_and_its_traces_stay_plain():
    inputs = draw(*SHAPES)
    with pbt.patch():
        assert is_ours(torch.jit.script(model)(*inputs))
        assert "pullback" not in torch.jit.trace(model, inputs, check_trace=False).code


@on_each_device
def test_dense_layers_go_straight_to_pytorch_and_depthwise_ones_still_come(place, monkeypatch):
    dense = torch.nn.Conv2d(2, 4, 3, 2, 1, 2), torch.nn.Conv2d(4, 4, 1, padding="same")
    layers = torch.nn.Sequential(*dense, torch.nn.Conv2d(4, 4, 7, 1, 3, groups=4)).to(place)
    x = torch.rand(2, 2, 9, 9, device=place)
    expected = layers(x)
    with pbt.patch() as patch, warnings.catch_warnings(action="ignore"):
        assert_close(layers(x), expected)
        assert (patch.taken.total(), patch.declined.total()) == ((1, 2) if x.is_cpu else (0, 3))
        assert_close(layers(x[0]), expected[0])
        assert_close(torch.jit.script(layers)(x), expected)
        assert_close(torch.compile(layers, backend="eager", fullgraph=True)(x), expected)
        with pytest.raises(RuntimeError, match="to have 2 channels"):
            layers(x[:, :1])
        monkeypatch.setattr(F, "conv2d", lambda *_: "replaced")
        assert dense[0](x) == "replaced"
    assert torch.nn.modules.conv.F is F


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_takes_large_pools_over_whole_blocks(place, layout, monkeypatch):
    monkeypatch.setattr(routes, "_LEAST_POOLED", 100)
    others = [(4,), (2, 1), (2, 2, 1), (2, 2, 0, False, True, 3)]
    for channels, options in itertools.product((1, 3), [(2,), ((3, 2), (3, 2)), *others]):
        (x,) = draw((2, channels, 6, 10), place=place)
        x = x.detach().contiguous(memory_format=layout).requires_grad_()
        expected = with_gradients(lambda x: F.avg_pool2d(x, *options), x)  # noqa: B023
        with pbt.patch() as patch:
            found = with_gradients(lambda x: F.avg_pool2d(x, *options), x)  # noqa: B023
        assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()
        assert patch.taken["avg_pool2d"] == (options not in others)


def test_exports_stay_plain():
    class Model(torch.nn.Module):
        def forward(self, x, grid):
            return model(x, grid)

    with pbt.patch():
        assert "pullback" not in str(torch.export.export(Model(), tuple(draw(*SHAPES))).graph)


@on_each_device
def test_compiled_code_follows_the_patch(place, tmp_path, monkeypatch):
    """With inductor, whose caches on disk must not confuse the two either."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    inputs = draw(*SHAPES, place=place)

    def ours(run):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run()
        return {event.name for event in profile.events() if event.name.startswith("pullback::")}

    def run():
        return with_gradients(compiled, *inputs)

    # PyTorch keeps this operator whole too, so that neither graph needs a C++ compiler.
    compiled = torch.compile(lambda x, _: F.adaptive_avg_pool3d(x[None], (2, 3, 4)), fullgraph=True)
    expected = run()
    with pbt.patch():
        assert_close(run(), expected)
        assert ours(run) == {"pullback::interpolate", "pullback::interpolate_backward"}
    run()
    assert ours(run) == set()


@on_each_device
def test_compiling_with_dynamic_shapes(place):
    def resized(x, grid):
        x = interpolate(model(x, grid), x.shape[2:], mode="bicubic")
        return conv2d(pad(x, (1, 1)), x.new_ones(1, 3, 1, 1))  # Both go to PyTorch.

    compiled = torch.compile(resized, backend="aot_eager", fullgraph=True, dynamic=True)
    with pbt.patch():
        for stance, shapes in (
            ("default", [(8, 3, 5, 6), (8, 4, 7, 2)]),
            ("fail_on_recompile", [(4, 3, 9, 7), (4, 8, 5, 2)]),
        ):
            inputs = draw(*shapes, place=place)
            with torch.compiler.set_stance(stance):
                actual = with_gradients(compiled, *inputs)
            assert_identical(actual, with_gradients(resized, *inputs))
        with torch.inference_mode():
            compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
            inputs = [x.float() for x in inputs]
            assert_identical(compiled(*inputs), direct(*inputs))


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_pytorchs_strides_and_dtypes(place, layout):
    x, grid = draw((2, 8, 6, 6), (2, 9, 9, 2), place=place, dtype=torch.float32)
    x = x.contiguous(memory_format=layout)
    for function in (
        lambda x: grid_sample(x, grid, align_corners=True),
        lambda x: interpolate(x, 7, mode="bilinear"),
        lambda x: interpolate(x.float(), 4, mode="bicubic", antialias=True),
        lambda x: interpolate(x, 12),
        lambda x: interpolate(x, 4, mode="area"),
        lambda x: pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: pad(x, (1, 1, 1, 1), "replicate"),
        lambda x: pad(x, (1, 1, 1, 1), "circular"),
    ):
        with torch.autocast(place, torch.bfloat16):
            expected = function(x.bfloat16())
            with pbt.patch() as patch:
                actual = function(x.bfloat16())
        assert patch.taken.total() == 1
        assert_close(actual, expected, rtol=2e-2, atol=2e-2, check_stride=True)


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_takes_a_large_depthwise_layer(place, layout):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(32, 32, 13, padding="same", groups=32).to(place, memory_format=layout)
    batch = 32 if place == "cuda" else 2
    (x,) = draw((batch, 32, 56, 56), place=place, dtype=torch.float32)

    def run():
        return with_gradients(lambda x, *_: layer(x), x, *layer.parameters())

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = run()
    with pbt.patch() as patch:
        actual = run()
        with torch.autocast(place, torch.bfloat16):
            assert layer(x).dtype is torch.bfloat16
    assert patch.taken["conv2d"] >= 1
    assert actual[0].stride() == expected[0].stride()
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_cuda_autocast_gives_pytorchs_dtypes(dtype):
    """On fake tensors, so that it needs no GPU. Without one they cannot do `grid_sample`."""

    def results(rank):
        x = torch.empty(4096, 32, *[8] * rank, device="cuda", dtype=dtype)
        weight = torch.empty(32, 1, *[9] * rank, device="cuda")
        smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
        for mode in ("nearest", "nearest-exact", "area", *smooth):
            yield interpolate(x, 16, mode=mode)
        for mode in smooth * (rank == 2):
            yield interpolate(x, 4, mode=mode, antialias=True)
        for mode in ("reflect", "replicate"):
            yield pad(x, (1, 1) * rank, mode)
        for padding in (4, "same"):
            yield getattr(F, f"conv{rank}d")(x, weight, padding=padding, groups=32)

    def dtypes():
        return [x.dtype for rank in (1, 2, 3) for x in results(rank)]

    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            expected = dtypes()
            with pbt.patch() as patch:
                assert dtypes() == expected
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert {torch.float16, torch.float32} <= set(expected)
    assert patch.taken.keys() >= {"conv2d", "conv3d", "interpolate", "pad"}


@pytest.mark.parametrize(
    ("place", "dtype", "layout", "groups", "side", "is_taken"),
    [
        ("cuda", torch.bfloat16, torch.contiguous_format, 64, 3, True),
        ("cuda", torch.bfloat16, torch.channels_last, 64, 3, False),
        ("cuda", torch.bfloat16, torch.channels_last, 64, 7, True),
        ("cuda", torch.float64, torch.contiguous_format, 64, 7, False),
        ("cuda", torch.float32, torch.contiguous_format, 1, 7, False),
        ("cpu", torch.float32, torch.contiguous_format, 64, 3, False),
        ("cpu", torch.float32, torch.channels_last, 64, 5, True),
    ],
)
def test_which_convolutions_it_takes(place, dtype, layout, groups, side, is_taken):
    with FakeTensorMode(), pbt.patch() as patch:
        x = torch.empty(32, 64, 56, 56, device=place, dtype=dtype, memory_format=layout)
        conv2d(x, x.new_empty(64, 64 // groups, side, side), groups=groups)
    assert (patch.taken.total(), patch.declined.total()) == (is_taken, not is_taken)


@on_each_device
def test_it_takes_the_passes_of_a_separable_filter(place):
    def smooth(x, taps):
        for shape in ((3, 1, 1), (1, 3, 1), (1, 1, 3)):
            x = F.conv3d(x, taps.view(1, 1, *shape), padding="same")
        return x

    side = 112 if place == "cuda" else 6
    x, taps = draw((1, 1, side, side, side), (3,), place=place, dtype=torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = with_gradients(smooth, x, taps.detach())
        with pbt.patch() as patch:
            assert_close(with_gradients(smooth, x, taps.detach()), expected)
    assert patch.taken == {"conv3d": 3}


@on_each_device
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_modes_keep_pytorchs_pixels(place, mode):
    def resized():
        rows = [torch.arange(n, device=place).float().view(1, 1, 1, n) for n in (2, 6, 14, 41)]
        options = [{"size": (1, n)} for n in (3, 41, 46, 82)]
        options += [{"scale_factor": (1, factor)} for factor in (0.5, 1.1, 4)]
        return [interpolate(x, mode=mode, **each) for x in rows for each in options]

    expected = resized()
    with pbt.patch() as patch:
        assert_identical(resized(), expected)
    assert patch.taken["interpolate"] == 11


def test_what_it_cannot_take_goes_to_pytorch_and_is_reported():
    x, grid = draw(*SHAPES, dtype=torch.float32)

    def run():
        return (
            model(x, grid),
            interpolate((x * 99).abs().byte(), 7, mode="bilinear"),
            pad(x, (1, 1)),
            conv2d(x, x),
            grid_sample(TwoTensor(x.detach(), x.detach()), grid, align_corners=True).a,
        )

    expected = run()
    with pbt.patch() as patch:
        assert_close(run(), expected)
    assert patch.report().splitlines() == [
        "conv2d: 1 to PyTorch (pullback is not ahead in this class)",
        "grid_sample: 1 to PyTorch (TwoTensor has its own dispatch)",
        "grid_sample: 1 to pullback",
        "interpolate: 1 to PyTorch (Interpolate: the linear mode takes floats)",
        "interpolate: 1 to pullback",
        "pad: 1 to PyTorch (constant padding is already reproducible)",
        "pad: 1 to pullback",
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, grid: grid_sample(x[:1], grid, align_corners=True),
        lambda x, grid: grid_sample(x, grid[..., :1], align_corners=True),
        lambda x, grid: grid_sample(x.half(), grid.float(), align_corners=True),
        lambda x, grid: interpolate(x, 0),
        lambda x, grid: interpolate(x[..., :0], 4),
        lambda x, grid: interpolate(x, 0, mode="bilinear"),
        lambda x, grid: pad(x, (1, 1), "reflect"),
        lambda x, grid: pad(x, (6, 0, 0, 0), "reflect"),
        lambda x, grid: conv2d(x, x.new_ones(3, 1, 9, 9), groups=3),
    ],
)
def test_errors_stay_pytorchs(call):
    inputs = draw(*SHAPES)
    with pytest.raises(RuntimeError) as expected:
        call(*inputs)
    with pbt.patch(), pytest.raises(type(expected.value)) as raised:
        call(*inputs)
    assert str(raised.value) == str(expected.value)


@on_each_device
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_torchvision(place, is_deterministic):
    ops = pytest.importorskip("torchvision.ops")
    shapes = (2, 4, 6, 7), (2, 36, 3, 4), (2, 2, 3, 3), (2, 18, 3, 4)
    boxes = [torch.tensor([[0.5, 0, 3, 2.2]], dtype=torch.float64, device=place)] * 2

    def detector(x, offset, weight, mask):
        x = ops.deform_conv2d(x, offset, weight, stride=2, padding=1, mask=mask)
        return ops.roi_align(x, boxes, 2, aligned=True)

    inputs = draw(*shapes, place=place)
    expected = with_gradients(detector, *inputs)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        with pbt.patch() as patch:
            assert_close(with_gradients(detector, *inputs), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    assert patch.taken == {"deform_conv2d": 1, "roi_align": 1}


@needs_cuda
def test_training_repeats_only_with_the_patch():
    assert not torch.equal(train("cuda"), train("cuda"))
    with pbt.patch():
        assert_identical(train("cuda"), train("cuda"))


def _fractional(rank):
    def pool(x):
        samples = torch.linspace(0, 0.9, 2 * 3 * rank).to(x).reshape(2, 3, rank)
        return getattr(F, f"fractional_max_pool{rank}d")(
            x, 2, (2, 3, 3)[-rank:], _random_samples=samples
        )

    return pool


def _segmentation_loss(x):
    classes = torch.arange(x[:, 0].numel(), device=x.device).reshape(x[:, 0].shape) % 3
    return F.cross_entropy(x, classes, x.new_tensor([1, 2, 3]), ignore_index=1)


def _unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 3, 1, return_indices=True), 3, 1)


IMAGES, VOLUMES = (2, 3, 5, 6), (2, 3, 4, 5, 6)
WITH_NO_DETERMINISTIC_KERNEL = {
    "nll_loss": (_segmentation_loss, IMAGES),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 3, (1, 2, 2), 1, count_include_pad=False), VOLUMES),
    "max_pool3d": (lambda x: F.max_pool3d(x, 3, 1), VOLUMES),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, (3, 4)), IMAGES),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, 3), VOLUMES),
    "fractional_max_pool2d": (_fractional(2), IMAGES),
    "fractional_max_pool3d": (_fractional(3), VOLUMES),
    "max_unpool2d": (_unpool, IMAGES),
}


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@on_each_device
@pytest.mark.parametrize("name", WITH_NO_DETERMINISTIC_KERNEL)
def test_deterministic_mode_takes_the_ops_that_would_raise(name, place, deterministic):
    function, shape = WITH_NO_DETERMINISTIC_KERNEL[name]
    (x,) = draw(shape, place=place)
    with pbt.patch() as patch:
        expected = with_gradients(function, x)
        assert not patch.taken
        deterministic(True)
        assert_close(with_gradients(function, x), expected)
    assert patch.taken == {name: 1}


@on_each_device
def test_the_report_names_what_may_differ_between_runs(place, monkeypatch, deterministic):
    """Only CUDA's kernels are watched, but the CPU's have the same names."""
    monkeypatch.setattr(determinism, "WATCHED_KEY", f"Autograd{place.upper()}")
    (x,), rows = draw(IMAGES, place=place), torch.tensor([1, 1, 0], device=place)

    def function(x):
        return _segmentation_loss(x.index_select(0, rows)) + rows.cumsum(0).sum()

    expected = with_gradients(function, x)
    with pbt.patch() as patch:
        assert_close(with_gradients(function, x), expected)
        deterministic(True)
        assert_close(with_gradients(function, x), expected)
    assert [line for line in patch.report().splitlines() if "may differ" in line] == [
        "index_add: 1 to PyTorch (may differ between runs)",
        "nll_loss2d_forward: 1 to PyTorch (may differ between runs)",
    ]
    for _, operator in determinism.watched_operators():
        assert operator.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd), operator


def test_it_refuses_a_pytorch_that_lacks_what_it_needs(monkeypatch):
    before = state()
    with monkeypatch.context() as changed:
        changed.delattr(torch.library.Library, "_destroy")
        with pytest.raises(ImportError, match=r"patch needs torch\.library\.Library\._destroy"):
            pbt.patch()
    assert state() == before
