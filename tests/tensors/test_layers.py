"""Each layer against PyTorch's of the same name and options."""

import inspect

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import nn
from table import assert_close

LINE, IMAGE, VOLUME = (3, 4, 9), (3, 4, 8, 6), (3, 4, 4, 6, 5)
LAYERS = [
    ("Linear", (9, 5), LINE),
    ("Linear", (9, 5, False), LINE),
    ("Conv1d", (4, 6, 4, 1, "same", 1, 2, True, "circular"), LINE),
    ("Conv2d", (4, 6, (3, 2), 2, (1, 2), 1, 1, False, "reflect"), IMAGE),
    ("Conv3d", (4, 6, 3, 1, 1), VOLUME),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), LINE),
    ("ConvTranspose2d", (4, 6, 2, 2), IMAGE),
    ("ConvTranspose3d", (4, 2, 1), VOLUME),
    ("BatchNorm1d", (4, 1e-3, None), (7, 4)),
    ("BatchNorm2d", (4,), IMAGE),
    ("BatchNorm3d", (4, 1e-5, 0.1, False, False), VOLUME),
    ("InstanceNorm1d", (4,), LINE[1:]),
    ("InstanceNorm2d", (4, 1e-5, 0.3, True, True), IMAGE),
    ("InstanceNorm3d", (4,), VOLUME),
    ("GroupNorm", (2, 4), IMAGE),
    ("GroupNorm", (2, 4, 1e-5, False), (7, 4)),
    ("LayerNorm", (9, 1e-5, True, False), LINE),
    ("PReLU", (4,), IMAGE),
    ("MaxPool2d", (3, 2, 1, 1, False, True), IMAGE),
    ("AvgPool2d", (2,), IMAGE),
    ("AdaptiveAvgPool2d", (1,), IMAGE),
    ("AdaptiveMaxPool1d", (4,), LINE),
    ("Upsample", (None, 2, "bilinear", True), IMAGE),
    ("PixelShuffle", (2,), IMAGE),
    ("ReflectionPad2d", (2,), IMAGE),
    ("ReplicationPad3d", ((1, 0, 2, 1, 0, 3),), VOLUME),
    ("ZeroPad1d", ((1, 2),), LINE),
    ("Flatten", (), IMAGE),
    ("Unflatten", (2, (3, 3)), LINE),
    ("Identity", (1, 2), LINE),
    ("Softmax", (1,), LINE),
    ("LeakyReLU", (0.2, True), LINE),
    ("ReLU", (True,), LINE),
]


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[name].numpy(), value.numpy(), 1e-5, name)


@pytest.mark.parametrize(("name", "options", "shape"), LAYERS, ids=[row[0] for row in LAYERS])
def test_a_layer_trains_and_evaluates_as_pytorchs_does(name, options, shape):
    rng = np.random.default_rng(0)
    ours, theirs = getattr(nn, name)(*options), getattr(torch.nn, name)(*options)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    for training in (True, True, False):
        values = rng.normal(1, 2, shape).astype(np.float32)
        out = ours.train(training)(pb.tensor(values))
        assert_close(
            out.numpy(), theirs.train(training)(torch.tensor(values)).numpy(force=True), 1e-5
        )
    assert_same_state(ours, theirs)
    assert repr(ours).startswith(f"{name}(")


def test_layers_take_pytorchs_arguments_with_its_defaults():
    unsupported = {"size_average", "reduce", "max_norm", "norm_type", "scale_grad_by_freq",
                   "sparse", "_freeze", "min_value", "max_value", "args", "kwargs"}  # fmt: skip
    for name in set(nn.__all__) - {"init", "utils"}:
        layer = getattr(nn, name)
        if name in ("Parameter", "Sequential", "Identity"):
            continue
        ours = inspect.signature(layer).parameters
        theirs = inspect.signature(getattr(torch.nn, name)).parameters
        theirs = {key: p for key, p in theirs.items() if key not in unsupported}
        assert {key: ours[key].default for key in theirs} == {
            key: p.default for key, p in theirs.items()
        }, name
        in_order = [key for key, p in ours.items() if p.kind != p.KEYWORD_ONLY]
        assert in_order == list(theirs)[: len(in_order)], name


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Linear(50, 900),
        lambda nn: nn.Conv2d(30, 900, 3, groups=3),
        lambda nn: nn.ConvTranspose2d(30, 900, 2),
        lambda nn: nn.Embedding(4, 3000, padding_idx=-1),
        lambda nn: nn.BatchNorm2d(3),
        lambda nn: nn.PReLU(),
    ],
)
def test_initial_weights_have_pytorchs_distribution(make):
    pb.manual_seed(0), torch.manual_seed(0)
    theirs = make(torch.nn).state_dict()
    for name, value in make(nn).state_dict().items():
        ours, expected = (
            np.quantile(x.numpy(), [0.05, 0.3, 0.5, 0.95]) for x in (value, theirs[name])
        )
        assert_close(ours, expected, 0.12, name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("kaiming_uniform_", {"a": 2.0}),
        ("xavier_normal_", {"gain": 2.0}),
        ("xavier_uniform_", {}),
    ],
)
def test_init_has_pytorchs_spread_and_keeps_the_layout(name, options):
    pb.manual_seed(0), torch.manual_seed(0)
    weight = nn.Conv2d(20, 200, 3).to(memory_format=pb.channels_last).weight
    expected = getattr(torch.nn.init, name)(torch.empty(weight.shape), **options)
    assert getattr(nn.init, name)(weight, **options) is weight
    assert weight.numpy().std() == pytest.approx(expected.std().item(), rel=0.02)
    assert weight.is_contiguous(pb.channels_last)


