import json

import numpy as np
import pytest
import torch

import pullback as pb
from foreign import compiling_device

START = np.linspace(-2, 2, 37)
OPTIMISERS = {
    "sgd": ("SGD", {}),
    "sgd-maximize": ("SGD", {"maximize": True, "lr": 0.002}),
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True}),
    "adam": ("Adam", {"eps": 1e-6}),
    "amsgrad": ("Adam", {"betas": (0.0, 0.5), "amsgrad": True, "maximize": True}),
    "adamw": ("AdamW", {}),
}
every_optimiser = pytest.mark.parametrize("kind", OPTIMISERS)


class Run:
    """Two groups, a changing rate, and parameters that get no gradient in some steps."""

    def __init__(self, m, kind, dtype="float64", device="cpu", values=None):
        values = values or [START, START[:5] + 3, START[5:10]]
        options = {"dtype": getattr(m, dtype), "device": device, "requires_grad": True}
        self.leaves = a, b, c = [m.tensor(x, **options) for x in values]
        name, options = OPTIMISERS[kind]
        groups = [{"params": [c, a]}, {"params": b, "weight_decay": 0.1}]
        self.optimiser = getattr(m.optim, name)(groups, **{"lr": 0.05} | options)

    def step(self, uses_b, uses_c):
        a, b, c = self.leaves
        self.optimiser.zero_grad()
        loss = (a - 0.3).square().sum()
        loss = loss + (b.sin() * a[:5]).sum() if uses_b else loss
        (loss + c.cos().sum() if uses_c else loss).backward()
        self.optimiser.step()

    def train(self, start=0, stop=20, step=None):
        for i in range(start, stop):
            self.optimiser.param_groups[0]["lr"] *= 0.95
            (step or self.step)(i >= 3, i not in (5, 6))
        return np.concatenate(self.values())

    def values(self):
        return [x.detach().numpy().copy() for x in self.leaves]


@every_optimiser
def test_follows_pytorch_in_float64(kind):
    np.testing.assert_allclose(Run(pb, kind).train(), Run(torch, kind).train(), rtol=0, atol=1e-12)


@every_optimiser
def test_follows_pytorch_on_each_device(kind, device):
    ours = Run(pb, kind, "float32", device).train()
    np.testing.assert_allclose(ours, Run(torch, kind).train(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["momentum", "amsgrad", "adamw"])
def test_compiles_for_cuda(kind):
    pytest.importorskip("cuda.bindings")
    assert Run(pb, kind, "float32", compiling_device("sm_90")).train(0, 1).shape == (47,)


@every_optimiser
@pytest.mark.parametrize("pause", [0, 2, 9])
def test_resumes_with_the_same_bits(kind, pause):
    first = Run(pb, kind)
    first.train(0, pause)
    second, snapshot = Run(pb, kind, values=first.values()), first.optimiser.state_dict()
    expected = first.train(pause)  # Training on leaves the snapshot as it was.
    leaves = [leaf for state in second.optimiser.state.values() for leaf in state.values()]
    second.optimiser.load_state_dict(snapshot)
    assert second.train(pause).tobytes() == expected.tobytes()
    after = [leaf for state in second.optimiser.state.values() for leaf in state.values()]
    assert list(map(id, leaves)) == list(map(id, after))


@every_optimiser
@pytest.mark.parametrize(("saver", "loader"), [(torch, pb), (pb, torch)])
def test_exchanges_state_with_pytorch(kind, saver, loader):
    first = Run(saver, kind)
    first.train(0, 8)
    second, snapshot = Run(loader, kind, values=first.values()), first.optimiser.state_dict()
    if loader is torch:
        for state in snapshot["state"].values():
            state.update({name: torch.tensor(x.numpy()) for name, x in state.items()})
    second.optimiser.load_state_dict(snapshot)
    np.testing.assert_allclose(second.train(8), first.train(8), rtol=0, atol=1e-12)


def test_a_state_that_does_not_fit_changes_nothing():
    run, twin, other = Run(pb, "adam"), Run(pb, "adam"), Run(pb, "adam")
    other.train(0, 4)
    misshapen, partial, short = (other.optimiser.state_dict() for _ in range(3))
    misshapen["state"][2]["exp_avg"] = pb.zeros(6)
    del partial["state"][2]["exp_avg_sq"], short["param_groups"][1]
    for state, message in [
        (misshapen, r"exp_avg must have shape \(5,\); got \(6,\)"),
        (partial, "lacks exp_avg_sq"),
        (short, r"must have \[2, 1\] parameters; got \[2\]"),
        (Run(pb, "sgd").optimiser.state_dict(), "another optimiser"),
        ({"weight": pb.zeros(1)}, "takes what state_dict returned"),
    ]:
        with pytest.raises(pb.PullbackError, match=message):
            run.optimiser.load_state_dict(state)
    assert run.train().tobytes() == twin.train().tobytes()


def test_momentum_can_be_switched_on_later():
    results = []
    for run in (Run(pb, "sgd"), Run(torch, "sgd")):
        run.train(0, 4)
        run.optimiser.param_groups[0].update(momentum=0.7, dampening=0.5)
        results.append(run.train(4))
    np.testing.assert_allclose(*results, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "counter"), [("adamw", "AdamCount"), ("momentum", "MomentumCount")]
)
def test_a_step_is_one_op_for_each_parameter(kind, counter):
    name, options = OPTIMISERS[kind]
    leaves = [pb.ones(3, requires_grad=True) for _ in range(7)]
    optimiser = getattr(pb.optim, name)(leaves, **options)

    def step(grad):
        for leaf in leaves:
            leaf.grad = grad
        optimiser.step()
        return leaves

    names = [node.op.name for node in pb.trace(step, pb.ones(3)).nodes]
    work = [name for name in names if name not in ("Leaf", "Full", "Detach")]
    assert (len(work), work.count(counter)) == (8, 1)


