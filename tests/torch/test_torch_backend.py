"""`torch.compile(backend="pullback")` keeps PyTorch's meaning. The oracle is the eager program."""

import copy
import importlib.metadata
import os
import random
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pullback.torch as pbt
from benchmarks import torch_zoo
from bridged import assert_identical, draw, needs_cuda, on_each_device, with_gradients
from pullback.torch import dropins
from pullback.torch.backend import scheduling
from pullback.torch.backend.compiling import compile_graph
from pullback.torch.backend.reporting import SUMMARIES


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    SUMMARIES.clear()


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **{"fullgraph": True, **options})


def parts():
    return sum(summary.parts for summary in SUMMARIES)


def declined():
    return {name for summary in SUMMARIES for name, _ in summary.declined}


def observed(function, inputs):
    """The results and their strides, the inputs afterwards, who shares memory, and gradients."""
    given = [x.clone() for x in inputs]
    outputs = function(*given)
    everything = [*([outputs] if isinstance(outputs, torch.Tensor) else outputs), *given]
    places = [x.untyped_storage().data_ptr() for x in everything]
    strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in everything]
    loss = sum((at + 1) * x.sin().sum() for at, x in enumerate(everything) if x.requires_grad)
    grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
    facts = [*map(places.index, places)], strides, [x.requires_grad for x in everything]
    return [*everything, *grads], facts


def assert_same(function, inputs, **options):
    found, expected = observed(compiled(function), inputs), observed(function, inputs)
    assert_close(found[0], expected[0], **options)
    assert found[1] == expected[1]


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["pullback"]
    assert importlib.metadata.EntryPoint("pullback", value, "").load() is compile_graph


def foreign(x):
    """An op that pullback lacks."""
    return torch.special.i0(x)


def local_writes(x, y):
    z = x * 2
    row = z[1]
    z += y
    row.mul_(3).t().neg_()
    z[:, 0] = y[:, 1].exp()
    z.view(-1)[::5].zero_()
    return z + row, row


def a_copying_reshape_is_no_view(x, y):
    z = (x + y).transpose(0, 1)
    flat, same = z.reshape(-1), z.contiguous().contiguous()
    flat.mul_(2), same.add_(1)
    return z * 1, flat, same


def writes_to_inputs(x, y):
    before = (x + 1).sin()
    x[0].sub_(y[1].cos())
    x += 1
    return before * x.cos(), x.transpose(1, 2)


def writes_on_both_sides_of_a_cut(x, y):
    z = x + y
    first = foreign(z.tanh()) + z.exp()
    z.mul_(2)
    z[0].lgamma_()
    return first + z, z[1:]


def a_foreign_reader_sees_the_old_value(x, y):
    z = x * y
    old = torch.special.ndtr(z.detach())
    z.add_(5)
    return old * 1, z * 1


def a_detached_alias_follows_writes(x, y):
    z = x * y
    alias = z.detach()
    z.add_(1)
    alias[0] += 2
    return alias * 1, z * 1


def writes_through_out(x, y):
    z = x.detach() * 2
    before = z + 1
    torch.add(x.detach(), y.detach(), out=z)
    return z * y + before


def writes_through_a_view_that_pullback_lacks(x, y):
    z = x * y
    z.diagonal(0, 1, 2).zero_()
    return z * 2


def views_of_inputs_and_of_results(x, y):
    z = x + y
    return x[1:], *z.chunk(2, 2), z.permute(2, 0, 1), y.expand(2, -1, -1, -1), z, z


def equal_results_are_distinct(x, y):
    return x * y, x * y, x.clone(), x + 0


def results_follow_their_inputs_strides(x, y):
    return x.permute(2, 0, 1).exp(), F.avg_pool2d(y[None].permute(0, 3, 1, 2), 2)


def grad_modes(x, y):
    z = x * y
    with torch.no_grad():
        constant, row = z.exp() + 1, y[0]
        z.mul_(2)
    return z * constant + row, constant


def tuples_and_sizes(x, y):
    values, places = x.max(1)
    top = y.flatten(1).topk(2).values
    a, b = (x * y).split([1, 2], 1)
    return values * places / x.shape[1] ** 0.5, top * 2, a * b


