"""An error opens with the name of the function that the user called."""

import contextlib
import functools
import inspect

import numpy as np
import pytest

import pullback as pb
import table
from cases import CASES
from pullback.autodiff.dispatch import apply

X, Y = pb.ones(2, 3), pb.ones(4)
MISFITS = [pb.ones(7), pb.ones(0, 7, 1, 2, 1, 1), pb.ones(2, 2).bool(), [1.0], "text", -7, 2.5]


class StopError(Exception):
    """Ends a trace before it compiles anything."""


class Spy:
    """Stands for `pb` in a row of the table of ops, and ends it at its first call."""

    def __getattr__(self, name):
        if not inspect.isfunction(function := getattr(pb, name)):
            return function

        def note(*args, **kwargs):
            raise StopError(name, inspect.signature(function).bind(*args, **kwargs))

        return note


@functools.cache
def good_calls():
    calls = {}
    for row in CASES:
        inputs = table.make_inputs(row, row.dtypes[0], "cpu")
        stop = outcome(functools.partial(row.function, Spy(), *inputs))
        if isinstance(stop, StopError) and stop.args and stop.args[0] not in calls:
            name, call = stop.args
            if outcome(functools.partial(getattr(pb, name), *call.args, **call.kwargs)).args == ():
                calls[name] = call  # Else it holds a tensor that lived only in the trace.
    return calls


def outcome(call):
    """What a call raises, or else a bare `StopError`. It is only traced, for speed."""

    def traced():
        call()
        raise StopError

    try:
        pb.jit(traced)()
    except Exception as error:
        return error


def spoilt(function, good, name, value):
    call = inspect.BoundArguments(good.signature, good.arguments | {name: value})
    return outcome(lambda: function(*call.args, **call.kwargs))


def test_no_error_names_an_op_or_another_function():
    errors = []
    for name, good in good_calls().items():
        function = getattr(pb, name)
        for argument in good.arguments:
            tried = (spoilt(function, good, argument, value) for value in MISFITS)
            errors += [(function.__name__, x) for x in tried if isinstance(x, pb.PullbackError)]
    others = {*pb.ir.__all__, *pb.__all__}
    assert len(errors) > 1000
    assert not {f"{name}: {x}" for name, x in errors if str(x).split(":")[0] in others - {name}}


def test_an_array_is_no_flag():
    calls = good_calls().copy()
    for function in vars(pb).values():
        with contextlib.suppress(TypeError):
            if inspect.isfunction(function) and function.__name__ in vars(pb.Tensor):
                calls.setdefault(function.__name__, inspect.signature(function).bind(X))
    errors = {
        (name, flag.name): spoilt(getattr(pb, name), good, flag.name, np.ones(3))
        for name, good in calls.items()
        for flag in good.signature.parameters.values()
        if str(flag.annotation) in ("bool", "bool | None", str(bool))
    }
    assert len(errors) > 30
    assert not {
        (name, flag)
        for (name, flag), x in errors.items()
        if not (isinstance(x, pb.PullbackError) and str(x).startswith(f"{name}: {flag} "))
    }


def add_in_place(x):
    x += Y


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("add", lambda: X + Y),
        ("sub", lambda: [1] - X),
        ("matmul", lambda: X @ Y),
        ("add_", lambda: add_in_place(X.clone())),
        ("lerp_", lambda: X.clone().lerp_(Y, 0.5)),
        ("expand", lambda: X.expand(4, 3)),
        ("conv1d", lambda: pb.conv1d(X[None], pb.ones(1, 5, 1))),
        ("conv2d", lambda: pb.nn.Conv2d(5, 1, 1)(X[None, None])),
        ("add", lambda: pb.checkpoint(lambda x: x + Y, X)),
        ("add", lambda: pb.jit(lambda x: x + Y)(X)),
        ("Add", lambda: apply(pb.ir.Add(), X, Y)),
        ("Add", lambda: pb.ir.Add().output_types(X, Y)),
    ],
)
def test_operators_methods_and_layers_name_their_function_and_ops_themselves(name, mistake):
    with pytest.raises(pb.PullbackError, match=f"^{name}: "):
        mistake()
