"""`pb.jit` against eager execution: what it rereads, what it writes back and what it refuses."""

import collections
import copy
import dataclasses
import gc
import pickle
import queue
import threading
import warnings

import numpy as np
import pytest

import pullback as pb
from pullback.backends import get_device


def values(*shape, seed=0, device="cpu", **options):
    data = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return pb.tensor(data, device=device, **options)


def assert_close(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=2e-5, atol=2e-6)


def check_against_eager(scenario, *arguments):
    """`scenario(wrap, ...)` returns tensors, which must not depend on whether `wrap` is `jit`."""
    runs = []
    for wrap in (lambda fn: fn, pb.jit):
        pb.manual_seed(3)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            runs.append(scenario(wrap, *arguments))
    assert_close(runs[1], runs[0])


def test_a_function_is_traced_once_for_each_signature(device):
    @pb.jit
    def fn(x, scale, *, shift=0):
        return {"y": x * scale + shift, "extra": [None, "text", x.ndim]}

    for size, scale, shift in [(3, 2, 0), (3, 2, 0), (4, 2, 0), (3, 2.5, 0), (3, 2, 1), (4, 2, 0)]:
        x = values(size, seed=len(fn.graphs), device=device)
        result = fn(x, scale, shift=shift)
        assert_close([result["y"]], [x * scale + shift])
        assert result["extra"] == [None, "text", 1]
    assert len(fn.graphs) == 4


def test_arguments_that_python_finds_equal_are_told_apart():
    fn, x = pb.jit(lambda x, n: x * n), pb.tensor([1, 2])
    assert [fn(x, n).dtype for n in (1, 1.0)] == [pb.int64, pb.float32]
    assert [np.signbit(fn(x, n).numpy()[0]) for n in (0.0, -0.0)] == [False, True]
    for _ in range(3):
        fn(x, float("nan"))
    assert len(fn.graphs) == 5


def test_strides_are_no_part_of_the_signature(device):
    fn, x = pb.jit(lambda x: (x * x).sum(0)), values(6, 6, device=device)
    for view in (x, x.T, x[:1].expand(6, 6), values(6, 13, device=device)[:, 1::2]):
        assert_close([fn(view)], [(view * view).sum(0)])
    assert len(fn.graphs) == 1


def train(wrap, device, make_optimiser, inside):
    weight = values(4, 3, 3, 3, device=device, requires_grad=True)
    flow = values(1, 2, 6, 7, seed=1, device=device, requires_grad=True)
    optimiser = make_optimiser([weight, flow])
    schedule = pb.optim.lr_scheduler.CosineAnnealingLR(optimiser, 6)

    @wrap
    def step(image):
        optimiser.zero_grad()
        loss = pb.warp(pb.conv2d(image, weight, padding=1).tanh(), flow).square().mean()
        loss.backward()
        pb.nn.utils.clip_grad_norm_([weight, flow], 0.05)
        optimiser.step()
        if inside:
            schedule.step()
        return loss

    losses = []
    for number in range(4):
        losses.append(step(values(1, 3, 6, 7, seed=number, device=device)))
        if not inside:
            optimiser.param_groups[0]["lr"] *= 0.5
    return [*losses, weight, flow, weight.grad, flow.grad]


@pytest.mark.parametrize("inside", [False, True], ids=["set outside", "scheduled inside"])
@pytest.mark.parametrize(
    "make_optimiser",
    [lambda p: pb.optim.AdamW(p, 0.05), lambda p: pb.optim.SGD(p, 0.5, momentum=0.9)],
    ids=["AdamW", "SGD"],
)
def test_a_learning_rate_is_never_frozen(device, make_optimiser, inside):
    check_against_eager(train, device, make_optimiser, inside)