def test_half_parameters_have_float32_state(device):
    x = pb.ones(3, dtype=pb.float16, device=device, requires_grad=True)
    optimiser = pb.optim.Adam([x], lr=0.25)
    x.grad = pb.full_like(x, 2.0**-14)  # Its square is 0 in float16.
    optimiser.step()
    assert (x.tolist(), x.dtype) == ([0.75] * 3, pb.float16)
    assert optimiser.state[x]["exp_avg_sq"].dtype is pb.float32


def test_named_parameters_and_a_closure():
    x = pb.ones(2, requires_grad=True)
    optimiser = pb.optim.SGD([("x", x)], lr=0.25)
    with pb.no_grad():
        assert optimiser.step(lambda: (x * x).sum().backward() or "loss") == "loss"
    assert (x.tolist(), optimiser.param_groups[0]["param_names"]) == ([0.5, 0.5], ["x"])


def test_an_optimiser_of_ones_own_is_scheduled_and_saved(tmp_path):
    class Averaging(pb.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                for x in group["params"]:
                    state = self.state[x]
                    state.update(
                        count=state.get("count", 0) + 1, total=state.get("total", 0) + x.grad
                    )
                    x.assign(x - group["lr"] * state["total"] / state["count"])

    x = pb.zeros(1)
    first, second = (Averaging([x], {"lr": 1.0}) for _ in range(2))
    pb.optim.lr_scheduler.LinearLR(first, 0.5)
    x.grad = pb.ones(1)
    first.step()
    pb.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(pb.load(tmp_path / "state"))
    x.grad = pb.full((1,), 3.0)
    second.step()
    assert x.tolist() == [-1.5]


def warm_cosine(s, o):
    return s.SequentialLR(o, [s.LinearLR(o, 0.01, 1, 4), s.CosineAnnealingLR(o, 11, 1e-3)], [4])


SCHEDULES = {
    "cosine": lambda s, o: s.CosineAnnealingLR(o, T_max=7, eta_min=0.01),
    "linear": lambda s, o: s.LinearLR(o),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "step": lambda s, o: s.StepLR(o, 4),
    "multi-step": lambda s, o: s.MultiStepLR(o, [7, 0, 3, 3], 0.5),
    "to-zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 6),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda i: 0.9**i, lambda i: min(1, i / 5)]),
    "sequential": warm_cosine,
    "three": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1), s.LambdaLR(o, lambda i: 0.9**i), s.CosineAnnealingLR(o, 8)], [3, 9]
    ),
}


def scheduled(m, kind):
    groups = [{"params": [m.ones(1)], "lr": lr} for lr in (0.1, 2.0)]
    return SCHEDULES[kind](m.optim.lr_scheduler, m.optim.SGD(groups))


def rates(schedule, steps):
    seen = []
    for _ in range(steps):
        seen.append([group["lr"] for group in schedule.optimizer.param_groups])
        assert schedule.get_last_lr() == seen[-1]
        schedule.optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize("kind", SCHEDULES)
