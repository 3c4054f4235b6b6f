"""Exported files, run by onnxruntime and loaded back."""

import numpy as np
import pytest

import pullback as pb
import table
from cases import CASES
from pullback import nn
from pullback.autodiff import dispatch
from pullback.ops.rules import Composite

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run_file(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


# ONNX leaves the maximum of NaN open, and onnxruntime passes over it.
ROWS = [row for row in CASES if row.name != "extremes-with-nan"]


def tolerance_for(path, dtype, inputs):
    """GridSample takes positions in [-1, 1], where a wide image's pixels have fewer bits."""
    tolerance = table.TOLERANCE.get(dtype, table.TOLERANCE[pb.float32])
    is_sampled = any(node.op_type == "GridSample" for node in onnx.load(path).graph.node)
    return max(tolerance, 2**-22 * max(inputs[0].shape)) if is_sampled else tolerance


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_row_of_the_table(row, path):
    dtype = pb.float32 if pb.float32 in row.dtypes else row.dtypes[0]
    inputs = table.make_inputs(row, dtype, "cpu")
    if {pb.float64, pb.bfloat16} & {x.dtype for x in inputs}:
        pytest.skip("onnxruntime has few ops for float64 and bfloat16")
    refusal = ""
    try:
        pb.onnx.export(lambda *xs: row.function(pb, *xs), inputs, path)
    except NotImplementedError as error:
        refusal = str(error)
    if refusal:
        assert all("Backward" in name for name in refusal.split(": ")[-1].split(", "))
        return
    expected = table.run_reference(row, dtype, higher=False).values
    for ours, theirs in zip(run_file(path, *inputs), expected, strict=True):
        table.assert_close(ours, theirs, tolerance_for(path, dtype, inputs))


@pytest.mark.parametrize(
    ("pick", "good", "bad"),
    [
        (lambda x, at: x[at], [-3, 2], [-4, 3]),
        (lambda x, at: x.index_select(0, at), [0, 2], [-1, 3]),
        (lambda x, at: x.scatter_add(0, at, x[:1]), [0, 2], [-1, 3]),
    ],
)
def test_a_bad_index_raises_in_an_exported_model(pick, good, bad, path):
    x = pb.arange(3.0)
    pb.onnx.export(pick, (x, pb.tensor([0])), path)
    loaded = pb.onnx.load(path)
    for at in (pb.tensor([position]) for position in good):
        assert run_file(path, x, at)[0].tolist() == loaded(x, at).tolist() == pick(x, at).tolist()
    for at in (pb.tensor([position]) for position in bad):
        with pytest.raises(Exception, match=r"out of (data )?bounds"):
            run_file(path, x, at)
        with pytest.raises(pb.PullbackError, match="out of range"):
            loaded(x, at)


class ResNet(nn.Module):
    def __init__(self):
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 2, 2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5), nn.LogSoftmax(1)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu())


class UNet(nn.Module):
    """Warps a volume by the field that it predicts."""

    def __init__(self):
        self.down = nn.Sequential(nn.Conv3d(1, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2))
        self.up = nn.Sequential(nn.ConvTranspose3d(4, 2, 3, 2, 1, 1), nn.InstanceNorm3d(2))
        self.field = nn.Conv3d(6, 3, 3, padding=1, padding_mode="replicate")

    def forward(self, x):
        coarse = self.down(x)
        resized = pb.interpolate(coarse, scale_factor=2, mode="trilinear")
        field = self.field(pb.cat([self.up(coarse), resized], 1))
        return pb.warp(x, field), field


class SpatialTransformer(nn.Module):
    def __init__(self):
        self.locate = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 6), nn.Tanh())

    def forward(self, x):
        return pb.grid_sample(x, pb.affine_grid(self.locate(x).reshape(-1, 2, 3), x.shape))


