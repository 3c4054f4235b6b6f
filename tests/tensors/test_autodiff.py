"""The tape and forward mode. The table of ops checks each op's own rules."""

import gc
import math
import threading
import weakref

import pytest

import pullback as pb
from pullback.autodiff.mode import Observer, observed_by


def leaf(value, **options):
    return pb.tensor(value, dtype=options.pop("dtype", pb.float64), requires_grad=True, **options)


def reverse(function):
    return lambda x: pb.grad(function(x), x, create_graph=True)[0]


def forward(function):
    return lambda x: pb.jvp(function, (x,), (pb.ones_like(x),))[1]


@pytest.mark.parametrize(
    "modes", ["rrrr", "ffff", "frfr", "rfrf", "rrff", "ffrr", "rrrrrr"], ids=str
)
def test_modes_nest_to_any_order(modes):
    def function(x):
        return x.sin() * x.exp()

    for letter in modes:
        function = reverse(function) if letter == "r" else forward(function)
    order, x = len(modes), 0.7
    expected = 2 ** (order / 2) * math.exp(x) * math.sin(x + order * math.pi / 4)
    assert function(leaf(x)).item() == pytest.approx(expected, rel=1e-12)


def test_nested_tangents_are_not_confused():
    def inner_slope(x):
        return x * pb.jvp(lambda y: x + y, (x,), (pb.ones_like(x),))[1]

    assert forward(inner_slope)(leaf(3.0)).item() == 1


def test_jvp_keeps_containers_and_fills_in_zeros():
    x, constant = pb.tensor([1.0, 2.0]), pb.ones(3)
    out, tangent = pb.jvp(lambda x: {"a": (x * x, None), "b": constant}, (x,), (x,))
    assert out["a"][0].tolist() == [1, 4]
    assert (tangent["a"][0].tolist(), tangent["a"][1]) == ([2, 8], None)
    assert tangent["b"].tolist() == [0, 0, 0]


def test_backward_accumulates_in_leaves_only():
    x = leaf(3.0)
    y = x * x
    (y + y * x).backward()
    (x * 2).backward()
    assert (x.grad.item(), y.grad, x.grad.requires_grad) == (6 + 27 + 2, None, False)


def test_grad_reaches_intermediates_and_leaves_dot_grad_alone():
    x = leaf(3.0)
    y = x * x
    assert [g.item() for g in pb.grad(y * y, [y, x, y])] == [18, 108, 18]
    assert x.grad is None


def test_gradients_of_several_leaves_are_separate_tensors():
    a, b = leaf([1.0]), leaf([2.0])
    (a + b).sum().backward()
    a.grad.assign(a.grad * 5)
    assert b.grad.tolist() == [1]


def test_an_unused_input_is_an_error_unless_allowed():
    x, unused = leaf(1.0), leaf([1.0, 2.0])
    with pytest.raises(pb.PullbackError, match="do not depend on input 1"):
        pb.grad(x + 1, [x, unused])
    assert pb.grad(x + 1, unused, allow_unused=True) == (None,)
    assert pb.grad(x + 1, unused, materialize_grads=True)[0].tolist() == [0, 0]


def test_only_the_wanted_gradients_are_computed():
    differentiated = []

    class Watcher(Observer):
        def observe(self, op, inputs, outputs):
            if isinstance(op, pb.ir.Derivative):
                differentiated.append(op.of.name)

    a, b = leaf(1.0), leaf(2.0)
    with observed_by((Watcher(),)):
        pb.grad(a.sin() * b.exp(), a)
    assert differentiated == ["Sin"]


def test_a_second_backward_needs_retain_graph():
    x = leaf(2.0)
    y = x.exp()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(pb.PullbackError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == pytest.approx(2 * math.exp(2))


def test_assign_leaves_saved_values_and_the_leaf_s_identity():
    w = leaf(3.0)
    y = w * w
    w.assign(w + 1)
    y.backward()
    assert (w.item(), w.grad.item(), w.is_leaf, w.requires_grad) == (4, 6, True, True)


def test_only_what_a_rule_reads_is_kept_and_backward_frees_it():
    gc.disable()  # Memory must come back without waiting for the cycle collector.
    try:
        shifted = leaf([1.0]) + 1
        doubled = shifted * 2
        result = doubled.sin().sum()
        unread, read = weakref.ref(shifted._array), weakref.ref(doubled._array)
        del shifted, doubled
        assert (unread() is None, read() is None) == (True, False)
        result.backward()
        assert read() is None

        result = leaf([1.0]).exp()
        saved_output = weakref.ref(result._array)
        del result
        assert saved_output() is None
    finally:
        gc.enable()


def test_a_long_tape_needs_no_recursion():
    x = y = leaf(0.0)
    for _ in range(20_000):
        y = y + x
    y.backward()
    del y
    assert x.grad.item() == 20_001


def test_no_grad_nests_decorates_and_is_local_to_a_thread():
    x, elsewhere = leaf(1.0), []
    with pb.no_grad():
        assert not (x * 2).requires_grad
        with pb.enable_grad():
            assert (x * 2).requires_grad
        thread = threading.Thread(target=lambda: elsewhere.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert elsewhere == [True]
    for decorate in (pb.no_grad, pb.no_grad()):
        assert not decorate(lambda: x * 2)().requires_grad
    with pytest.raises(ZeroDivisionError), pb.no_grad():
        _ = 1 / 0
    assert pb.is_grad_enabled()


def test_gradients_cross_dtypes_and_devices(device):
    x = leaf([1.0, 2.0])
    y = x.to(device, pb.float32)
    (y * y).half().sum().backward()
    assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([2, 4], pb.float64, "cpu")


def test_integer_results_have_no_history():
    x = leaf([1.5])
    assert not any(y.requires_grad for y in (x.long(), x > 0, x.argmax()))


def test_a_decorated_generator_has_its_mode_and_its_caller_another():
    seen = []

    @pb.no_grad()
    def steps():
        try:
            given = yield pb.is_grad_enabled()
            yield given, pb.is_grad_enabled(), pb.enable_grad(pb.is_grad_enabled)()
        finally:
            seen.append(pb.is_grad_enabled())

    assert list(steps()) == [False, (None, False, True)]
    running = steps()
    assert (next(running), pb.is_grad_enabled()) == (False, True)
    assert running.send(7) == (7, False, True)
    running.close()
    assert (seen, pb.is_grad_enabled()) == ([False, False], True)


def test_a_numpy_gradient_is_not_taken_for_several():
    x = leaf([1.0, 2.0])
    with pytest.raises(pb.PullbackError, match=r"not numpy\.ndarray"):
        (x * x).backward(x.numpy())
