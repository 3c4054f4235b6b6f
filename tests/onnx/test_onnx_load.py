"""Loaded models: their state, their gradients, old opsets, and files that are wrong."""

import copy
import io
import itertools
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import table

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def parsed(text, opset=18, functions="", **initialisers):
    imports = f'<ir_version: 9, opset_import: ["" : {opset}, "own" : 1]>'
    model = onnx.parser.parse_model(f"{imports} graph {text} {functions}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initialisers.items()
    )
    return model


def one_node(op, opset, *constants, rank=4, **attributes):
    """A model of one node. Its first input is the model's, and the others are initialisers."""
    named = {f"c{i}": x for i, x in enumerate(constants) if x is not None}
    inputs = ["x", *(f"c{i}" * (x is not None) for i, x in enumerate(constants))]
    model = parsed(f"(float[{','.join('?' * rank)}] x) => (float[] y) {{}}", opset, **named)
    model.graph.node.append(onnx.helper.make_node(op, inputs, ["y"], **attributes))
    return model


def assert_matches_onnxruntime(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"x": x}
    )
    table.assert_close(
        pb.onnx.load(model)(pb.tensor(x)).numpy(), expected, 1e-5, str(model.graph.node)
    )


class Hybrid(torch.nn.Module):
    """Convolutions, resizing, a spatial transformer and attention, with sizes read from inputs."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU6(), nn.BatchNorm2d(4))
        self.up = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.ConvTranspose2d(4, 4, 2, 2))
        self.locate, self.norm = nn.Linear(4, 6), nn.LayerNorm(4)
        self.project = nn.Linear(4, 12)
        self.stem[2].running_var += 1

    def forward(self, x):
        x = self.stem(x)
        x = x + F.interpolate(self.up(x), x.shape[2:], mode="bilinear")
        grid = torch.tanh(
            x[:, :2].permute(0, 2, 3, 1) + self.locate(x.mean((2, 3)))[:, None, None, :2]
        )
        x = F.grid_sample(F.interpolate(x, scale_factor=2.0), grid, align_corners=False)
        tokens = self.norm(F.pad(x, (1, 0, 0, 1), "reflect").flatten(2).transpose(1, 2))
        heads = self.project(tokens).view(x.size(0), -1, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return F.gelu(F.scaled_dot_product_attention(*heads.unbind())).pow(2), grid


@pytest.fixture(scope="module")
def hybrid():
    torch.manual_seed(0)
    model, file = Hybrid().eval(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        free = {"x": {0: "batch", 2: "height", 3: "width"}}
        options = {"input_names": ["x"], "dynamic_axes": free, "do_constant_folding": False}
        torch.onnx.export(
            model, torch.ones(1, 3, 4, 4), file, dynamo=False, opset_version=16, **options
        )
    return model.double(), file.getvalue()


def test_a_model_from_pytorch_has_its_values_and_gradients(hybrid, device, is_software):
    if is_software:
        pytest.skip("a whole ONNX model takes too long on a software adapter")
    reference, data = hybrid
    model, x = pb.onnx.load(data, device=device), floats(2, 3, 5, 6)
    ours, theirs = (
        pb.tensor(x, device=device).requires_grad_(),
        torch.tensor(x).double().requires_grad_(),
    )
    outputs, expected = model(ours), reference(theirs)
    assert isinstance(outputs, tuple)
    names = [name for name, _ in model.named_parameters()]
    assert set(names) == dict(reference.named_parameters()).keys()
    assert "stem.2.running_var" in dict(model.named_buffers())
    grads = pb.grad(outputs[0].sum(), [ours, *model.parameters()])
    wanted = torch.autograd.grad(expected[0].sum(), [theirs, *map(reference.get_parameter, names)])
    for a, b in zip([*outputs, *grads], [*expected, *wanted], strict=True):
        table.assert_close(a.numpy(), b.detach().numpy(), 2e-4)


@pytest.mark.slow
def test_shape_arithmetic_does_not_stop_jit_or_trace(hybrid):
    model = pb.onnx.load(hybrid[1])
    compiled = pb.jit(model)
    for shape in [(2, 3, 5, 6), (1, 3, 5, 6), (2, 3, 5, 6)]:
        x = pb.tensor(floats(*shape))
        with pb.no_grad():
            table.assert_close(compiled(x)[0].numpy(), model(x)[0].numpy(), 1e-5)
    assert len(compiled.graphs) == 2
    assert pb.int64 not in {out.dtype for node in pb.trace(model, x).nodes for out in node.outputs}


AFFINE = """(float[n, 2] x) => (float[n, 2] y) {
    k = Constant<value_float = 3.0>()  s = Mul(w, k)  y = Mul(x, s)
}"""


def test_it_is_a_module_like_any_other(device):
    model = pb.onnx.load(parsed(AFFINE, w=np.float32([1, 2])))
    x = pb.ones(1, 2)
    model(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    optimiser = pb.optim.SGD(model.parameters(), lr=1 / 3)
    pb.jit(lambda: (model(x=x).sum().backward(), optimiser.step()))()
    assert model(x).tolist() == [[0, 3]]
    assert [other(x).tolist() for other in copies] == [[[3, 6]]] * 2
    model.load_state_dict(copies[0].state_dict())
    out = model.to(device, pb.float16)(x.to(device, pb.float16))
    assert (out.tolist(), out.dtype, out.device) == ([[3, 6]], pb.float16, device)


def test_settings_are_not_parameters_and_names_hide_nothing():
    text = """(float[1, 1, 2] x) => (float[] y, float[] training) {
        scales = Add(half, half)  big = Resize(x, , scales)  p = Pow(big, two)  y = Mul(p, forward)
    }"""
    one, half = np.float32([1]), np.float32([0.5, 0.5, 1])
    model = pb.onnx.load(parsed(text, half=half, two=one * 2, forward=one, training=one))
    assert list(model.state_dict()) == ["forward_", "training_"]
    y, weight = pb.jit(model)(pb.tensor([[[-1.0, 3.0]]]))
    assert (y.tolist(), weight.tolist()) == ([[[1, 1, 9, 9]]], [1])


def test_the_numbers_in_a_pytorch_program_are_not_trained():
    text = "(float[2] x) => (float[] y) { a = Mul(x, scale)  b = Max(a, val_3)  y = Mul(b, val_4) }"
    model = parsed(text, scale=np.float32(2), val_3=np.float32(-np.inf), val_4=floats(2))
    model.producer_name = "pytorch"
    assert [name for name, _ in pb.onnx.load(model).named_parameters()] == ["scale", "val_4"]


def test_local_functions_and_branches():
    text = """(float[?] x) => (float[] y) {
        n = Size(x)  one = Constant<value_int = 1>()  single = Equal(n, one)
        y = If(single) <then_branch = a () => (float[] t) { t = Squeeze(x) },
                        else_branch = b () => (float[] e) { e = own.Twice(w) }>
    }"""
    twice = '<domain: "own", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }'
    model = pb.jit(pb.onnx.load(parsed(text, functions=twice, w=np.float32([2]))))
    assert (model(pb.ones(1)).tolist(), model(pb.ones(3)).tolist()) == (1, [4])


IMAGE = floats(2, 4, 5, 7)
SCALES = np.float32([1, 1, 1.5, 0.6])


@pytest.mark.parametrize(
    "model",
    [
        one_node("Softmax", 11),
        one_node("LogSoftmax", 7, axis=-2),
        one_node("Clip", 7, min=-0.5),
        one_node("Pad", 7, pads=[0, 0, 1, 2, 0, 1, 0, 0], value=2.0),
        one_node("Pad", 13, np.array([0, 0, -1, 2, 0, 0, 2, -3]), mode="reflect"),
        one_node("Slice", 9, starts=[1, -4], ends=[9, -1], axes=[2, 3]),
        one_node("Slice", 13, *np.array([[-99, 3], [-999, -(2**63)], [2, 3], [-1, -2]])),
        one_node("Unsqueeze", 11, axes=[-1, 0]),
        one_node("ReduceMean", 11, axes=[-1, 1], keepdims=0),
        one_node("Upsample", 7, scales=[1.0, 1.0, 2.0, 2.5], mode="linear"),
        one_node("Upsample", 9, np.float32([1, 1, 3, 1.5])),
        one_node("Resize", 10, SCALES),
        one_node("Resize", 10, SCALES, mode="linear"),
        one_node(
            "Resize", 11, SCALES[:0], SCALES, coordinate_transformation_mode="tf_half_pixel_for_nn"
        ),
        one_node("BatchNormalization", 7, *abs(floats(4, 4, 5, 7)), spatial=0),
        one_node("GroupNormalization", 21, *floats(2, 4), num_groups=2),
        one_node("GridSample", 16, floats(2, 3, 3, 2), mode="bicubic", padding_mode="reflection"),
        one_node("Dropout", 7, ratio=0.5),
        one_node("Conv", 11, floats(2, 2, 2, 3), group=2, strides=[2, 3], auto_pad="SAME_UPPER"),
        one_node("Conv", 11, floats(2, 4, 2, 3), dilations=[2, 1], pads=[3, 0, 1, 2]),
        one_node("ConvTranspose", 11, floats(4, 1, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
        one_node("ConvTranspose", 11, floats(4, 1, 3, 3), strides=[2, 2], output_shape=[10, 14]),
        one_node("MaxRoiPool", 7, np.float32([[1, 1, 0, 6, 3]]), pooled_shape=[2, 3]),
        one_node("Einsum", 12, floats(7, 7, 3), floats(3, 1), equation="...ij,jjk,kl->l...i"),
    ],
    ids=lambda model: f"{model.graph.node[0].op_type}-{model.opset_import[0].version}",
)
def test_old_opsets_and_attributes_that_the_node_tests_miss(model):
    assert_matches_onnxruntime(model, IMAGE)


@pytest.mark.parametrize(
    ("op", "options"),
    [("MaxPool", {}), *(("AveragePool", {"count_include_pad": n}) for n in (0, 1))],
)
def test_pools_with_uneven_padding(op, options):
    for ceil_mode, dilations in itertools.product((0, 1), ([1, 1], [1, 2])):
        if ceil_mode and 2 in dilations and options.get("count_include_pad"):
            continue  # Here onnxruntime differs from ONNX's node tests.
        window = {"kernel_shape": [3, 3], "strides": [3, 2], "pads": [2, 0, 0, 1]}
        model = one_node(op, 19, ceil_mode=ceil_mode, dilations=dilations, **window, **options)
        assert_matches_onnxruntime(model, IMAGE)


@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize_in_every_mode(transformation):
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = [{"nearest_mode": name} for name in roundings] + [{"mode": "linear"}, {"mode": "cubic"}]
    modes += [{"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1, "antialias": 1}]
    for options, target in itertools.product(modes, [(SCALES,), (None, np.array([2, 4, 10, 4]))]):
        options |= {"coordinate_transformation_mode": transformation}
        assert_matches_onnxruntime(one_node("Resize", 19, None, *target, **options), IMAGE)


def test_resize_from_pytorch_is_one_op(hybrid):
    program = pb.trace(pb.onnx.load(hybrid[1]), pb.zeros(2, 3, 5, 6))
    names = [node.op.name for node in program.nodes]
    assert (names.count("Interpolate"), names.count("Gather")) == (2, 0)


def test_one_error_names_all_that_is_unsupported():
    text = """(float[2] x, int8[2] q) => (float[] y) {
        a = Det(x)  b = own.Magic(a)  c = Det(b)  d = Cast<to = 8>(c)  e = Add(d, d)
        y = If(e) <then_branch = t () => (float[] u) { u = LSTM(x) },
                   else_branch = f () => (float[] v) { v = Gelu(x) }>
    }"""
    with pytest.raises(pb.PullbackError) as caught:
        pb.onnx.load(parsed(text, opset=6))
    assert str(caught.value).split("lacks: ")[1].split(", ") == [
        "Add before opset 7 (see onnx.version_converter)", "Det", "Gelu in opset 6", "LSTM",
        "int8 tensors", "own.Magic", "string tensors",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed("(float[2] x) => (float[] y) { y = Relu(z) }"), "reads 'z'"),
        (parsed("(float[2] x) => (float[] y) { z = Relu(x) }"), "reads 'y'"),
        (parsed("(float[2] x) => (float[] y) { y = Relu(x, x) }"), "2 inputs"),
        (parsed("(float[2] x) => (float[] y) { y = Relu<slope = 1>(x) }"), "'slope'"),
        (parsed("(float[2] x) => (float[] y) { y = Concat(x) }"), "lacks the attribute 'axis'"),
        (parsed("(float[2] x) => (float[] y) { y = Relu(x) }", 999), "opset 999"),
        (parsed("(float[2] x) => (float[] y) { y = Squeeze(x, a) }", a=[5]), "Squeeze node 'y'"),
        (parsed("(float[2] x) => (float[] y) { y = Add(x, w) }", w=floats(3)), "Add node 'y'"),
        (parsed("(float[3] x) => (float[] y) { y = Relu(x) }"), r"'x' must have shape \(3,\)"),
        (parsed("(int64[2] x) => (int64[] y) { y = Abs(x) }"), "'x' must be int64"),
        (parsed("(float[2] x, float[2] z) => (float[] y) { y = Add(x, z) }"), r"\['x', 'z'\]"),
        (b"", "not ONNX"),
        (b"\x89PNG\r\n", "not ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("no such file.onnx", "cannot read"),
        (3, "takes a path"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(model, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.onnx.load(model)(pb.ones(2))


def test_a_damaged_file_loads_or_raises_clearly():
    data = parsed(AFFINE, w=np.float32([1, 2])).SerializeToString()
    cut = [data[:end] for end in range(len(data))]
    changed = [
        data[:i] + bytes([data[i] ^ bit]) + data[i + 1 :]
        for i in range(len(data))
        for bit in (1, 8, 128)
    ]
    refused = 0
    for damaged in cut + changed:
        try:
            pb.onnx.load(damaged)(pb.ones(1, 2))
        except pb.PullbackError:
            refused += 1
    assert refused > 2 * len(data)


def test_external_data(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model = parsed(AFFINE, w=np.float32([1, 2]))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert pb.onnx.load(path)(pb.ones(1, 2)).tolist() == [[3, 6]]
    with pytest.raises(pb.PullbackError, match="by its path"):
        pb.onnx.load(path.read_bytes())

    cache = tmp_path / "cache"  # As Hugging Face's, it links to both.
    cache.mkdir()
    for name in ("model.onnx", "weights"):
        (cache / name).symlink_to(path.with_name(name))
    assert pb.onnx.load(cache / "model.onnx")(pb.ones(1, 2)).tolist() == [[3, 6]]

    (outside := tmp_path / "outside").write_bytes(bytes(8))
    path.with_name("link").symlink_to(outside)
    path.with_name("short").write_bytes(bytes(7))
    refusals = dict.fromkeys(["../outside", str(outside), "link"], "outside the model's folder")
    for location, message in (refusals | {"short": "its 8 bytes", "gone": "no such file"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(pb.PullbackError, match=message):
            pb.onnx.load(path)


def test_constants_that_are_folded_under_autocast_keep_their_precision():
    text = """(float[1] x) => (float[1] y) {
        a = Constant<value = float[1, 1] {1.001}>()
        square = MatMul(a, a)
        y = Mul(x, square)
    }"""
    model = pb.onnx.load(parsed(text))
    with pb.autocast("cpu"):
        model(pb.ones(1))
    assert model(pb.ones(1)).item() == pytest.approx(1.001**2)