def test_the_random_stream_moves_on_as_it_does_eagerly(device):
    def scenario(wrap):
        draw = wrap(lambda x: (x + pb.randn_like(x), pb.rand(3, device=device)))
        reseeded = wrap(lambda: (pb.manual_seed(8), pb.rand(2, device=device))[1])
        x = values(5, device=device)
        first, state = draw(x), pb.get_rng_state()
        later = [*draw(x), pb.rand(2, device=device), reseeded(), *draw(x), reseeded(), *draw(x)]
        pb.set_rng_state(state)
        again = draw(x)
        assert not pb.equal(first[0], later[0])
        assert pb.equal(again[0], later[0])
        return [*first, *later]

    check_against_eager(scenario)


def test_gradients_accumulate_across_calls_until_they_are_cleared(device):
    def scenario(wrap):
        w, seen = values(3, device=device, requires_grad=True), []
        add_gradient = wrap(lambda x: (w * x).square().sum().backward())
        for number in range(5):
            add_gradient(values(3, seed=number, device=device))
            seen.append(w.grad)
            if number == 2:
                w.grad = None
        return seen

    check_against_eager(scenario)


def test_arguments_take_gradients_and_assignments():
    def scenario(wrap):
        @wrap
        def descend(w, rate):
            w.square().sum().backward()
            w.assign(w - rate * w.grad)

        a, b = values(3, requires_grad=True), values(3, seed=1, requires_grad=True)
        for w in (a, b, a):
            descend(w, pb.tensor(0.1))
        return [a, a.grad, b, b.grad]

    check_against_eager(scenario)


@pytest.mark.parametrize("order", ["wvw", "vwv"])
def test_an_argument_may_also_be_captured_or_given_twice(order):
    def scenario(wrap):
        named = {"w": values(3), "v": values(3, seed=1)}

        @wrap
        def fn(x, y):
            x.assign(x + 1.0)
            return named["w"] * 10.0 + x + y

        seen = [fn(named[a], named[b]) for a in order for b in "wv"]
        return [*seen, *named.values()]

    check_against_eager(scenario)


def test_captured_tensors_that_share_a_value_at_first_may_part():
    def scenario(wrap):
        a, b = values(3), values(3, seed=1)
        b.assign(a)
        fn = wrap(lambda: a - 2.0 * b)
        first = fn()
        a.assign(a + 1.0)
        return [first, fn()]

    check_against_eager(scenario)


def test_freezing_a_parameter_counts_whether_inside_or_outside():
    def scenario(wrap):
        a, b = values(3, requires_grad=True), values(3, seed=1, requires_grad=True)

        @wrap
        def step():
            (a * b).sum().backward()
            b.requires_grad_(not b.requires_grad)

        for _ in range(4):
            step()
        a.requires_grad_(False)
        step()
        return [a.grad, b.grad, pb.tensor(b.requires_grad)]

    check_against_eager(scenario)


def test_a_replay_overwrites_no_earlier_result(device):
    state = pb.zeros(300, device=device)
    step = pb.jit(lambda: (state.assign((state + 1.0).sin() + state), state * 2.0)[1])
    kept = [(step(), state.detach(), state.numpy()) for _ in range(6)]
    for doubled, snapshot, copied in kept:
        np.testing.assert_array_equal(snapshot.numpy(), copied)
        np.testing.assert_array_equal(doubled.numpy(), 2 * copied)


def layer(x, w):
    with pb.no_grad():
        scale = x.abs().amax()
    return pb.warp((x * w).tanh() / scale, x[:, :2]).sin(), x.detach() * 2.0


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_jitted_function_has_derivatives_of_any_order(device, checkpointed):
    def scenario(wrap):
        w = values(3, 1, 1, device=device, requires_grad=True)
        fn = wrap(lambda x: pb.checkpoint(layer, x, w) if checkpointed else layer(x, w))
        found = []
        for seed in range(2):
            x = values(1, 3, 4, 5, seed=seed, device=device, requires_grad=True)
            y, constant = fn(x * 0.5)
            assert not constant.requires_grad
            first = pb.grad(y.square().sum(), [x, w], create_graph=True)
            second = pb.grad(first[0].square().sum(), [x, w], create_graph=True)
            second[1].sum().backward()
            found += [y, *first, *second, x.grad, w.grad]
        return [x / x.abs().amax() for x in found]

    check_against_eager(scenario)


