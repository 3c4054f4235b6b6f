"""In-place ops, views and snapshots give PyTorch's answer or a clear error."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import pullback as pb
import table
from cases import CASES
from pullback.tensors.links import root_of

eager_and_compiled = pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])


def ramp(m, *shape, device="cpu"):
    return m.arange(float(np.prod(shape)), device=device).reshape(shape).clone()


def spatial_transformer(m, x):
    places = x.sin() + 1
    for i in range(2):
        places[:, i, ...] = 2 * (places[:, i, ...] / 2 - 0.5)
    return m.grid_sample(x, places.permute(0, 2, 3, 1)[..., [1, 0]], align_corners=True)


def row_of_a_tensor(m, x):
    y = x * 1
    row = y[0]
    row += 1
    y *= y[1].clone()
    return y.square() + row


def relu_in_place(m, x):
    y = x - 1
    return m.nn.ReLU(inplace=True)(y) * y


def filled_by_rows(m, x):
    out = m.zeros_like(x)
    for at, row in enumerate(x):
        out[at] = row.cos() * at
    return out


def rows_changed_in_turn(m, x):
    y = x * 1
    for at in range(1, 2):
        y[at] += y[at - 1].sin()
    return y * x


def masked(m, x):
    y = x.clone()
    y[y > 1.5] = 0.5
    y[:, x[0, :, 0, 0] < 0.3] = x[:, :1].square()
    return y.square()


def clamped_through_data(m, x):
    y = x * 2
    y.data.clamp_(max=1.0)
    return y.square()


def zeroed(m, x):
    return (x * 2).zero_().exp() + x.sin()


def contiguous_is_a_copy_only_after_a_permutation(m, x):
    y, turned = x * 1, x.mT * 2
    y.contiguous().mul_(3)
    y.mT.contiguous().zero_()
    y.mT.reshape(-1).zero_()
    turned.reshape(-1).zero_()
    turned.mT.flatten(1).add_(1)
    return y * turned.mT


def sampled_features_are_viewed(m, x):
    """The engine lays these out channels-last, and PyTorch does not."""
    out = spatial_transformer(m, x).repeat(1, 4, 1, 1)
    out = m.grid_sample(out, x.permute(0, 2, 3, 1).repeat(1, 2, 2, 1).sin(), align_corners=True)
    out.reshape(2, -1)[:, 5:40] *= 2
    return out


@eager_and_compiled
@pytest.mark.parametrize(
    "program",
    [spatial_transformer, row_of_a_tensor, relu_in_place, filled_by_rows, rows_changed_in_turn,
     masked, clamped_through_data, zeroed, contiguous_is_a_copy_only_after_a_permutation,
     sampled_features_are_viewed],
)  # fmt: skip
def test_values_and_derivatives_are_pytorchs(program, wrap, device):
    samples = program in (spatial_transformer, sampled_features_are_viewed)
    row = table.case(program.__name__, program, (2, 2, 3, 4), second_order=not samples)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        table.check(row, pb.float32, device, wrap=wrap)


@eager_and_compiled
def test_writes_reach_arguments_and_captured_tensors(wrap, device):
    def scenario(m, wrap, device):
        x, kept = ramp(m, 3, 2, device=device) + 1, ramp(m, 2, device=device)
        last, flat = x[2], x.view(-1)

        @wrap
        def change(row, whole):
            row += kept
            kept.mul_(whole[0])
            return row, whole[1:]

        for at in (0, 0, 1):
            row, tail = change(x[at], x)
            row[0] += 1
            tail[-1] = -at
        assert wrap(lambda x: x.neg_())(x) is x
        return [y.tolist() for y in (x, kept, last, flat)]

    assert scenario(pb, wrap, device) == scenario(torch, lambda fn: fn, "cpu")


@eager_and_compiled
def test_a_write_to_an_argument_has_a_gradient_outside(wrap):
    w = pb.tensor([1.0, -2.0], requires_grad=True)
    rectify = wrap(lambda y: y.mul_(w).relu_().sum())
    for _ in range(2):
        rectify(y := w * w)
        (slope,) = pb.grad(y.sum(), w, create_graph=True)
        assert (slope.tolist(), pb.grad(slope.sum(), w)[0].tolist()) == ([3, 0], [6, 0])
    with pytest.raises(pb.PullbackError, match="cannot change a leaf"):
        rectify(w)


@eager_and_compiled
def test_a_view_that_was_taken_once_follows_training(wrap, device):
    w = pb.ones(2, device=device, requires_grad=True)
    view, optimiser = w.view(1, 2), pb.optim.SGD([w], 0.25)

    @wrap
    def step():
        optimiser.zero_grad()
        view.square().sum().backward()
        optimiser.step()

    for _ in range(20):
        step()
    assert w.tolist() == view[0].tolist() == [2.0**-20] * 2


@eager_and_compiled
def test_gradients_buffers_and_state_change_through_other_names(wrap):
    model = pb.nn.BatchNorm1d(2)
    optimiser = pb.optim.SGD(model.parameters(), 1, momentum=0.5)
    model(ramp(pb, 3, 2)).sum().backward()
    optimiser.step()

    @wrap
    def scale():
        for x in (model.bias.grad, model.running_var, *optimiser.state[model.bias].values()):
            x /= 4

    scale()
    found = model.bias.grad, model.running_var, optimiser.state[model.bias]["momentum_buffer"]
    assert [x[0].item() for x in found] == pytest.approx([0.75, 1.3 / 4, 0.75])


@eager_and_compiled
def test_a_moving_average_is_written_through_a_state_dict(wrap):
    model, average = pb.nn.Linear(2, 2), pb.nn.Linear(2, 2)
    expected = 0.25 * average.weight.numpy() + 0.75 * model.weight.numpy()

    @wrap
    def update():
        for name, x in average.state_dict().items():
            x.mul_(0.5).add_(model.state_dict()[name], alpha=0.5)

    update()
    update()
    np.testing.assert_allclose(average.weight.numpy(), expected, rtol=1e-5)


def test_one_parameters_count_of_steps_can_be_reset():
    found = []
    for m in (pb, torch):
        a, b = (m.ones(2, requires_grad=True) for _ in range(2))
        optimiser = m.optim.Adam([a, b], 0.1)
        for number in range(4):
            (a * b).sum().backward()
            optimiser.step()
            if number == 1:
                optimiser.state[b]["step"].zero_()
        found.append([*a.tolist(), *b.tolist()])
    assert found[0] == pytest.approx(found[1])


def test_a_snapshot_keeps_its_value_and_writes_through_until_its_source_changes():
    layer = pb.nn.Linear(2, 4)
    pb.nn.init.constant_(layer.bias.detach()[2:], -2)
    layer.weight.detach().assign(pb.ones(4, 2))
    best = layer.state_dict()
    assert (layer.bias[2:].tolist(), layer.weight.sum().item()) == ([-2, -2], 8)
    layer.weight.data.zero_()
    assert best["weight"].sum().item() == 8
    for stale in (best["weight"], best["weight"][0], best["weight"].detach()):
        with pytest.raises(pb.PullbackError, match="has changed since"):
            stale += 1
    assert best["weight"].sum().item() == 8
    pb.nn.Parameter(best["weight"]).data.add_(1)  # It starts afresh.
    assert layer.weight.sum().item() == 0


@eager_and_compiled
def test_a_gradient_that_was_read_earlier_is_a_snapshot(wrap):
    w = pb.ones(2, requires_grad=True)
    add = wrap(lambda: (w * 2).sum().backward())
    add()
    earlier = w.grad
    add()
    assert (earlier.tolist(), w.grad.tolist()) == ([2, 2], [4, 4])
    with pytest.raises(pb.PullbackError, match="has changed since"):
        earlier.zero_()
    w.grad = earlier
    w.grad /= 2
    assert w.grad.tolist() == [1, 1]


@pytest.mark.parametrize("m", [pb, torch], ids=["ours", "PyTorch's"])
def test_data_is_swapped_and_shared_as_in_pytorch(m):
    a, b = m.nn.Parameter(m.zeros(2)), m.nn.Parameter(m.ones(2))
    backup, first = a.data, a[0]
    a.data = b.data
    b.data += 1
    assert (a.tolist(), backup.tolist(), first.item()) == ([2, 2], [0, 0], 0)
    a.data = backup
    a.data, b.data = b.data, a.data
    a.data -= 1
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    source = m.zeros(3)
    shared = m.nn.Parameter(source)
    source += 5
    del source
    assert shared.tolist() == [5, 5, 5]


@eager_and_compiled
def test_data_can_be_set_in_a_step(wrap):
    w = pb.nn.Parameter(pb.ones(2))
    before, halve = w.data, wrap(lambda: setattr(w, "data", w.data * 0.5))
    halve()
    halve()
    assert (w.tolist(), before.tolist(), w.requires_grad) == ([0.25] * 2, [1, 1], True)


@pytest.mark.parametrize("strip", [lambda x: x.detach(), lambda x: x.data, pb.nn.Parameter])
def test_an_alias_with_no_history_keeps_none_alive(strip):
    y = pb.ones(2, requires_grad=True).exp().sum()
    kept, alive = strip(y), weakref.ref(y)
    del y
    gc.collect()
    assert alive() is None
    assert kept.item() == pytest.approx(2 * np.e)


def test_no_copy_or_snapshot_shares_memory_that_another_library_can_write():
    model, source = pb.nn.Linear(2, 2, bias=False), torch.ones(2, 2)
    model.load_state_dict({"weight": pb.from_dlpack(source)})
    borrowed = pb.from_dlpack(source)
    kept = [borrowed.detach(), borrowed.repeat(1, 1), pb.jit(pb.clone)(borrowed)]
    kept += [
        pb.pad(borrowed, (0, 0)),
        pb.zeros(2, 2).copy_(borrowed),
        pb.zeros(2, 2).assign(borrowed),
    ]
    source.zero_()
    kept += [model.state_dict()["weight"], copy.deepcopy(model).weight]
    loss, theirs = model.weight.square().sum(), torch.as_tensor(model.weight)
    kept += [model.state_dict()["weight"], copy.deepcopy(model).weight]
    theirs.zero_()
    assert [x.sum().item() for x in kept] == [4] * len(kept)
    assert pb.grad(loss, model.weight)[0].sum().item() == 8
    assert (model.weight.sum().item(), borrowed.T.sum().item()) == (0, 0)


def test_a_plan_writes_to_no_snapshot_of_its_output():
    out = pb.zeros(2, 1, 2, 2)
    before, x, w = out.detach(), pb.ones(1, 1, 2, 2), pb.ones(1, 1, 1, 1)
    for part in out.split(1):
        args = pb.plans.ConvArgs(x=x, weight=w, out=part)
        pb.plans.select(args).run(args)
    assert (out.sum().item(), before.sum().item()) == (8, 0)


def test_filling_by_rows_copies_no_more_than_each_row(device):
    out, row = pb.zeros(64, 4096, device=device), pb.ones(4096, device=device)
    block = out._array.block
    for at in range(8):
        out[at] = row
        out[at] *= at
        assert out._array.block is block
    snapshot = out.detach()
    out[9] = row
    assert (out.sum().item(), snapshot.sum().item()) == (29 * 4096, 28 * 4096)


def test_the_gradient_of_a_loop_over_rows_is_one_join():
    graph = pb.trace(
        lambda x: pb.grad(sum(row.sum() for row in x), x), pb.ones(50, 3, requires_grad=True)
    )
    assert sum(out.shape == (50, 3) for node in graph.nodes for out in node.outputs) <= 3


@eager_and_compiled
def test_where_positions_repeat_the_last_value_stays(wrap, device):
    places = np.random.default_rng(0).integers(-50, 50, 70_000)
    expected = np.zeros(50, np.float32)
    expected[places] = np.arange(70_000)
    x = pb.zeros(50, device=device)
    wrap(x.__setitem__)(pb.tensor(places, device=device), pb.arange(70_000.0, device=device))
    np.testing.assert_array_equal(x.numpy(), expected)


@eager_and_compiled
@pytest.mark.parametrize("index", [[0, 3], [True, True, True], [True, False, False]])
def test_an_assignment_that_does_not_fit_raises(wrap, index, device):
    x, index = pb.zeros(3, device=device), pb.tensor(index, device=device)
    with pytest.raises(pb.PullbackError):  # noqa: PT012 - a GPU raises at the next read.
        wrap(x.__setitem__)(index, pb.ones(2, device=device))
        x.numpy()


def test_a_mask_can_be_read_and_updated_eagerly(device):
    found = []
    for m, place in ((pb, device), (torch, "cpu")):
        x = ramp(m, 2, 3, 2, device=place)
        x[x > 6] *= 2
        x[1, [True, False, True], 0] = m.tensor([-1.0, -2.0], device=place)
        found.append([x[:, x[0, :, 0] > 1].tolist(), x[x < 3].tolist()])
    assert found[0] == found[1]


def test_each_in_place_method_is_pytorchs():
    names = [x for x in dir(pb.Tensor) if x.endswith("_") and hasattr(pb.Tensor, x[:-1])]
    others = {"add": (2,), "clamp": (0.3, 0.6), "lerp": ("y", 0.3), "addcmul": ("y", "y")}
    others |= {"cumsum": (0,), "masked_fill": ("mask", 2), "logical_and": ("mask",)}
    for name in sorted({*others, "neg", "sqrt", "sigmoid", "tril", "round"}):
        found = []
        for m in (pb, torch):
            x = ramp(m, 2, 3) / 7
            given = {"y": x.cos(), "mask": x > 0.3}
            part = x[:, :]
            assert (
                getattr(part, f"{name}_")(*(given.get(a, a) for a in others.get(name, ()))) is part
            )
            found.append(x.numpy())
        np.testing.assert_allclose(*found, rtol=1e-6, err_msg=name)
    assert [name for name in names if not hasattr(torch.Tensor, name)] == []


@pytest.mark.parametrize(
    "name", ["ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "CELU", "SiLU", "Mish", "Hardtanh",
             "Hardswish", "Hardsigmoid", "Dropout", "Dropout1d"],
)  # fmt: skip
def test_inplace_changes_the_input(name):
    x = pb.linspace(-3, 3, 40).reshape(1, 20, 2)
    pb.manual_seed(0)
    expected = getattr(pb.nn, name)()(x)
    pb.manual_seed(0)
    assert not x.equal(expected)
    assert getattr(pb.nn, name)(inplace=True)(x) is x
    assert x.equal(expected)


IDLE_CALLS = [
    lambda m, x: x.repeat(1, 1, 1, 1), lambda m, x: x.repeat_interleave(1, 0),
    lambda m, x: x.roll(0), lambda m, x: x.roll(0, 1), lambda m, x: x.flip(0),
    lambda m, x: m.cat([x]), lambda m, x: m.stack([x]), lambda m, x: m.pad(x, (0, 0)),
    lambda m, x: m.pad(x, (-1, 0)), lambda m, x: x.sum(0), lambda m, x: x.prod(0),
    lambda m, x: x.cumsum(0), lambda m, x: x.mean(0), lambda m, x: x.amax(0),
    lambda m, x: x.max(0).values, lambda m, x: x.diff(0), lambda m, x: x.nan_to_num(),
    lambda m, x: x.long().nan_to_num(), lambda m, x: m.interpolate(x, 2), lambda m, x: x ** 1,
    lambda m, x: m.avg_pool2d(x, 1), lambda m, x: m.max_pool2d(x, 1), lambda m, x: x.round(),
    lambda m, x: m.adaptive_avg_pool2d(x, 2), lambda m, x: m.pixel_shuffle(x, 1),
    lambda m, x: m.unfold(x, 1), lambda m, x: m.dropout(x, 0.0), lambda m, x: x[[0]],
    lambda m, x: x.float(), lambda m, x: x.clone(), lambda m, x: x.flatten(), lambda m, x: +x,
    lambda m, x: x.logsumexp(0), lambda m, x: x.unbind(1)[0], lambda m, x: x.chunk(2, 1)[1],
]  # fmt: skip


def test_results_alias_their_inputs_just_where_pytorchs_do():
    idle = [table.case(str(at), call, (1, 2, 2, 2)) for at, call in enumerate(IDLE_CALLS)]
    wrong = []
    for row in idle + [row for row in CASES[::3] if row.reference is None]:
        inputs = table.make_inputs(row, row.dtypes[0], "cpu")
        if pb.bfloat16 in [x.dtype for x in inputs]:
            continue
        theirs = [torch.tensor(x.numpy()) for x in inputs]
        inputs = [pb.tensor(x.numpy()) for x in inputs]
        places = {x.untyped_storage().data_ptr() for x in theirs if x.numel()}
        pairs = zip(
            *map(table.as_list, (row.function(pb, *inputs), table.reference(row, *theirs))),
            strict=True,
        )
        for ours, expected in pairs:
            is_alias = any(root_of(ours) is x for x in inputs)
            if ours.numel() and is_alias != (expected.untyped_storage().data_ptr() in places):
                wrong.append(row.name)
    assert wrong == []


@eager_and_compiled
def test_a_result_is_the_gradient_or_the_other_result_that_it_was_inside(wrap):
    w = pb.ones(2, requires_grad=True)

    def step():
        (y := w * 3).sum().backward()
        return w.grad, (z := y.detach() * 2), z[:1], y.detach() * 2

    grad, z, first, twin = wrap(step)()
    grad /= 3
    first += 1
    assert [x.tolist() for x in (w.grad, z, twin)] == [[1, 1], [7, 6], [6, 6]]


def test_long_chains_of_views_and_aliases_need_no_recursion():
    x = part = pb.zeros(1500)
    for _ in range(1499):
        part = part[1:].data
    part += 1
    assert x[-1].item() == x.sum().item() == 1


def test_a_step_with_in_place_ops_is_traced_once():
    model = pb.nn.Sequential(pb.nn.Conv2d(2, 2, 1), pb.nn.ReLU(inplace=True))
    optimiser = pb.optim.Adam(model.to(memory_format=pb.channels_last).parameters())

    @pb.jit
    def step(x):
        optimiser.zero_grad()
        model(x).sum().backward()
        optimiser.step()

    for _ in range(3):
        step(pb.rand(1, 2, 3, 3))
    assert len(step.graphs) == 1
