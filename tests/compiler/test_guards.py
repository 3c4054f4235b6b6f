"""`jit(f)` does what `f` does, or raises, whatever happens to the Python state around it."""

import argparse
import collections
import contextvars
import copy
import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import pathlib
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch

import pullback as pb

ONE = pb.ones(())
SETTINGS = {"gain": 1.0}


def both(scenario):
    """`scenario(wrap)` gives numbers, which must not depend on whether `wrap` is `jit`."""
    made = []

    def compiled(fn):
        made.append(pb.jit(fn))
        return made[-1]

    expected = scenario(lambda fn: fn)
    assert scenario(compiled) == pytest.approx(expected, rel=1e-5, abs=1e-6)
    return sum(len(fn.graphs) for fn in made)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Holder:
    gain = 1.0

    @property
    def doubled(self):
        return 2 * self.gain


def by_global():
    return SETTINGS["gain"]


def by_cell():
    gain = 1.0

    def write(value):
        nonlocal gain
        gain = value

    return lambda: gain, write


def by_attribute(holder, read=lambda x: x.gain):
    return lambda: read(holder), functools.partial(setattr, holder, "gain")


def by_item(holder, key):
    return lambda: float(holder[key]), functools.partial(holder.__setitem__, key)


def by_class():
    kind = type("Kind", (Holder,), {})
    x = kind()
    return lambda: x.doubled, functools.partial(setattr, kind, "gain")


def by_nesting():
    tree = types.SimpleNamespace(levels=({"options": [Holder()]},))
    return lambda: tree.levels[0]["options"][-1].gain, by_attribute(tree.levels[0]["options"][0])[1]


def by_library():
    chain = collections.ChainMap({}, {"gain": 1.0})
    return lambda: chain["gain"], functools.partial(chain.__setitem__, "gain")


def by_environment():
    return lambda: float(os.environ["TEST_GAIN"]), lambda value: os.environ.update(
        TEST_GAIN=str(value)
    )


def by_hidden_closure():
    (read, write), box = by_cell(), contextvars.ContextVar("box")
    box.set(read)
    return lambda: box.get()(), write


def by_layer():
    layer = pb.nn.LeakyReLU()
    return lambda: layer(-ONE), functools.partial(setattr, layer, "negative_slope")


def by_tensor(holder):
    holder.gain = ONE
    return lambda: holder.gain, lambda value: setattr(holder, "gain", ONE * value)