def test_jitted_functions_nest_in_each_other_and_in_jvp_and_trace():
    def scenario(wrap):
        w, x = values(3, requires_grad=True), values(3, seed=1)
        inner = wrap(lambda x: (x * w).sin())
        slope = wrap(lambda x: pb.grad(inner(x).sum(), w)[0])
        tangent = wrap(lambda x: pb.jvp(inner, (x,), (x,))[1])
        return [slope(x), slope(x * 2), tangent(x), pb.jvp(inner, (x,), (x,))[1],
                pb.trace(inner, x)(x + 1)]  # fmt: skip

    check_against_eager(scenario)


def test_a_method_can_be_jitted():
    class Scaler:
        def __init__(self, factor):
            self.factor = pb.tensor(factor)

        @pb.jit
        def apply(self, x):
            return x * self.factor

    assert [Scaler(factor).apply(pb.ones(())).item() for factor in (2.0, 3.0)] == [2.0, 3.0]


def test_an_argument_can_be_moved_to_the_device_inside(device):
    w = values(3, device=device)
    fn = pb.jit(lambda x: x.to(device) * w + pb.tensor([1.0, 2.0, 3.0]).to(device))
    for seed in range(2):
        x = values(3, seed=seed)
        assert_close([fn(x)], [fn.__wrapped__(x)])


def test_a_saved_graph_runs_compiled_on_any_device(device, tmp_path):
    w = values(40, 64, 3, 3) * 0.05

    def fn(x):
        y = pb.conv2d(x, w * 0.5, padding=1, precision="highest").relu()
        return y, pb.grad(y.sum(), x)[0]

    x = values(1, 64, 5, 5, requires_grad=True)
    pb.trace(fn, x).save(tmp_path / "graph")
    compiled = pb.jit(pb.load_graph(tmp_path / "graph", device))
    for scale in (1.0, 0.5):
        found = compiled((x * scale).detach().to(device))
        assert_close([y.detach() for y in found], [y.detach() for y in fn(x * scale)])