def constants(x, y):
    ramp = torch.arange(x.shape[2], device=x.device)
    table = torch.zeros(2, 4, dtype=x.dtype, device=x.device)
    table[1] = x.new_tensor([1, 2, 3, 4])
    return x * ramp / torch.sqrt(torch.tensor(3)) + table[:, None], y[:, [2, 0]].masked_fill(
        ramp > 1, 7
    )


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def a_function_keeps_its_rule(x, y):
    return Halved.apply(x * y).exp()


def changes_of_shape_in_place(x, y):
    z = x * y
    first = z.sum(0)
    z.unsqueeze_(0).transpose_(1, 2)
    return z + 1, first


PROGRAMS = [
    local_writes, a_copying_reshape_is_no_view, writes_to_inputs, writes_on_both_sides_of_a_cut,
    a_foreign_reader_sees_the_old_value, a_detached_alias_follows_writes, writes_through_out,
    writes_through_a_view_that_pullback_lacks, views_of_inputs_and_of_results,
    equal_results_are_distinct, results_follow_their_inputs_strides, grad_modes, tuples_and_sizes,
    constants, a_function_keeps_its_rule, changes_of_shape_in_place,
]  # fmt: skip


@on_each_device
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_strides_aliases_and_gradients(program, place):
    assert_same(program, draw((2, 3, 4), (2, 3, 4), place=place))
    assert (parts() > 0) == (program is not changes_of_shape_in_place)
    if program in (local_writes, a_copying_reshape_is_no_view):
        assert (parts(), declined()) == (1, set())


STATEMENTS = (
    "{new} = {a} * 2", "{new} = {a} + {b}", "{new} = ({a} - {b}).tanh() + 1", "{new} = {a}.clone()",
    "{new} = foreign({a}.detach().cos()) * 1", "{new} = torch.rad2deg({a}) / 50",
    "{new} = {a}.t()", "{new} = {a}.reshape(-1).reshape(3, 3)", "{new} = {a}.contiguous()",
    "{new} = {a}.detach()", "{new} = {a}[:]", "{new} = {a}.double()", "{new} = {a}.adjoint()",
    "{new} = {a}[None].unbind(0)[0]", "{new} = {a}.flip(0)", "{new} = torch.zeros_like({a})",
    "{new} = {a}.add_(1)", "{a} -= {b} * 3", "{a}[0] = {b}[1] * 2", "{a}[:, 1:].mul_(-2)",
    "{a}.rad2deg_().div_(50)", "{a}.copy_({b} + 1)", "{a}.chunk(2)[1].data.zero_()",
    "with torch.no_grad(): {new} = {a} + {b}", "with torch.no_grad(): {a}.add_(2)",
)  # fmt: skip


def random_program(seed):
    rng, names, lines = random.Random(seed), ["x", "y"], []
    for number in range(12):
        statement, new = rng.choice(STATEMENTS), f"v{number}"
        lines.append(statement.format(new=new, a=rng.choice(names[-4:]), b=rng.choice(names)))
        names += [new] * ("{new}" in statement)
    lines.append(f"return {', '.join(rng.sample(names, min(len(names), 4)))}")
    source, found = "def program(x, y):\n    " + "\n    ".join(lines), {}
    exec(source, globals(), found)
    return found["program"]


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5, 84, 115, 180, 198, 243, 293, 332])
def test_random_programs_of_views_and_writes(seed):
    """PyTorch itself refuses the programs of some other seeds."""
    assert_same(random_program(seed), draw((3, 3), (3, 3)))


def test_inputs_that_share_memory_only_in_a_later_call():
    def function(x, y):
        before = y * 2
        x.add_(1)
        return before + y * 3

    run = compiled(function)
    run(torch.zeros(3), torch.zeros(3))
    x = torch.zeros(3)
    assert run(x, x[:]).tolist() == [3] * 3


def test_a_graph_is_cut_only_where_it_must_be_and_the_report_says_why():
    def function(x, y):
        a = x.sin() + foreign(y)
        b = F.scaled_dot_product_attention(a[None], a[None], a[None])
        return (b.cos() * foreign(y * y)).sum()

    assert_same(function, draw((2, 3, 4), (2, 3, 4)))
    lines = pbt.compile_report().splitlines()
    assert lines[0] == "graphs: 1; parts: 3; calls to pullback: 6; to PyTorch: 3"
    assert "special_i0: 2 to PyTorch (pullback does not translate it)" in lines
    assert "scaled_dot_product_attention: 1 to PyTorch (its flash kernels are quicker)" in lines
    assert "sin: 1 to pullback" in lines


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.act = nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.last = nn.Sequential(nn.Flatten(2), nn.LayerNorm(30), nn.Linear(30, 2), nn.Softmax(2))

    def forward(self, x):
        x = self.act(self.norm(self.first(x)))
        out = self.norm(self.second(x))
        out += x
        return self.last(out)