class Transformer(nn.Module):
    def __init__(self):
        self.embed, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.project, self.out = nn.Linear(8, 24), nn.Sequential(nn.Linear(8, 3), nn.GELU())

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        heads = self.project(x).reshape(len(x), -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = pb.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return self.out(x + mixed.transpose(1, 2).flatten(2))


MODELS = {
    ResNet: lambda batch: pb.randn(batch, 3, 18, 21),
    UNet: lambda batch: pb.randn(batch, 1, 4, 6, 8),
    SpatialTransformer: lambda batch: pb.randn(batch, 2, 8, 9),
    Transformer: lambda batch: pb.randint(11, (batch, 5)),
}


def assert_same(actual, expected):
    for ours, theirs in zip(table.as_list(actual), table.as_list(expected), strict=True):
        table.assert_close(np.asarray(ours), theirs.numpy(), 1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_models_run_in_onnxruntime_and_load_back(kind, path):
    pb.manual_seed(0)
    model, x = kind(), MODELS[kind](2)
    model(x)  # It moves the running statistics off 0 and 1.
    before = table.bits([model.state_dict().values()])
    pb.onnx.export(model, x, path)
    assert all(module.training for module in model.modules())
    assert table.bits([model.state_dict().values()]) == before
    expected = model.eval()(x)
    assert_same(run_file(path, x), expected)

    loaded = pb.onnx.load(path)
    assert_same(loaded(x), expected)
    for module in (model, loaded):
        table.as_list(module(x))[0].square().sum().backward()
    ours, theirs = dict(loaded.named_parameters()), dict(model.named_parameters())
    assert ours.keys() == theirs.keys()
    scale = max(x.grad.abs().amax().item() for x in theirs.values())
    for name, parameter in theirs.items():
        np.testing.assert_allclose(ours[name].grad, parameter.grad, atol=1e-4 * scale, err_msg=name)


@pytest.mark.parametrize("kind", MODELS)
def test_a_dynamic_batch(kind, path):
    model = kind().eval()
    pb.onnx.export(model, MODELS[kind](1), path, dynamic_batch=True)
    assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    for batch in (1, 2):
        x = MODELS[kind](batch)
        assert_same(run_file(path, x), model(x))
    assert_same(pb.onnx.load(path)(x), model(x))


def test_sizes_that_follow_the_batch(path):
    def pairs(x):
        first, second = x.chunk(2)
        return (first - second)[1:].flatten() + pb.arange(3 * (len(first) - 1))

    pb.onnx.export(pairs, pb.zeros(4, 3), path, dynamic_batch=True)
    assert_same(run_file(path, x := pb.randn(10, 3)), pairs(x))
    for function in (
        lambda x: x / len(x),
        lambda x: sum(x.unbind()),
        lambda x: (x @ x.T).flatten(),
    ):
        with pytest.raises(pb.PullbackError, match="batch cannot be dynamic"):
            pb.onnx.export(function, x, path, dynamic_batch=True)


def test_a_model_on_any_device_and_a_traced_program(device, path):
    model, x = SpatialTransformer().to(device), pb.randn(2, 2, 8, 9, device=device)
    for exported in (model, pb.trace(model, x), pb.jit(model)):
        pb.onnx.export(exported, [x], path)
        assert_same(run_file(path, x), model(x))


@pytest.mark.parametrize("reach", [pb.jit, lambda x: x.forward, lambda x: pb.jit(x.forward)])
def test_a_jitted_module_or_a_method_is_exported_as_the_module_is(reach, path):
    model, x = pb.nn.Sequential(pb.nn.BatchNorm1d(3), pb.nn.Dropout()), pb.randn(4, 3)
    pb.onnx.export(model, x, path)
    expected = path.read_bytes()
    pb.onnx.export(reach(model), x, path)
    assert (path.read_bytes(), model.training) == (expected, True)


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_a_module_that_caches_a_tensor_is_left_as_it_was(dynamic_batch, path):
    class Ramped(pb.nn.Module):
        ramp = None

        def forward(self, x):
            if self.ramp is None:
                self.ramp = pb.arange(x.shape[1]) * 0.5
            return x + self.ramp

    model, x = Ramped(), pb.randn(2, 3)
    pb.onnx.export(model, x, path, dynamic_batch=dynamic_batch)
    assert_same(run_file(path, x), model(x))


def test_a_loaded_model_is_exported_again_with_a_dynamic_batch(path):
    model, x = pb.nn.GroupNorm(2, 4), pb.randn(3, 4, 5)
    pb.onnx.export(model, x[:1], path, dynamic_batch=True)
    pb.onnx.export(pb.onnx.load(path), x[:1], path, dynamic_batch=True)
    assert_same(run_file(path, x), model(x))


def test_names_and_results_that_are_inputs_or_repeat(path):
    weight = pb.ones(2, requires_grad=True)
    x, unused = pb.tensor([1.0, 2.0]), pb.zeros(3)
    names = {"input_names": ["v1", "größe"], "output_names": ["a", "parameter0", "c", "d"]}
    pb.onnx.export(lambda x, _: {1: x, 2: [x * weight] * 2, 3: weight}, (x, unused), path, **names)
    assert_same(run_file(path, x, unused), [x, x, x, weight])
    loaded = pb.onnx.load(path)
    assert [loaded.input_names, loaded.output_names] == [*names.values()]
    assert len(list(loaded.parameters())) == 1


def test_an_unknown_composite_is_written_as_its_parts(path):
    class Spread(Composite, frozen=True):
        def infer(self, x):
            return pb.ir.Max((0,)).infer(x)

        def decompose(self, e, x):
            return e(pb.ir.Max((0,)), x) - e(pb.ir.Min((0,)), x)

    x = pb.tensor([1.0, 5.0, 2.0])
    pb.onnx.export(lambda x: dispatch.apply(Spread(), x), x, path)
    assert run_file(path, x) == [4]


def test_a_gradient_inside_the_model(path):
    def slope(x):
        return pb.grad(pb.gelu(x[1::2] * x[:3]).sum(), x)[0]

    pb.onnx.export(slope, x := pb.randn(7, requires_grad=True), path)
    assert_same(run_file(path, x), slope(x))


def test_random_numbers_are_drawn_by_the_runtime(path):
    pb.manual_seed(3)
    expected = pb.rand(2).tolist()
    pb.manual_seed(3)
    pb.onnx.export(lambda x: x + pb.randn_like(x) * 2, x := pb.zeros(4000), path)
    assert pb.rand(2).tolist() == expected
    model = pb.onnx.load(path)
    assert [run_file(path, x)[0].std(), model(x).std().item()] == pytest.approx([2, 2], abs=0.2)
    assert not model(x).equal(model(x))


def test_modules_that_a_function_calls_are_evaluated_too(path):
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), pb.randn(6, 4)
    pb.onnx.export(lambda x: model(x) * 2, x, path)
    assert all(module.training for module in model.modules())
    np.testing.assert_allclose(run_file(path, x)[0], (model.eval()(x) * 2).numpy(), rtol=1e-5)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_state_that_a_file_would_forget_is_refused(path, is_replaced):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", pb.zeros(2))

        def forward(self, x):
            if is_replaced:
                self.total = self.total + x
            else:
                self.total.assign(self.total + x)
            return self.total

    model = Running()
    with pytest.raises(pb.PullbackError, match="changes a tensor that it keeps"):
        pb.onnx.export(model, pb.ones(2), path)
    assert model.total.tolist() == [0, 0]


@pytest.mark.parametrize(
    "body",
    [
        "on = Constant<value = bool {1}>() y = Dropout(x, , on)",
        "y, m, v = BatchNormalization<training_mode = 1>(x, one, one, one, one)",
    ],
)
def test_a_graph_for_training_cannot_pretend_to_evaluate(body):
    head = '<ir_version: 9, opset_import: ["" : 20]> g (float[8,1] x) => (float[8,1] y)'
    model = pb.onnx.load(onnx.parser.parse_model(f"{head} <float[1] one = {{1}}> {{ {body} }}"))
    x = pb.randn(8, 1)
    assert model(x).shape == x.shape
    with pytest.raises(pb.PullbackError, match="fixed in training mode"):
        model.eval()(x)


def test_a_failure_leaves_the_old_file_and_the_model_as_they_were(path):
    path.write_bytes(b"old")
    x = pb.ones(1, 1, 4, 4, requires_grad=True)

    def backward(x):
        return pb.grad(pb.avg_pool2d(pb.max_pool2d(x, 2), 2).square().sum(), x)

    for arguments, options, message in [
        ((backward, x, path), {}, "no ONNX form: AvgPoolBackward, MaxPoolBackward"),
        ((lambda x: x * x.sum().item(), x, path), {}, "cannot read a tensor"),
        ((lambda x: 3, x, path), {}, "must return tensors"),
        ((pb.relu, x.numpy(), path), {}, "pullback tensor"),
        ((pb.relu, x, path), {"input_names": ["a", "b"]}, "a list of 1"),
        ((pb.relu, x, path), {"input_names": ["a"], "output_names": ["a"]}, "distinct names"),
        ((pb.relu, x, path.parent / "missing" / "model.onnx"), {}, "cannot write"),
        ((model := nn.Conv2d(2, 2, 1), x, path), {}, "must have 2 channels"),
    ]:
        with pytest.raises(pb.PullbackError, match=message):
            pb.onnx.export(*arguments, **options)
    assert (list(path.parent.iterdir()), path.read_bytes(), model.training) == (
        [path],
        b"old",
        True,
    )