@pytest.mark.parametrize("read", [pb.Tensor.item, pb.Tensor.numpy, bool, float])
def test_reading_a_tensor_while_tracing_raises_and_changes_nothing(read):
    w = pb.ones((), requires_grad=True)

    def fn(x):
        w.square().backward()
        w.assign(w + 1.0)
        return read(x)

    with pytest.raises(pb.PullbackError, match="while tracing"):
        pb.jit(fn)(pb.ones(()))
    assert (w.item(), w.grad) == (1.0, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.jit(3), "takes a function"),
        (lambda: pb.jit(lambda x: x)(np.ones(2)), "argument 0 holds a ndarray"),
        (lambda: pb.jit(lambda: object())(), "must return tensors"),
        (lambda: pb.jit(lambda x: x + pb.ones(3))(pb.ones(2)), "sizes must be equal"),
        (lambda: pb.jit(pb.get_rng_state)(), "would freeze"),
        (lambda: pb.jit(lambda x: pb.optim.Adam([x]))(pb.ones(2)), "Adam: cannot be set up"),
        (
            lambda: pb.jit(pb.optim.lr_scheduler.LinearLR)(pb.optim.SGD([pb.ones(2)])),
            "LinearLR: cannot be set up",
        ),
        (
            lambda: pb.jit(lambda x: x.sum().backward())(pb.ones(2, requires_grad=True) * 2.0),
            "history from outside",
        ),
    ],
)
def test_misuse_gets_a_clear_error(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_a_tensor_that_escapes_a_trace_is_reported_and_cannot_be_used():
    kept = queue.SimpleQueue()  # No guard can see into it.
    with pytest.raises(pb.PullbackError, match="stores a tensor in something outside"):
        pb.jit(lambda x: kept.put(x * 2.0))(pb.ones(2))
    kept = [kept.get()]
    for use in (kept[0].numpy, lambda: kept[0] + 1.0, lambda: pb.jit(pb.exp)(kept[0])):
        with pytest.raises(pb.PullbackError, match="has no values"):
            use()


def test_a_function_that_keeps_recompiling_warns_once_and_names_the_argument():
    fn = pb.jit(lambda x, rate: x * rate)
    with pytest.warns(RuntimeWarning, match="argument 'rate' changed from 6.5 to 7.5") as caught:
        _ = [fn(pb.ones(2), number + 0.5) for number in range(70)]
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert len(fn.graphs) == 64


def test_memory_stays_flat_over_many_steps(device):
    w = values(64, device=device, requires_grad=True)
    optimiser = pb.optim.Adam([w])

    @pb.jit
    def step():
        optimiser.zero_grad()
        (loss := (w + pb.rand_like(w)).square().mean()).backward()
        optimiser.step()
        return loss

    def footprint(steps):
        for _ in range(steps):
            step()
        gc.collect()
        return get_device(device).memory.reserved_bytes, len(gc.get_objects())

    before, after = footprint(300), footprint(10_000 if device == "cpu" else 1000)
    assert after[0] == before[0]
    if device != "webgpu":  # It is still filling its bounded cache of bind groups.
        assert after[1] < before[1] + 200


def test_threads_can_share_a_jitted_function(device):
    w = values(500, device=device)
    fn, wrong = pb.jit(lambda x: (x * w).tanh().sum() * x), []

    def work(seed):
        x = values(500, seed=seed, device=device)
        expected = fn.__wrapped__(x).numpy()
        wrong.extend(not np.allclose(fn(x).numpy(), expected, atol=1e-4) for _ in range(50))

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert wrong == [False] * 200


def test_modes_and_running_statistics_are_never_frozen(device):
    def scenario(wrap):
        layers = pb.nn.Conv2d(3, 4, 1), pb.nn.BatchNorm2d(4), pb.nn.Dropout(0.5)
        model = pb.nn.Sequential(*layers).to(device)
        forward, evaluate = wrap(model), wrap(lambda x: model.eval()(x))
        seen = []
        for number, training in enumerate([True, True, False, True, None, None, True, False]):
            x = values(2, 3, 4, 4, seed=number, device=device)
            model.train(training is not False)
            with pb.no_grad():
                seen.append((evaluate if training is None else forward)(x))
            assert model.training == bool(training)
        assert len(getattr(forward, "graphs", "ab")) == 2
        return [*seen, *model.state_dict().values()]

    check_against_eager(scenario)


class Coder(pb.nn.Module):
    """Its `encode` reaches its parts with no call of the modules that hold them."""

    def __init__(self):
        super().__init__()
        self.first, self.tied = pb.nn.Linear(2, 2), pb.nn.Linear(2, 2)
        self.last = pb.nn.ReLU()
        self.register_buffer("gain", pb.ones(2))

    def encode(self, x):
        return self.last(self.first(x) @ self.tied.weight) + self.gain


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "first", pb.nn.Linear(2, 2)),
        lambda model: setattr(model, "tied", pb.nn.Linear(2, 2)),
        lambda model: setattr(model, "last", pb.nn.Tanh()),
        lambda model: setattr(model, "gain", pb.zeros(2)),
        lambda model: setattr(model.tied, "weight", pb.nn.Parameter(pb.ones(2, 2))),
    ],
)
def test_a_replaced_part_is_seen_however_it_is_reached(change):
    model, x = Coder(), values(5, 2)
    encode = pb.jit(model.encode)
    encode(x)
    change(Coder())
    encode(x)
    assert len(encode.graphs) == 1
    change(model)
    assert_close([encode(x), encode(x)], [model.encode(x)] * 2)
    assert len(encode.graphs) == 2