def test_a_transposed_convolution_takes_its_output_size():
    layer, x = nn.ConvTranspose2d(4, 6, 2, 2), pb.ones(IMAGE)
    assert layer(x, output_size=(17, 12)).shape == (3, 6, 17, 12)
    with pytest.raises(ValueError, match=r"at least \[16, 12\]"):
        layer(x, output_size=(18, 12))


def test_a_loss_keeps_its_weights_as_state():
    loss = nn.CrossEntropyLoss(pb.tensor([1.0, 3.0]), reduction="sum")
    assert list(loss.state_dict()) == ["weight"]
    assert loss(pb.zeros(2, 2), pb.tensor([0, 1])).item() == pytest.approx(4 * np.log(2))


def test_an_ignored_class_has_no_loss_and_no_gradient():
    x = pb.zeros(3, 2, requires_grad=True)
    losses = pb.cross_entropy(x, pb.tensor([1, -100, 0]), reduction="none")
    np.testing.assert_allclose(losses.numpy(), [np.log(2), 0, np.log(2)], rtol=1e-6)
    assert not pb.grad(pb.cross_entropy(x, pb.tensor([-100] * 3)), x)[0].numpy().any()


def test_dropout_scales_repeats_and_stops_in_evaluation(device):
    x, layer = pb.ones(50, 40, 5, device=device, requires_grad=True), nn.Dropout(0.75)
    pb.manual_seed(3)
    out, other = layer(x), layer(x)
    assert set(out.numpy().flat) == {0, 4}
    assert out.numpy().mean() == pytest.approx(1, abs=0.06)
    assert not pb.equal(out, other)
    assert pb.equal(pb.grad(out.sum(), x)[0], out)
    pb.manual_seed(3)
    assert pb.equal(layer(x.cpu()), out.cpu())
    assert layer.eval()(x) is x
    assert not pb.dropout(x, 1.0).numpy().any()
    assert set(nn.Dropout1d(0.5)(x).sum(2).numpy().flat) == {0, 10}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "groups must divide"),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), "needs a stride of 1"),
        (lambda: nn.Linear(2.5, 3), "must be integers"),
        (lambda: nn.GroupNorm(3, 4), "must divide 4 channels"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.AvgPool2d(size=2), "AvgPool2d: takes"),
        (lambda: nn.BatchNorm2d(4)(pb.ones(LINE)), "must have 4 axes"),
        (lambda: nn.BatchNorm2d(5)(pb.ones(IMAGE)), r"running_mean of shape \(4,\)"),
        (lambda: nn.BatchNorm1d(4)(pb.ones(1, 4)), "more than one value"),
        (lambda: nn.LayerNorm(4)(pb.ones(LINE)), "must end in"),
        (lambda: nn.LayerNorm(9)(pb.ones(LINE).double()), "float64 input and a float32 weight"),
        (lambda: pb.batch_norm(pb.ones(LINE), None, None), "needs running_mean"),
        (lambda: pb.softmax(pb.arange(3), 0), "takes floats"),
        (lambda: pb.cross_entropy(pb.ones(3, 4), pb.ones(3)), "must be integers"),
        (lambda: pb.cross_entropy(pb.ones(3, 4), pb.arange(4)), r"of shape \(3,\)"),
        (lambda: pb.binary_cross_entropy(pb.ones(3, 1), pb.ones(3)), "the input's shape"),
        (lambda: pb.scaled_dot_product_attention(*[pb.ones(3)] * 3), "2 axes or more"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_an_empty_batch_passes_through_and_leaves_the_statistics():
    norm, x = nn.BatchNorm2d(4), pb.ones(0, 4, 3, 3, requires_grad=True)
    nn.Sequential(norm, nn.GroupNorm(2, 4), nn.Softmax(0))(x).sum().backward()
    assert (x.grad.shape, norm.weight.grad.tolist()) == (x.shape, [0] * 4)
    assert norm.running_var.tolist() == [1] * 4