ROUTES = {
    "global": lambda: (by_global, functools.partial(SETTINGS.__setitem__, "gain")),
    "cell": by_cell,
    "property": lambda: by_attribute(Holder(), lambda x: x.doubled),
    "getattr": lambda: by_attribute(Holder(), lambda x: getattr(x, "".join("gain"))),
    "slot": lambda: by_attribute(Slotted()),
    "namespace": lambda: by_attribute(argparse.Namespace(gain=1.0)),
    "module": lambda: by_attribute(types.ModuleType("settings")),
    "class": by_class,
    "list": lambda: by_item([1.0], 0),
    "array": lambda: by_item(np.ones(1), 0),
    "large array": lambda: by_item(np.ones(50_000), 777),
    "PyTorch's tensor": lambda: by_item(torch.ones(1), 0),
    "nesting": by_nesting,
    "library": by_library,
    "environment": by_environment,
    "hidden closure": by_hidden_closure,
    "layer": by_layer,
    "tensor": lambda: by_tensor(Holder()),
    "buffer": lambda: by_tensor(pb.nn.Module()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_value_is_read_again_however_it_is_reached(route, monkeypatch):
    monkeypatch.setenv("TEST_GAIN", "1")

    def scenario(wrap):
        read, write = ROUTES[route]()
        scaled, seen = wrap(pb.no_grad()(functools.partial(lambda x: x * read(), ONE))), []
        for value in (2.0, 2.0, 3.0, 0.5, 0.25, 2.0):
            write(value)
            seen.append(scaled().item())
        return seen

    both(scenario)


@pytest.mark.parametrize(
    ("use", "traces"),
    [
        (lambda x, t: x * (1 - t) ** 2 / (t + 1) + x.clamp(max=t), 1),
        (lambda x, t: x.add(x, alpha=-t).lerp(x, t / 100) * (2 if t > 3 else 1), 2),
        (lambda x, t: x * math.sqrt(t // 10), 2),
        (lambda x, t: x * len(f"{t:.0e}") * isinstance(t, float), None),
        (lambda x, t: x * float.__add__(t, 1.0), None),
    ],
)
@pytest.mark.filterwarnings("ignore:jit.*has been compiled")
def test_a_number_that_keeps_changing_becomes_an_input(use, traces):
    def scenario(wrap):
        state, seen = Holder(), []
        fn = wrap(lambda x: (use(x, state.gain), state.gain * 2))
        for step in range(16):
            state.gain = float(step)
            value, number = fn(ONE * 3)
            seen += [value.item(), number]
            assert type(number) is type(state.gain) is float
        return seen

    count = both(scenario)
    assert traces is None or count == traces


def test_a_name_for_each_batch_becomes_an_input_and_keeps_none():
    batch, seen = None, []
    total = pb.jit(lambda: batch["x"].sum() + batch["y"][0])
    for number in range(12):
        batch = {"x": pb.full((2,), number), "y": [pb.tensor(1)]}
        seen.append(weakref.ref(batch["x"]))
        assert total().item() == 2 * number + 1
    assert (len(total.graphs), sum(x() is not None for x in seen)) == (1, 1)


def test_names_are_rebound_for_each_level_of_a_pyramid():
    def scenario(wrap):
        @wrap
        def step():
            optimiser.zero_grad()
            (flow - 1).square().sum().backward()
            optimiser.step()

        seen = []
        for size in (2, 2, 2, 2, 3, 3):
            flow = pb.zeros(size, requires_grad=True)
            optimiser = pb.optim.Adam([flow], 0.1)
            step()
            step()
            seen += flow.tolist()
        return seen

    assert both(scenario) <= 4


def test_a_learning_rate_that_is_written_inside_counts_each_time():
    def scenario(wrap):
        w = pb.zeros((), requires_grad=True)
        optimiser = pb.optim.SGD([w], 1.0)

        @wrap
        def step(lr):
            optimiser.param_groups[0]["lr"] = lr
            w.grad = pb.ones(())
            optimiser.step()

        for lr in (1.0, 0.001, 1.0, 1.0):
            step(lr)
        assert w.item() == pytest.approx(-3.001)
        return [optimiser.param_groups[0]["lr"]]

    assert both(scenario) == 2


class SignDescent(pb.optim.Optimizer):
    @pb.no_grad()
    def step(self):
        for group in self.param_groups:
            for x in group["params"]:
                x.mul_(1 - group["lr"] * group["decay"]).add_(x.grad.sign(), alpha=-group["lr"])


@pytest.mark.parametrize("how", ["outside", "inside", "by hand"])
def test_an_optimiser_of_ones_own_follows_its_schedule(how):
    def scenario(wrap):
        w = pb.ones(2, requires_grad=True)
        optimiser, seen = SignDescent([w], {"lr": 0.1, "decay": 0.5}), []
        schedule = pb.optim.lr_scheduler.LambdaLR(optimiser, lambda n: n / 10 + (how == "by hand"))

        @wrap
        def step():
            optimiser.zero_grad()
            w.square().sum().backward()
            optimiser.step()
            if how == "inside":
                schedule.step()
            elif how == "by hand":
                optimiser.param_groups[0]["lr"] *= 0.9
            return schedule.get_last_lr()[0]

        for _ in range(12):
            seen += [step(), w[0].item(), optimiser.param_groups[0]["lr"]]
            if how == "outside":
                schedule.step()
        return seen

    assert both(scenario) == 1


class Averager(pb.nn.Module):
    def __init__(self, first):
        self.register_buffer("mean", first)
        self.after = None

    def forward(self, x):
        self.mean = x if self.mean is None else 0.9 * self.mean + 0.1 * x
        return self.mean if self.after is None else self.after(self.mean)


@pytest.mark.parametrize("first", [None, 5.0])
def test_a_tensor_is_stored_in_a_buffer_on_each_call(first, device, tmp_path):
    def scenario(wrap):
        model = Averager(first and pb.tensor(first, device=device))
        forward, seen = wrap(model), []
        for number in range(12):
            seen += [forward(pb.tensor(number - 5.0, device=device)), model.mean]
            if number == 6:
                model.after = pb.nn.ReLU()
        pb.save(model.state_dict(), tmp_path / "state")
        return [x.item() for x in seen]

    assert both(scenario) == 2


def test_a_layer_that_is_added_to_a_container_is_seen():
    def scenario(wrap):
        layers = pb.nn.Sequential(pb.nn.Tanh())
        forward = wrap(layers)
        first = forward(ONE).item()
        layers.append(pb.nn.Sigmoid())
        return [first, forward(ONE).item()]

    both(scenario)


def counting():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


def given(x, use):
    return lambda: use(x)


def taking(items):
    return lambda: ONE * next(items)


class Loader:
    def __next__(self):
        return 1.0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (counting, "changes count. Count or set it outside"),
        (lambda: given(Slotted(), lambda x: setattr(x, "gain", x.gain + 1)), "changes x.gain"),
        (
            lambda: given(Holder(), lambda x: setattr(x, "last", ONE * 2)),
            r"stores a tensor in x\.last",
        ),
        (lambda: given([], lambda x: x.append(1)), "adds to or takes from"),
        (lambda: given(np.zeros(2), lambda x: x.fill(1)), "changes x"),
        (lambda: given({1}, lambda x: x.add(2)), "changes x"),
        (lambda: taking(iter([1, 2])), "takes items from items"),
        (lambda: taking(n for n in range(3)), "takes items from items"),
        (lambda: taking(itertools.cycle([1, 2])), "take items from items"),
        (lambda: taking(Loader()), "takes items from items"),
        (lambda: lambda: ONE * np.random.rand(), "NumPy's generator. Draw with pb.rand"),
        (lambda: lambda: ONE * random.random(), "Python's generator"),
        (lambda: lambda: ONE * torch.rand(()).item(), "PyTorch's generator"),
        (lambda: given(np.random.default_rng(0), lambda x: ONE * x.normal()), "draws from x"),
        (lambda: lambda: ONE * np.random.default_rng().normal(), "the system's generator"),
        (lambda: lambda: ONE * time.time(), "reads the clock"),
    ],
)
def test_what_a_replay_would_not_repeat_raises(make, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.jit(make())()


@pytest.mark.parametrize("given", [{}, {"out": 1}, {"out": ONE}, [1], types.SimpleNamespace(x=ONE)])
def test_a_write_into_an_argument_raises(given):
    def write(given):
        if isinstance(given, types.SimpleNamespace):
            given.out = 2
        else:
            given[0 if isinstance(given, list) else "out"] = 2

    with pytest.raises(pb.PullbackError, match="would not repeat"):
        pb.jit(write)(given)


def test_a_trace_that_raises_leaves_the_state_as_it_was():
    state = types.SimpleNamespace(count=0, seen=[], x=ONE)
    before = copy.copy(vars(state))

    def step():
        state.count, state.x, state.new = state.count + 1, state.x * 2, ONE * 2
        state.seen.append(state.x)

    with pytest.raises(pb.PullbackError, match="would not repeat"):
        pb.jit(step)()
    assert vars(state).keys() == before.keys()
    assert (state.count, state.seen, state.x is ONE) == (0, [], True)


def test_printing_logging_caches_and_the_functions_own_state_are_harmless(capsys):
    known, log = {}, logging.getLogger("test")

    @pb.jit
    def fn(x):
        print("traced", x.shape, file=sys.stdout)
        log.info("traced")
        own = [next(iter([2])), np.random.default_rng(0).random()]
        own.append(known.setdefault(x.shape, 3))
        return x * own[0] * own[2]

    assert [fn(ONE).item() for _ in range(4)] == [6] * 4
    assert (capsys.readouterr().out.count("traced"), known) == (2, {(): 3})


def test_a_librarys_object_may_fill_its_own_caches():
    path = pathlib.Path("a") / "bc"
    fn = pb.jit(lambda: ONE * len(str(path)))
    assert [fn().item() for _ in range(3)] == [4] * 3


def test_what_the_function_cannot_read_causes_no_trace():
    class Trainer:
        def __init__(self):
            self.model, self.losses, self.epoch = pb.nn.Linear(1, 1), [], 0

        @pb.jit
        def step(self, x):
            return self.model(x)

    trainer = Trainer()
    for trainer.epoch in range(5):
        trainer.losses.append(trainer.step(pb.ones(1)))
        setattr(trainer, f"note{trainer.epoch}", "text")
    assert len(Trainer.step.graphs) == 1


@pytest.mark.parametrize(
    "kind",
    [
        dataclasses.make_dataclass("Batch", ["x"], eq=False),
        dataclasses.make_dataclass("Batch", ["x"], frozen=True),
        dataclasses.make_dataclass("Batch", ["x"], eq=False, slots=True),
        dataclasses.make_dataclass("Batch", ["x"]),
        types.SimpleNamespace,
    ],
)
def test_objects_among_the_arguments_are_not_kept_alive(kind):
    total, seen = pb.jit(lambda batch: batch.x.sum()), []
    for number in range(5):
        batch = kind(x=pb.full((2,), number))
        seen.append(weakref.ref(batch.x._array))
        assert total(batch).item() == 2 * number
    del batch
    gc.collect()
    assert [x() for x in seen] == [None] * 5


def test_a_profiler_goes_on_after_a_trace():
    def later():
        pass

    with cProfile.Profile() as profiler:
        pb.jit(pb.exp)(ONE)
        later()
    assert any(entry.code is later.__code__ for entry in profiler.getstats())


def drawn_change(rng):
    """Something that a training loop does between steps."""
    value = rng.choice([0.5, 0.25, 1.0, 2, rng.random()])

    def restart(s):
        s.w = pb.full((3,), value * 1.0, requires_grad=True)
        s.optimiser = pb.optim.SGD([s.w], 0.1, momentum=0.5)

    return rng.choice([
        lambda s: setattr(s, "gain", value),
        lambda s: setattr(s, "target", pb.full((3,), value * 1.0)),
        lambda s: s.target[1:].mul_(value),
        lambda s: s.weights.append(value),
        lambda s: s.weights.__setitem__(0, value),
        lambda s: s.options.update(kind=random.Random(value).choice(["sin", "tanh"])),
        lambda s: setattr(s.model, "after", pb.nn.LeakyReLU(value) if value < 1 else None),
        lambda s: s.model.train(value < 1),
        lambda s: s.optimiser.param_groups[0].update(lr=value / 10),
        restart,
        lambda s: None,
    ])  # fmt: skip


@pytest.mark.filterwarnings("ignore:jit.*has been compiled")
@pytest.mark.parametrize("seed", range(6))
def test_random_steps_with_changing_state(seed):
    def scenario(wrap):
        rng, w, seen = random.Random(seed), pb.ones(3, requires_grad=True), []
        s = types.SimpleNamespace(w=w, gain=1.0, weights=[1.0], options={"kind": "sin"})
        s.target, s.model, s.optimiser = pb.zeros(3), Averager(pb.zeros(3)), pb.optim.Adam([w], 0.1)
        pb.manual_seed(seed)

        @wrap
        def step():
            s.optimiser.zero_grad()
            y = {"sin": pb.sin, "tanh": pb.tanh}[s.options["kind"]](s.w * s.gain) * sum(s.weights)
            y = y + s.model(y.detach()) + (pb.rand(3) if s.model.training else 0)
            (loss := (y - s.target).square().mean() * (2 if s.gain < 0.6 else 1)).backward()
            s.optimiser.step()
            s.target[0] += 0.125
            return loss

        for _ in range(30):
            drawn_change(rng)(s)
            seen += [step().item(), s.w.sum().item(), s.target[0].item(), s.model.mean[0].item()]
        return seen

    both(scenario)


def test_a_trace_needs_no_collection_of_garbage(monkeypatch):
    """Another thread's collection makes one do nothing, and a full one is slow."""
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
    assert pb.jit(lambda x: (x * 2)[1:])(pb.ones(3)).tolist() == [2, 2]
    assert not collections