def test_lists_of_modules_can_be_made_and_sliced_inside():
    blocks, x = pb.nn.ModuleList([pb.nn.ReLU(), pb.nn.Linear(2, 2), pb.nn.Tanh()]), values(2)
    tail = pb.jit(lambda x: pb.nn.Sequential(*blocks[1:])(x))
    assert_close([tail(x), tail(x)], [blocks[1](x).tanh()] * 2)
    assert len(tail.graphs) == 1


def test_converting_a_module_inside_raises_and_leaves_it_whole():
    model, x = pb.nn.Linear(2, 2), values(2)
    forward, expected = pb.jit(lambda x: model.to(x.dtype)(x)), model(x)
    with pytest.raises(pb.PullbackError, match="cannot convert a module"):
        forward(x.double())
    assert_close([forward(x), model(x)], [expected] * 2)


def test_autocast_counts_whether_inside_or_outside():
    x = values(4, 4)
    plain, mixed = pb.jit(lambda: x @ x), pb.jit(pb.autocast("cpu")(lambda: x @ x))
    for _ in range(2):
        assert (plain().dtype, mixed().dtype) == (pb.float32, pb.bfloat16)
        with pb.autocast("cpu", pb.float16):
            assert (plain().dtype, mixed().dtype) == (pb.float16, pb.bfloat16)
    assert len(plain.graphs) == len(mixed.graphs) == 2


@pb.jit
def doubled(x):
    return x * 2.0


def test_a_jitted_function_can_be_copied_and_pickled():
    model, x = pb.nn.Linear(2, 2), values(2)
    compiled = pb.jit(model)
    expected = compiled(x)
    copies = copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))
    model.bias.assign(model.bias + 1.0)
    assert_close([fn(x) for fn in (*copies, compiled)], [expected, expected, expected + 1.0])
    assert copy.copy(doubled)(x).tolist() == doubled(x).tolist()


def test_empty_tensors_and_functions_that_run_no_kernel(device):
    x, empty = values(2, 3, device=device), pb.zeros(0, 3, device=device)

    def fn(x, empty):
        return x.T, x, (empty * 2.0).sum(0) + x, pb.cat([empty.sin(), x]), (empty + 1.0)[:, 1:]

    assert_close(pb.jit(fn)(x, empty), fn(x, empty))
    assert pb.jit(lambda: 3)() == 3
    assert_close([pb.jit(lambda x: x[1])(x)], [x[1]])


def test_a_kind_of_dict_stays_that_kind():
    function = pb.jit(lambda given: collections.OrderedDict(out=given["x"] * given["absent"]))
    for number in (1.0, 2.0):
        result = function(collections.defaultdict(lambda: 3, x=pb.tensor(number)))
        assert (type(result), result["out"].item()) == (collections.OrderedDict, 3 * number)


def test_an_argument_that_hides_tensors_is_named_when_it_keeps_compiling():
    batch = dataclasses.make_dataclass("Batch", ["x"], eq=False)
    function = pb.jit(lambda batch: batch.x * 2)
    with pytest.warns(RuntimeWarning, match="argument 'batch' changed"):
        found = [function(x).tolist() for x in [batch(pb.full((2,), n)) for n in range(8)]]
    assert found == [[2 * n] * 2 for n in range(8)]


def test_an_unread_gather_may_take_its_index_from_a_reduction(device):
    def first(x, rows):
        x.gather(0, (rows + 1).amax(1))
        return x * 2

    x, rows = pb.arange(3.0, device=device), pb.tensor([[0, 1], [-1, 0]], device=device)
    assert pb.jit(first)(x, rows).tolist() == [0, 2, 4]
    with pytest.raises(pb.PullbackError, match="gather"):
        pb.jit(first)(x, rows + 1).tolist()