def test_schedules_follow_pytorch(kind):
    ours, theirs = (rates(scheduled(m, kind), 25) for m in (pb, torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("pause", [2, 4, 10])
@pytest.mark.parametrize("optimiser_first", [False, True])
def test_schedules_resume(kind, pause, optimiser_first):
    first, second = scheduled(pb, kind), scheduled(pb, kind)
    rates(first, pause)
    saved = json.loads(json.dumps([first.optimizer.state_dict(), first.state_dict()]))
    second.optimizer.load_state_dict(saved[0])
    if optimiser_first:
        second = SCHEDULES[kind](pb.optim.lr_scheduler, second.optimizer)
    second.load_state_dict(saved[1])
    assert rates(second, 15) == rates(first, 15)


@every_optimiser
def test_a_jitted_step_follows_rates_gradients_and_loaded_state(kind):
    eager, compiled = Run(pb, kind), Run(pb, kind)
    step = pb.jit(compiled.step)
    compiled.train(0, 4, step)
    early, values = compiled.optimiser.state_dict(), compiled.values()
    expected = eager.train()
    np.testing.assert_allclose(compiled.train(4, 20, step), expected, rtol=0, atol=1e-12)
    traces = len(step.graphs)
    for leaf, value in zip(compiled.leaves, values, strict=True):
        leaf.assign(pb.tensor(value))
    compiled.optimiser.load_state_dict(early)
    np.testing.assert_allclose(compiled.train(4, 20, step), expected, rtol=0, atol=1e-12)
    assert len(step.graphs) == traces <= 4


@pytest.mark.parametrize("place", ["before", "after", "outside"])
@pytest.mark.parametrize("kind", ["nesterov", "adamw"])
def test_a_jitted_step_follows_a_schedule(kind, place, device):
    def train(compile):
        run = Run(pb, kind, "float32", device)
        schedule = warm_cosine(pb.optim.lr_scheduler, run.optimiser)

        @compile
        def step():
            if place == "before":
                schedule.step()
            run.optimiser.zero_grad()
            sum(x.sin().sum() for x in run.leaves).backward()
            pb.nn.utils.clip_grad_norm_(run.leaves, 2.0)
            run.optimiser.step()
            if place == "after":
                schedule.step()

        for _ in range(10):
            step()
            if place == "outside":
                schedule.step()
        return np.concatenate(run.values()), schedule.state_dict(), step

    (expected, schedule, _), (values, state, step) = train(lambda fn: fn), train(pb.jit)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6)
    assert (state, len(step.graphs)) == (schedule, 1)


def grow_a_parameter(m, run):
    """As when a grid is refined, or points are added."""
    old = run.leaves[2]
    new = run.leaves[2] = old.detach().repeat(2).requires_grad_()
    state = run.optimiser.state.pop(old)
    run.optimiser.state[new] = {k: x.repeat(2) if x.ndim else x for k, x in state.items()}
    run.optimiser.param_groups[0]["params"][0] = new


def replace_entry(name):
    def edit(m, run):
        state = run.optimiser.state[run.leaves[0]]
        state[name] = m.ones_like(state[name])

    return edit


EDITS = {
    "clear": lambda m, run: run.optimiser.state.clear(),
    "drop-one": lambda m, run: run.optimiser.state.pop(run.leaves[0]),
    "remove": lambda m, run: run.optimiser.param_groups[0]["params"].pop(0),
    "grow": grow_a_parameter,
    "moment": replace_entry("exp_avg"),
    "count": replace_entry("step"),
}


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_state_and_groups_can_be_edited_as_in_pytorch(edit, jitted):
    def train(m):
        run = Run(m, "adam")
        step = pb.jit(run.step) if jitted and m is pb else run.step
        run.train(7, 10, step)
        EDITS[edit](m, run)
        return run.train(10, 13, step)

    np.testing.assert_allclose(train(pb), train(torch), rtol=0, atol=1e-12)


def test_a_jitted_step_follows_a_module_that_moves_and_comes_back():
    def train(wrap):
        pb.manual_seed(0)
        model = pb.nn.Linear(2, 1)
        optimiser = pb.optim.Adam(model.parameters(), 0.1)
        update = wrap(optimiser.step)
        for dtype in (pb.float32, pb.float64, pb.float64, pb.float32, pb.float32):
            model.to(dtype).zero_grad()
            model.weight.square().sum().backward()
            update()
        return model.weight.numpy()

    np.testing.assert_allclose(train(pb.jit), train(lambda step: step), rtol=1e-6)


def test_a_jitted_step_follows_options_that_change_its_ops():
    def train(compile):
        run, late = Run(pb, "sgd"), pb.ones(2, dtype=pb.float64, requires_grad=True)
        update = compile(run.optimiser.step)
        for i in range(8):
            if i == 2:
                run.optimiser.param_groups[0]["momentum"] = 0.5
            if i == 5:
                run.optimiser.add_param_group({"params": late})
            for x in (*run.leaves, late):
                x.grad = x.detach().cos()
            update()
        run.optimiser.param_groups[0]["lr"] = -1
        with pytest.raises(pb.PullbackError, match="at least 0"):
            update()
        return np.concatenate([*run.values(), late.numpy()])

    np.testing.assert_allclose(train(pb.jit), train(lambda fn: fn), rtol=0, atol=1e-12)


def clipped(m, clip, *args, **options):
    leaves = [
        m.tensor(x, requires_grad=True, **options) for x in (START, START[3], START[:0], START)
    ]
    sum((x**3).sum() for x in leaves[:3]).backward()
    norm = getattr(m.nn.utils, clip)(iter(leaves), *args)
    assert leaves[3].grad is None
    return [*leaves[0].grad.tolist(), leaves[1].grad.item(), 0 if norm is None else norm.item()]


@pytest.mark.parametrize(
    "arguments",
    [("clip_grad_norm_", 2.0), ("clip_grad_norm_", 1e4), ("clip_grad_norm_", 1, 1),
     ("clip_grad_norm_", 1, 3.5), ("clip_grad_value_", 2.5)],
)  # fmt: skip
def test_clipping_follows_pytorch(arguments, device):
    expected = clipped(torch, *arguments)
    np.testing.assert_allclose(clipped(pb, *arguments), expected, rtol=1e-13)
    ours = clipped(pb, *arguments, dtype=pb.float32, device=device)
    np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_clipping_halves_and_values_that_are_not_finite(device):
    x = pb.ones(4, dtype=pb.float16, device=device, requires_grad=True)
    x.grad = pb.full_like(x, 60000.0)  # Their norm is past float16.
    assert pb.nn.utils.clip_grad_norm_(x, 1.0).item() == 120000
    assert (x.grad.tolist(), x.grad.dtype) == ([0.5] * 4, pb.float16)
    assert pb.nn.utils.clip_grad_norm_(x, 0.25, "inf").item() == 0.5
    x.grad = pb.full_like(x, float("inf"))
    with pytest.raises(pb.PullbackError, match="norm is inf"):
        pb.nn.utils.clip_grad_norm_([x], 1.0, error_if_nonfinite=True)


def test_clipping_reads_nothing_on_the_host():
    x = pb.zeros(2, requires_grad=True)

    def clip(grad):
        x.grad = grad
        return pb.nn.utils.clip_grad_norm_([x], 1.0), x.grad

    norm, grad = pb.trace(clip, pb.zeros(2))(pb.tensor([3.0, 4.0]))
    assert [norm.item(), *grad.tolist()] == pytest.approx([5, 0.6, 0.8])


def test_state_follows_a_module_that_moves(device):
    model = pb.nn.ParameterList([pb.nn.Parameter(pb.ones(2, dtype=pb.float64))])
    optimiser = pb.optim.Adam(model.parameters(), lr=0.25)
    model.to(device, pb.float32)
    model[0].sum().backward()
    optimiser.step()
    assert model[0].tolist() == pytest.approx([0.75, 0.75])


LEAF = pb.ones(2, requires_grad=True)
SGD, SCHEDULERS = pb.optim.SGD, pb.optim.lr_scheduler


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SGD([]), "no parameters"),
        (lambda: SGD({LEAF}), "fixed order"),
        (lambda: SGD([{"lr": 1}]), "'params'"),
        (lambda: SGD([LEAF], nesterov=True), "nesterov needs momentum"),
        (lambda: SGD([LEAF], lr="0.1"), "lr: expects a number"),
        (lambda: SGD([LEAF], momentum=float("nan")), "momentum must be at least 0"),
        (lambda: pb.optim.AdamW([LEAF], eps=-1), "AdamW: eps"),
        (lambda: SCHEDULERS.LinearLR([LEAF]), "takes an optimiser"),
        (lambda: SCHEDULERS.LinearLR(SGD([LEAF]), 0), r"\(0, 1\]"),
        (lambda: SCHEDULERS.LinearLR(SGD([LEAF]), last_epoch=3), "load the optimiser's state"),
        (lambda: SCHEDULERS.CosineAnnealingLR(SGD([LEAF]), 0), "T_max"),
        (lambda: SCHEDULERS.SequentialLR(SGD([LEAF]), [scheduled(pb, "linear")], []), "same"),
        (lambda: scheduled(pb, "linear").load_state_dict({"T_max": 3}), "lacks"),
    ],
)
def test_errors(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_state_that_belongs_to_no_parameter_is_saved():
    first, second = (pb.optim.Optimizer([pb.ones(1, requires_grad=True)], {}) for _ in range(2))
    first.state["steps"] = 3
    second.load_state_dict(first.state_dict())
    assert second.state["steps"] == 3


class Halving:
    """A factor that counts its own calls."""

    def __init__(self):
        self.factor = 2.0

    def __call__(self, _):
        self.factor /= 2
        return self.factor


class Late(pb.optim.lr_scheduler.LRScheduler):
    """A schedule that makes an attribute after its first step."""

    def get_lr(self):
        if self.last_epoch:
            self.rate = getattr(self, "rate", 1.0) / 2
        return [getattr(self, "rate", 1.0)]


@pytest.mark.parametrize("make", [Late, lambda x: pb.optim.lr_scheduler.LambdaLR(x, Halving())])
def test_a_schedule_resumes_with_all_its_state(make, tmp_path):
    first, second = (make(pb.optim.SGD([pb.ones(1, requires_grad=True)], 1.0)) for _ in range(2))
    first.step()
    pb.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(pb.load(tmp_path / "state"))
    second.step()
    assert second.get_last_lr() == [0.25]


def test_a_milestone_that_pytorch_saved_twice_counts_twice():
    theirs = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    ours = pb.optim.lr_scheduler.MultiStepLR(pb.optim.SGD([pb.ones(1, requires_grad=True)]), [])
    ours.load_state_dict(torch.optim.lr_scheduler.MultiStepLR(theirs, [1, 1], 0.5).state_dict())
    ours.step()
    assert ours.get_last_lr() == [0.25]


def test_adamw_stays_decoupled_when_it_loads_adams_state():
    w = pb.ones((), requires_grad=True)
    optimiser = pb.optim.AdamW([w])
    optimiser.load_state_dict(pb.optim.Adam([w], 0.1, weight_decay=0.1).state_dict())
    w.grad = pb.zeros(())
    optimiser.step()
    assert w.item() == pytest.approx(0.99)


def rosenbrock(m, options, steps, state=None):
    """Where L-BFGS stands after each step, and how often it has called the closure by then."""
    x, y = (m.tensor(v, dtype=m.float64, requires_grad=True) for v in ([-1.2, 1.0], [[0.5], [2.0]]))
    optimiser, calls, path = m.optim.LBFGS([x, y], **options), [], []

    def closure():
        optimiser.zero_grad()
        calls.append((100 * (y.T - x * x).square() + (1 - x).square()).sum())
        calls[-1].backward()
        return calls[-1]

    for _ in range(steps):
        path.append(
            [optimiser.step(closure).item(), len(calls), *x.tolist(), *y.flatten().tolist()]
        )
        if state is not None:
            saved, optimiser = state(optimiser.state_dict()), m.optim.LBFGS([x, y], **options)
            optimiser.load_state_dict(saved)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.3, "max_iter": 4, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 6},
        {"line_search_fn": "strong_wolfe", "lr": 50, "max_iter": 5, "max_eval": 30},
        {"line_search_fn": "strong_wolfe", "lr": 1e-3, "max_iter": 5, "max_eval": 12},
    ],
)
def test_lbfgs_takes_pytorchs_steps_and_resumes(options, tmp_path):
    def through_a_file(state):
        pb.save(state, tmp_path / "state")
        return pb.load(tmp_path / "state")

    path = rosenbrock(pb, options, 4)
    np.testing.assert_allclose(path, rosenbrock(torch, options, 4), rtol=1e-6)
    assert rosenbrock(pb, options, 4, through_a_file) == path


def test_lbfgs_with_a_compiled_closure_steps_back_from_nan(device):
    x = pb.tensor([3.0, 0.2], device=device, requires_grad=True)
    optimiser = pb.optim.LBFGS([x], lr=40, max_eval=200, line_search_fn="strong_wolfe")

    @pb.jit
    def closure():
        optimiser.zero_grad()
        loss = (x - x.log()).sum()
        loss.backward()
        return loss

    optimiser.step(closure)
    np.testing.assert_allclose(x.numpy(), 1, rtol=1e-2)
    with pytest.raises(pb.PullbackError, match="compile its closure"):
        pb.jit(optimiser.step)(closure)
