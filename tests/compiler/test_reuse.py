"""A jitted step writes over old parameters and state, and nothing can tell but by an address."""

import itertools
import random
import sys

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device
from pullback.backends.cuda import compiler
from pullback.compiler import runner

OPTIMISERS = {
    "adam": lambda weights: pb.optim.AdamW(weights, 0.1),
    "momentum": lambda weights: pb.optim.SGD(weights, 0.1, momentum=0.9),
}


def address(x):
    return x._array.block, x._array.address


def ramp(size, device, start=0.0):
    return pb.arange(start, start + size, device=device)


def training(device, optimiser="adam", sizes=(70_001, 5, 1)):
    weights = [(ramp(size, device) / size).requires_grad_() for size in sizes]
    optimiser = OPTIMISERS[optimiser](weights)

    def step(index):
        optimiser.zero_grad()
        (loss := sum(w.sin().sum() * w.gather(0, index).sum() for w in weights)).backward()
        optimiser.step()
        return loss.detach()

    return step, weights, optimiser, pb.tensor([0], device=device)


def state_of(weights, optimiser):
    """Less the count of steps, of which the parameters share one."""
    return [*weights, *(x for w in weights for x in optimiser.state[w].values() if x.ndim)]


def lists(tensors):
    return [x.tolist() for x in tensors]


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.uint8, pb.int64])
def test_any_type_is_updated_in_place_or_beside_a_snapshot(device, dtype):
    x = ramp(35, device).to(dtype)
    step = pb.jit(lambda: (x.add_(1), None)[1])
    before = x.detach()
    for _ in range(3):
        step()
    assert lists([before, x]) == [[*range(35)], [*range(3, 38)]]


@pytest.mark.parametrize("sizes", [(70_001,), (70_001, 5, 1)])
@pytest.mark.parametrize("kind", OPTIMISERS)
def test_a_step_keeps_its_buffers_and_gives_the_same_bits(device, kind, sizes, monkeypatch):
    def train():
        step, weights, optimiser, index = training(device, kind, sizes)
        step, places = pb.jit(step), []
        for _ in range(5):
            step(index)
            places.append([*map(address, state_of(weights, optimiser))])
        kept = [a == b for a, b in zip(*places[-2:], strict=True)]
        return kept, lists(state_of(weights, optimiser))

    kept, found = train()
    assert set(kept) == {True}
    monkeypatch.setattr(runner, "is_private", lambda *_, **__: False)
    assert train() == ([False] * len(kept), found)


WITNESSES = {
    "snapshot": lambda w: w.detach(),
    "clone": lambda w: w.detach().clone(),
    "slice of a snapshot": lambda w: w.detach()[1:],
    "array": lambda w: w.detach().numpy(),
    "earlier result": pb.jit(lambda w: w.detach().reshape(1, -1)),
}


@pytest.mark.parametrize("witness", WITNESSES)
def test_what_saw_the_old_values_keeps_them(device, witness):
    step, weights, optimiser, index = training(device, sizes=(5, 5))
    step = pb.jit(step)
    for _ in range(4):
        step(index)
        seen = [WITNESSES[witness](x) for x in state_of(weights, optimiser)]
        before, old = lists(seen), lists(weights)
        step(index)
        assert (lists(seen), lists(weights) != old) == (before, True)


def test_a_tape_keeps_what_it_saved_and_a_view_follows(device):
    w = ramp(3, device).requires_grad_()
    double = pb.jit(pb.no_grad(lambda: w.mul_(2)))
    double()
    loss = (w * w).sum()
    double()
    assert pb.grad(loss, w)[0].tolist() == [0, 4, 8]
    view = w.data[1:]
    double()
    assert (w.tolist(), view.tolist()) == ([0, 8, 16], [8, 16])