def twins(place="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    model = Block().to(place, dtype)
    return model, copy.deepcopy(model)


def train(model, run, batches, half=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, half, enabled=half is not None):
            out = run(x)
        out.float().square().sum().backward()
        optimizer.step()
    return {"out": out, **model.state_dict()}


@on_each_device
def test_training_and_then_evaluating_with_batch_norm(place):
    (ours, theirs), batches = twins(place), draw(*[(2, 3, 5, 6)] * 3, place=place)
    run = compiled(ours)
    assert_close(train(ours, run, batches), train(theirs, theirs, batches))
    assert (parts(), declined()) == (1, {"add_"})
    ours.eval(), theirs.eval()
    with torch.inference_mode():
        assert_close(run(batches[0]), theirs(batches[0]))
    assert_close(ours.state_dict(), theirs.state_dict())


@on_each_device
def test_autocast_gives_pytorchs_dtypes(place):
    ours, theirs = twins(place, torch.float32)
    batches = draw((2, 3, 5, 6), place=place, dtype=torch.float32)
    found = train(ours, compiled(ours), batches, torch.bfloat16)
    assert_close(found, train(theirs, theirs, batches, torch.bfloat16), rtol=0.03, atol=0.03)
    assert declined() == {"add_"}

    def mixed(x, y):
        with torch.autocast(place, torch.bfloat16):
            low = x @ y.mT
            with torch.autocast(place, enabled=False):
                high = x @ y.mT
            return low, low.exp(), low.sum(1), F.mse_loss(low, high), high

    assert_same(mixed, draw((3, 4), (3, 4), place=place, dtype=torch.float32), rtol=0.03, atol=0.05)


@on_each_device
def test_dropout_follows_the_seed(place):
    (x,) = draw((500,), place=place)
    run = compiled(lambda x: F.dropout(x * 2, 0.25) + F.dropout(x, 0.5, training=False))
    outs = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        outs.append(run(x))
    assert_identical(outs[0], outs[2])
    assert not torch.equal(outs[0], outs[1])
    (slope,) = torch.autograd.grad(outs[0].sum(), x)
    assert_close(slope * x, outs[0])
    assert 90 < (slope == 1).sum() < 160
    assert not declined()


def test_sizes_and_numbers_change_with_no_new_graph():
    def function(x, gain):
        rows = x.flatten(1).softmax(1).view(x.shape[0], x.shape[1] * x.shape[2])
        return foreign(rows)[:, : rows.shape[1] // 2] / x.shape[1] * gain + 1

    run = compiled(function, dynamic=True)
    for at, shape in enumerate([(2, 3, 4), (5, 7, 3), (3, 2, 6)]):
        (x,) = draw(shape)
        assert_close(with_gradients(run, x, at + 0.5), with_gradients(function, x, at + 0.5))
    assert len(SUMMARIES) == 1


def test_sizes_that_come_as_numbers_do_not_cut_the_graph():
    def function(x, height, width):
        return x.exp().view(height, width).cumsum(0) / width

    run = compiled(function, dynamic=True)
    for sizes in ((2, 3), (5, 4)):
        (x,) = draw((sizes[0] * sizes[1],))
        assert_close(run(x, *sizes), function(x, *sizes))
    assert (parts(), declined()) == (1, set())


def test_a_size_that_pullback_refuses_later_runs_in_pytorch():
    def function(x, y):
        return F.interpolate(x.exp(), y.shape[2:]).add_(y)

    run = compiled(function, dynamic=True)
    for size in (10, 13, 13):
        inputs = draw((2, 3, 5), (2, 3, size))
        assert_close(with_gradients(run, *inputs), with_gradients(function, *inputs))
    assert "a whole part: 2 to PyTorch (nearest pixels" in pbt.compile_report()


def test_sizes_that_depend_on_values():
    def function(x, y):
        return (x * y)[x > 0].exp().sum() * y

    inputs = draw((3, 4), (3, 4))
    run = compiled(function)
    assert_close(with_gradients(run, *inputs), with_gradients(function, *inputs))


@on_each_device
def test_a_second_backward_pass(place):
    found = []
    for model, wrap in zip(twins(place), (compiled, lambda model: model), strict=True):
        (x,) = draw((2, 3, 5, 6), place=place)
        (slope,) = torch.autograd.grad(wrap(model)(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [*model.parameters()]))
    assert_close(*found)


def test_a_checkpoint_saves_only_its_inputs_and_repeats_its_dropout():
    def body(x, weight):
        return F.dropout((x @ weight).relu() @ weight, 0.5).square()

    x, weight = draw((40, 4), (4, 4))
    saved, run = [], compiled(lambda *xs: checkpoint(body, *xs, use_reentrant=False))
    run(x, weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = run(x, weight)
    assert {id(each) for each in saved if each.numel()} == {id(x), id(weight)}
    expected = ((x @ weight).relu() @ weight * 2 * (out != 0)).square()
    assert_close(*[torch.autograd.grad(y.sum(), (x, weight)) for y in (out, expected)])
    assert parts() == 1


def as_transformers_writes_it(value, locations, weights):
    levels, samples = [(2, 3), (1, 2)], []
    batch, _, heads, depth = value.shape
    for level, (rows, shape) in enumerate(zip(value.split([6, 2], 1), levels, strict=True)):
        image = rows.flatten(2).transpose(1, 2).reshape(batch * heads, depth, *shape)
        grid = (2 * locations[:, :, :, level] - 1).transpose(1, 2).flatten(0, 1)
        samples.append(F.grid_sample(image, grid, mode="bilinear", align_corners=False))
    shares = weights.transpose(1, 2).reshape(batch * heads, 1, 3, -1)
    out = (torch.stack(samples, dim=-2).flatten(-2) * shares).sum(-1)
    return out.view(batch, heads * depth, 3).transpose(1, 2).contiguous()


@on_each_device
def test_deformable_attention_is_found(place):
    inputs = draw((2, 8, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2), place=place)
    assert_same(as_transformers_writes_it, inputs)
    assert SUMMARIES[0].taken["deformable_attention"] == 1
    assert "grid_sample" not in SUMMARIES[0].taken


def test_other_sums_of_samples_are_not_taken_for_attention():
    def function(image, grid, weights):
        def sample(**options):
            return F.grid_sample(image, grid, **{"align_corners": False, **options})

        corners = (torch.cat([sample(align_corners=True), sample()], -1) * weights[:, :1]).sum(-1)
        return corners, (torch.cat([sample(), sample()], -1) * weights).sum(-1)

    assert_same(function, draw((1, 2, 3, 4), (1, 3, 2, 2), (1, 2, 3, 4)))
    assert "deformable_attention" not in SUMMARIES[0].taken


def test_fused_ops_join_their_neighbours_and_a_users_function_does_not():
    doubled = pbt.wrap(lambda x: x * 2)

    def function(first, second, at):
        lookup = dropins.CorrBlock(first.sin(), second, 2, 1)
        out = lookup(at) + lookup(at + 1)
        return doubled(out) * pbt.local_correlation(out, out.cos(), window=3)

    assert_same(function, draw((1, 4, 4, 6), (1, 4, 4, 6), (1, 2, 4, 6)), rtol=1e-4, atol=1e-4)
    assert (parts(), declined()) == (2, {"<lambda>"})


def test_a_transform_inside_the_graph_stays_in_pytorch():
    (x,) = draw((3,))
    assert_close(compiled(torch.func.grad(lambda x: x.sin().sum()))(x), x.cos())
    assert parts() == 0


def test_a_bad_index_raises():
    with pytest.raises(IndexError):
        compiled(lambda x, at: x[at] * 2)(torch.ones(3), torch.tensor([3]))


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(400, 400), nn.Linear(400, 400)
        self.norm = nn.BatchNorm1d(400)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).relu_()).softmax(1)


def train_in_a_group(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    batches, states = draw(*[(4, 400)] * 2, seed=rank), []
    for is_compiled in (True, False):
        torch.manual_seed(0)
        model = Wide().double()
        shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        run = compiled(shared, fullgraph=False) if is_compiled else shared
        states.append(train(model, run, batches))
    assert_close(*states)
    assert parts() == len(SUMMARIES) > 1, pbt.compile_report()  # A graph for each bucket.
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_in_two_processes(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(tmp_path)]
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@on_each_device
def test_a_resize_under_cuda_autocast_gives_float32(place, monkeypatch):
    def function(x, widen=lambda x: x):
        with torch.autocast(place, torch.bfloat16):
            wide = F.interpolate(widen(x), size=(3, 5), mode="bilinear")
            with torch.autocast(place, enabled=False):
                narrow = F.interpolate(x, scale_factor=2)
            area = F.interpolate(x, size=(2, 2), mode="area")
            return (
                wide.mT.contiguous().sigmoid() < 0.5,
                wide.clone() * 2,
                wide @ wide.mT,
                narrow,
                area,
            )

    monkeypatch.setattr(scheduling, "_WIDENS_RESIZES", place)  # So that a CPU can test it.
    x = torch.randn(2, 3, 4, 6, device=place).bfloat16() / 100
    expected = function(x, torch.Tensor.float) if place == "cpu" else function(x)
    assert_close(compiled(function)(x), expected)
    assert "interpolate" not in declined()


def recurrent(state, context, gates, bias):
    context = context.relu()
    for _ in range(3):
        inputs = torch.cat([context, state.sin()], 1)
        state = F.conv2d(torch.cat([state, inputs], dim=1), gates, bias, 1, 1, 1, 1).tanh_()
    return state


@on_each_device
def test_the_fixed_channels_of_a_recurrent_layer_are_convolved_once(place):
    inputs = draw((2, 2, 4, 5), (2, 3, 4, 5), (2, 7, 3, 3), (2,), place=place)
    assert_same(recurrent, inputs)
    assert (parts(), SUMMARIES[0].taken["conv2d"]) == (1, 4)
    for width in (6, 7):  # Dynamo then leaves the width free.
        assert_same(
            recurrent, [*draw((2, 2, 4, width), (2, 3, 4, width), place=place), *inputs[2:]]
        )
    assert [summary.taken["conv2d"] for summary in SUMMARIES] == [4, 4]


def test_channels_that_are_written_in_the_loop_are_not_fixed():
    def function(state, context, gates):
        context = context * 1
        for _ in range(3):
            state = F.conv2d(torch.cat([state, context], 1), gates, None, 1, 1, 1, 1)
            context += 1
        return state

    assert_same(function, draw((2, 2, 4, 5), (2, 3, 4, 5), (2, 5, 3, 3)))
    assert SUMMARIES[0].taken["conv2d"] == 3


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_constant_from_the_host_is_copied_once_unless_it_could_change(place):
    def function(x):
        steps = torch.stack([torch.linspace(-1, 1, 3), torch.arange(3.0)]).to(x.device)
        written, returned = torch.ones(3).to(x.device), torch.zeros(3).to(x.device)
        return x * steps + written.mul_(2), returned

    run, x = compiled(function), torch.rand(3, device=place)
    for _ in range(2):
        assert_close(found := run(x), function(x))
        found[1].add_(1)
    assert sum(count for (name, _), count in SUMMARIES[0].declined.items() if name == "to") == 2


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("name", ["registration", "planes"])
def test_a_whole_model_is_one_part(name, place):
    torch.manual_seed(0)
    model, inputs, loss, _ = torch_zoo.JOBS[name](small=True)
    model, inputs = model.to(place), [x.to(place) for x in inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = (
            torch.cat(
                [g.flatten() for g in torch.autograd.grad(loss(f(*inputs)), model.parameters())]
            )
            for f in (compiled(model), model)
        )
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert (parts(), declined()) == (1, set())


@needs_cuda
def test_on_another_stream():
    model, stream = twins("cuda")[0], torch.cuda.Stream()
    (x,), run = draw((2, 3, 5, 6), place="cuda"), compiled(model)
    expected, kept = with_gradients(run, x), x.detach().clone()
    x.detach().zero_()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.detach().copy_(kept)
        assert_identical(with_gradients(run, x), expected)


if __name__ == "__main__":
    train_in_a_group(int(sys.argv[2]), sys.argv[1])
