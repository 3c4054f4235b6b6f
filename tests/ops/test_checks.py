"""Bad indices, classes, probabilities and divisors raise, once, and the engine goes on."""

import pickle
import threading

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device
from pullback.errors import DomainError, IndexingError

WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])
COUNT = 37
"""Of values: whole vectors, and then a masked one."""
PAST = [-1, 3, 2**32, -(2**63)]


def table(v, *shape):
    return pb.ones(*shape, device=v.device)


def boxes(v):
    return pb.cat([v[:, None], table(v, COUNT, 4)], 1)


def logits(v):
    return table(v, COUNT, 3)


def halves(v):
    return table(v, COUNT) / 2


# For each function, a call with values `v`, for which 1 is good, and the values that are bad.
CALLS = {
    "indexing": (lambda v: table(v, 3, 2)[v], [-4, 3, 2**32, -(2**63)]),
    "indexing by two": (lambda v: table(v, 4, 3)[v * 0, v], [-4, 3]),
    "indexing integers": (lambda v: table(v, 3).long()[v.int()], [-4, 3]),
    "gather": (lambda v: table(v, 3).gather(0, v), PAST),
    "index_select": (lambda v: table(v, 3, 64).index_select(0, v), PAST),
    "scatter_add": (lambda v: table(v, 3).scatter_add(0, v, table(v, COUNT)), PAST),
    "scatter_add of columns": (
        lambda v: table(v, 3, 2).scatter_add(0, pb.stack([v, v * 0], 1), table(v, COUNT, 2)),
        PAST,
    ),
    "index_add": (lambda v: table(v, 3, 9).index_add(0, v, table(v, COUNT, 9)), PAST),
    "embedding": (lambda v: pb.embedding(v, table(v, 3, 8)), PAST),
    "one_hot": (lambda v: pb.one_hot(v, 3), PAST),
    "cross_entropy": (lambda v: pb.cross_entropy(logits(v), v), [255, -1, -99]),
    "cross_entropy of bytes": (lambda v: pb.cross_entropy(logits(v), v.byte()), [255]),
    "nll_loss": (lambda v: pb.nll_loss(logits(v), v, table(v, 3), ignore_index=7), [3, -100]),
    "roi_align": (lambda v: pb.roi_align(table(v, 2, 1, 4, 4), boxes(v), 2), [-1.0, 2.0, 0.5]),
    "roi_pool": (lambda v: pb.roi_pool(table(v, 2, 1, 4, 4), boxes(v), 2), [2.0, np.nan, 1e30]),
    "binary_cross_entropy": (
        lambda v: pb.binary_cross_entropy(2 - v, halves(v)),  # A spare lane would hold 2.
        [0.99, 2.01, np.nan],
    ),
    "binary_cross_entropy target": (lambda v: pb.binary_cross_entropy(halves(v), v), [-0.1, 255.0]),
    "div": (lambda v: pb.div(v + 1, v, rounding_mode="trunc"), [0]),
    "floor_divide": (lambda v: 7 // v.int(), [0]),
    "floor_divide of tensors": (lambda v: (v + 1).int() // v.byte(), [0]),
    "remainder": (lambda v: (v + 1) % v.bool(), [0]),
}


def values(device, value, at=-1):
    data = np.ones(COUNT, np.float32 if isinstance(value, float) else np.int64)
    data[at] = value
    return pb.tensor(data, device=device)


def error_of(name):
    kinds = {"binary_cross_entropy": DomainError}
    kinds |= dict.fromkeys(["div", "floor_divide", "remainder"], ZeroDivisionError)
    caller = name.split()[0]
    return pytest.raises(kinds.get(caller, IndexingError), match=f"^{caller}: ")


@WRAPS
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_value_raises_and_names_the_function(name, wrap, device):
    function, bad = CALLS[name]
    function, good = wrap(function), values(device, type(bad[0])(1))
    expected = function(good).tolist()
    for number, value in enumerate(bad):
        given = values(device, value, -(number % 2))
        with error_of(name) as caught:
            out = function(given)
            assert device != "cpu", "the CPU raises at the call"
            out.numpy()
        assert isinstance(caught.value, pb.PullbackError)
        assert function(good).tolist() == expected


@pytest.mark.parametrize("name", CALLS)
def test_the_checks_compile_for_cuda(name):
    function, bad = CALLS[name]
    given = values(compiling_device("sm_90"), bad[0])
    assert function(given).shape == pb.jit(function)(given).shape


def test_a_sorted_scatter_raises(device):
    index = pb.arange(40_000, device=device) + 10_001
    with error_of("scatter_add"):
        table(index, 50_000).scatter_add(0, index, table(index, 40_000)).numpy()


def test_what_the_host_can_tell_raises_at_once(device):
    empty, zero = pb.ones(0, 2, device=device), pb.tensor([0], device=device)
    with error_of("index_select"):
        empty.index_select(0, zero)
    with error_of("index_add"):
        empty.index_add(0, zero, table(zero, 1, 2))
    with error_of("remainder"):
        zero % 0
    assert (zero[:0] // 0).shape == (zero[:0] // zero).shape == (0,)
    assert ((zero + 1) // 0.0).item() == (table(zero, 1) // zero).item() == np.inf


READS = {
    "item": lambda x, path: x[0].item(),
    "repr": lambda x, path: repr(x),
    "move": lambda x, path: x.to("cpu"),
    "a function that reads": lambda x, path: pb.equal(x, x),
    "synchronize": lambda x, path: pb.synchronize(),
    "save": lambda x, path: pb.save({"x": x}, path),
    "pickle": lambda x, path: path.write_bytes(pickle.dumps(x)),
    "dlpack": lambda x, path: x.__dlpack__(),
}


@pytest.mark.parametrize("read", READS)
def test_a_gpu_raises_its_first_fault_at_the_next_read_of_anything(read, device, tmp_path):
    if device == "cpu" or (read, device) == ("dlpack", "webgpu"):
        pytest.skip("needs a GPU, and for DLPack one with addresses")
    other, bad = pb.ones(4, device=device), values(device, 3)
    CALLS["embedding"][0](bad)
    CALLS["one_hot"][0](bad)
    with error_of("embedding"):
        READS[read](other, tmp_path / "state")
    assert not list(tmp_path.iterdir())
    READS[read](other, tmp_path / "state")


def test_a_step_that_returns_no_loss_still_raises(device):
    weight = pb.zeros(COUNT, 3, device=device, requires_grad=True)
    optimiser = pb.optim.SGD([weight], lr=1.0)

    @pb.jit
    def step(labels):
        optimiser.zero_grad()
        pb.cross_entropy(weight, labels).backward()
        optimiser.step()

    step(values(device, -100))
    before = weight.tolist()
    assert before[-1] == [0, 0, 0]
    with error_of("cross_entropy"):
        step(values(device, 255))
        pb.synchronize(device)
    assert device != "cpu" or weight.tolist() == before
    step(values(device, 1))
    assert weight[-1].tolist() != before[-1]


@pytest.mark.parametrize("name", CALLS)
def test_jit_keeps_the_check_of_a_call_that_nothing_uses(name, device):
    function, bad = CALLS[name]

    @pb.jit
    def dropping(v):
        function(v)

    dropping(values(device, type(bad[0])(1)))
    pb.synchronize(device)
    with error_of(name):
        dropping(values(device, bad[0]))
        pb.synchronize(device)


def test_jit_keeps_only_the_check_and_only_once():
    weight = pb.zeros(COUNT, 3, requires_grad=True)

    def names(function):
        (jitted := pb.jit(function))(values("cpu", 1))
        return [node.op.name for node in jitted.graphs[0].nodes]

    unused = names(lambda v: (pb.embedding(v, weight @ weight.T), v)[1])
    assert unused == ["Leaf", "Kept"]
    assert "Kept" not in names(lambda v: pb.grad(pb.cross_entropy(weight, v), weight))


def test_a_kept_check_does_not_stop_constants_from_folding():
    @pb.jit
    def function(v):
        pb.one_hot(v, 3)
        return v[:3] + pb.arange(3) * 2

    assert function(values("cpu", 1)).tolist() == [1, 3, 5]


STEPS = {
    "embedding": (lambda w, v: pb.embedding(v, w), 99),
    "indexing": (lambda w, v: w[v], 99),
    "cross_entropy": (lambda w, v: pb.cross_entropy(w, v, table(v, 3)), 255),
    "binary_cross_entropy": (
        lambda w, v: pb.binary_cross_entropy(w[:, 0] * v, halves(v), reduction="none"),
        9.0,
    ),
    "binary_cross_entropy target": (lambda w, v: pb.binary_cross_entropy(w[:, 0], v), 1e9),
    "roi_align": (lambda w, v: pb.roi_align(w.expand(2, 1, -1, -1), boxes(v), 2), 2.0),
    "roi_pool": (lambda w, v: pb.roi_pool(w.expand(2, 1, -1, -1), boxes(v), 2), 2.0),
}


@WRAPS
@pytest.mark.parametrize("name", STEPS)
def test_a_bad_step_leaves_sound_parameters(name, wrap, device):
    """A GPU has applied the update by the time that it raises."""
    (function, bad), weight = STEPS[name], pb.full((COUNT, 3), 0.5, device=device)
    optimiser = pb.optim.SGD([weight.requires_grad_()], lr=0.01)

    @wrap
    def step(v):
        optimiser.zero_grad()
        function(weight, v).tanh().mean().backward()
        optimiser.step()

    with error_of(name):
        step(values(device, bad))
        pb.synchronize(device)
    assert (weight - 0.5).abs().max().item() < 0.02


def test_constants_are_not_folded_past_a_check(device):
    @pb.jit
    def function(x):
        return x + 6 // pb.arange(3, device=device)

    with error_of("floor_divide"):
        function(pb.ones(3, device=device)).numpy()


@pytest.mark.parametrize("name", ["indexing", "embedding", "one_hot", "floor_divide"])
def test_a_check_survives_a_file_and_the_profiler(name, device, tmp_path):
    function, bad = CALLS[name]
    pb.trace(function, values(device, 1)).save(tmp_path / "graph")
    loaded = pb.load_graph(tmp_path / "graph", device)
    for run in (loaded, pb.jit(loaded)):
        with error_of(name), pb.profile():
            run(values(device, bad[0])).numpy()


def test_a_check_survives_a_checkpoint(device):
    weight = pb.ones(3, 2, device=device, requires_grad=True)
    with error_of("embedding"):
        pb.checkpoint(pb.embedding, values(device, 3), weight).numpy()


@WRAPS
def test_the_cpu_raises_only_in_the_thread_that_made_the_mistake(wrap):
    x, function = pb.ones(3), wrap(lambda x, index: x.gather(0, index))
    raised = {1: 0, 3: 0}

    def work(position):
        index = pb.full((50_000,), position)
        for _ in range(100):
            try:
                function(x, index)
            except IndexingError:
                raised[position] += 1

    workers = [threading.Thread(target=work, args=(position,)) for position in raised]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert raised == {1: 0, 3: 100}