def test_another_librarys_memory_is_not_written_over():
    data = np.arange(4, dtype=np.float32)
    borrowed, lent = pb.from_dlpack(data), ramp(4, "cpu")
    exported = np.from_dlpack(lent)
    before = [*map(address, (borrowed, lent))]
    pb.jit(lambda a, b: (a.mul_(2), b.mul_(3)))(borrowed, lent)
    assert lists([borrowed, lent]) == [[0, 2, 4, 6], [0, 3, 6, 9]]
    assert not {*before} & {*map(address, (borrowed, lent))}
    assert data.tolist() == exported.tolist() == [0, 1, 2, 3]


READS = (
    lambda x: x,
    lambda x: x,
    lambda x: x.T,
    lambda x: x.flip(0),
    lambda x: x[:1],
    lambda x: x[0, 0],
    lambda x: x.roll(1, 1),
    lambda x: x.amax(0),
    lambda x: pb.pad(x[1:], (0, 0, 0, 1)),
)


@pytest.mark.parametrize("seed", range(24))
def test_any_updates_give_what_eager_ones_do(device, seed):
    def update(*tensors):
        draw = random.Random(seed)
        reads = READS[: draw.choice([1, len(READS)])]

        def term():
            return draw.choice(reads)(draw.choice(tensors))

        new = [
            draw.choice([x, *tensors]) * 0.5 + term() if draw.random() < 0.8 else pb.ones_like(x)
            for x in tensors
        ]
        earlier = term() - 1 if draw.random() < 0.5 else term().clone()
        for x, value in zip(tensors, new, strict=True):
            x.copy_(value)
        return earlier

    found = []
    for step in (update, pb.jit(update)):
        tensors = [ramp(200 * 200, device, at).reshape(200, 200).clone() for at in range(3)]
        found.append([x.numpy() for x in [step(*tensors) for _ in range(3)] + tensors])
    for ours, expected in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_bad_index_on_the_cpu_leaves_all_as_it_was():
    step, weights, optimiser, index = training("cpu")
    counter = pb.zeros(3)

    @pb.jit
    def checked_last(index, late):
        step(index)
        counter.add_(1)
        return counter.gather(0, late)

    for _ in range(3):
        checked_last(index, index)
    before = lists([counter, *state_of(weights, optimiser)])
    for indices in (index + 9, index), (index, index + 9):
        with pytest.raises(IndexError):
            checked_last(*indices)
        assert lists([counter, *state_of(weights, optimiser)]) == before


def test_wherever_python_is_interrupted_a_step_is_whole_or_not_begun(device):
    old, shared = ramp(4, device), ramp(4, device)
    step = pb.jit(lambda: (old.add_(1), shared.add_(1), None)[2])
    step()

    def interrupt_after(count):
        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and is_watched(frame) and next(seen) == count:
                raise KeyboardInterrupt
            return trace

        seen = itertools.count()
        return trace

    def is_watched(frame):  # At the edges of a `with`, no real signal lands.
        names = "runner.py", "writes.py", "variant.py", "queue.py"
        return frame.f_code.co_filename.endswith(names)

    outcomes, before = set(), sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 must see this before `settrace`.
    for count in itertools.count(0, 3):
        snapshot = shared.detach()  # So one is written over, and the other is not.
        try:
            sys.settrace(interrupt_after(count))
            step()
            break
        except KeyboardInterrupt:
            assert old.tolist() == shared.tolist()
            outcomes.add(shared[0].item() - snapshot[0].item())
        finally:
            sys.settrace(before)
    assert outcomes == {0, 1}


def test_cuda_is_not_told_that_aliased_buffers_are_apart(monkeypatch):
    pytest.importorskip("cuda.bindings")
    device, kernels, emit = compiling_device("sm_90"), [], compiler.emit_cuda
    monkeypatch.setattr(compiler, "emit_cuda", lambda k: kernels.append(k) or emit(k))
    a, b = (pb.zeros(size, device=device) for size in (5, 9))
    pb.jit(lambda: (a.mul_(a.cos().sin()), b.mul_(b.cos().sin())))()
    assert kernels[-1].name.startswith("batch")
    assert "__restrict__" not in emit(kernels[-1])
