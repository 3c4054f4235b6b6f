"""Applying an op to PyTorch's tensors, and putting it on PyTorch's tape.

`torch.library.register_autograd` has no forward mode and does not serve `torch.func`. So each
operator's autograd kernel is written as PyTorch's own are: it records one level, and dispatches
again for the levels below. Plain tensors skip the dispatcher, which would double a call's cost.
"""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import msgspec
import torch
from torch import Tensor
from torch.autograd import forward_ad

from pullback.graph import Op
from pullback.ops.arithmetic import Add
from pullback.ops.creation import Full
from pullback.ops.movement import Expand, Reshape
from pullback.ops.reduction import Sum
from pullback.ops.rules import Needs
from pullback.torch import private, shortcuts
from pullback.torch.derivatives import Recipe, Rules
from pullback.torch.execution import OpLauncher, is_plain, launcher_for
from pullback.torch.schemas import OPERATORS
from pullback.torch.shapes import TORCH_DTYPES, result_types, type_of, wants_contiguous_gradient
from pullback.torch.tracing import untraced

_is_grad_enabled = torch.is_grad_enabled
_requires_grad = operator.attrgetter("requires_grad")
_encode = msgspec.msgpack.Encoder().encode

# The rules also add terms, sum and spread a bias, and make zeros. These need no operators of ours.
_LEFT_TO_PYTORCH: dict[type[Op], Callable[..., Tensor]] = {
    Add: lambda op, a, b: a + b,
    Sum: lambda op, x: x.sum(op.axes),
    Reshape: lambda op, x: x.reshape(op.shape),
    Expand: lambda op, x: x.expand(op.shape),
}


def needs_of(inputs: Sequence[Tensor]) -> Needs:
    """Which of them PyTorch's tape is following. It is empty if the tape is off."""
    return (*map(_requires_grad, inputs),) if _is_grad_enabled() else ()


def apply(op: Op, *inputs: Tensor) -> Sequence[Tensor]:
    """The outputs of `op`."""
    launcher = shortcuts.find(op, inputs)
    return _run(launcher, inputs) if launcher else _apply_anew(op, op, inputs)


def call(read: Callable[..., Op], inputs: Sequence[Tensor], *options: Any) -> Tensor:
    """The output of the op `read(inputs, *options)`, which must depend on nothing else."""
    try:
        key = read, _encode(options)  # As bytes, lists can be hashed, and 1 differs from 1.0.
    except (TypeError, OverflowError):  # Not plain data, but such as a tensor or a symbol.
        return apply(read(inputs, *options), *inputs)[0]
    launcher = shortcuts.find(key, inputs)
    return (
        _run(launcher, inputs) if launcher else _apply_anew(key, read(inputs, *options), inputs)
    )[0]


def _apply_anew(key: Hashable, op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if launcher := _prepared(key, op, inputs):
        return _run(launcher, inputs)
    result_types(op, inputs)  # From inside a fake kernel, an error would also be logged.
    return OPERATORS[type(op)](op, inputs)


def _prepared(key: Hashable, work: Op | Recipe, inputs: Sequence[Tensor]) -> OpLauncher | None:
    """None if the call must go through the dispatcher."""
    if not is_plain(inputs):
        return None
    launcher = launcher_for(work, inputs)
    shortcuts.remember(key, inputs, launcher)
    return launcher


def _run(launcher: OpLauncher, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(needs_of(inputs)) or private.is_in_forward_mode():
        return _RECORDERS[type(launcher.rules.op)](launcher, *inputs)
    return launcher.run(inputs)


def autograd_kernel(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if is_plain(inputs):
        return apply(op, *inputs)
    with private.single_level():
        return _RECORDERS[type(op)](_Redispatch(op, inputs), *inputs)


class _Redispatch:
    """Stands in for a launcher, and hands the op on to whatever lies below autograd."""

    def __init__(self, op: Any, inputs: Sequence[Tensor]) -> None:
        self.rules = Rules(op, [type_of(op.name, x) for x in inputs])
        self.wants_contiguous_gradient = wants_contiguous_gradient(op, inputs[0])
        self._below = private.below_autograd()

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        op = self.rules.op
        with self._below:
            return tuple(OPERATORS[type(op)](op, inputs))


def _follow(recipe: Recipe, given: list[Tensor]) -> list[Tensor | None]:
    values = {leaf.id: x for leaf, x in zip(recipe.inputs, given, strict=True)}
    for node in recipe.steps:
        op, inputs = node.op, [values[x.id] for x in node.inputs]
        if isinstance(op, Full):
            dtype, device = TORCH_DTYPES[op.dtype], given[0].device
            results: Sequence[Tensor] = [torch.full(op.shape, op.value, dtype=dtype, device=device)]
        elif type(op) in _LEFT_TO_PYTORCH:
            results = [_LEFT_TO_PYTORCH[type(op)](op, *inputs)]
        else:
            results = apply(op, *inputs)
        values.update(zip((out.id for out in node.outputs), results, strict=True))
    return recipe.arrange([values[out.id] for out in recipe.outputs])


def _forward(ctx: Any, launcher: Any, *inputs: Tensor) -> Any:
    ctx.rules = rules = launcher.rules
    ctx.wants_contiguous_gradient = launcher.wants_contiguous_gradient
    ctx.save_for_backward(*map(inputs.__getitem__, rules.saved))
    ctx.set_materialize_grads(False)
    if private.is_in_forward_mode():
        ctx.save_for_forward(*inputs)
    return launcher.run(inputs)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    given = [grad for grad in grads if grad is not None]
    if not given:
        return (None,) * len(ctx.needs_input_grad)
    present = (True,) if len(grads) == 1 else tuple(grad is not None for grad in grads)
    recipe = ctx.rules.reverse(ctx.needs_input_grad[1:], present)
    # As in PyTorch, an op that saves nothing allows a second pass without `retain_graph`.
    values = [*ctx.saved_tensors, *given] if ctx.rules.saved else given
    # If nothing will differentiate the steps, they make one launcher, and so one launch of a graph.
    is_last = recipe.steps and not _is_grad_enabled() and not private.is_in_forward_mode()
    if is_last and (
        launcher := shortcuts.find(recipe, values) or _prepared(recipe, recipe, values)
    ):
        results = recipe.arrange(launcher.run(values))
    else:
        results = _follow(recipe, values)
    if ctx.wants_contiguous_gradient and results[0] is not None:
        results[0] = results[0].contiguous()
    return None, *results


@contextlib.contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """For a Function's `jvp`. PyTorch turns forward mode off there, but outer levels need it."""
    with private.set_forward_grad(True):
        yield [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
    recipe = ctx.rules.forward(tuple(tangent is not None for tangent in tangents))
    with saved_primals(ctx) as primals:
        given = [tangent for tangent in tangents if tangent is not None]
        moved = zip(_follow(recipe, [*primals, *given]), ctx.rules.outputs, strict=True)
        return tuple(_fitted(tangent, primals[0], *kind) for tangent, kind in moved)


def _fitted(tangent: Tensor | None, beside: Tensor, shape: Any, dtype: Any) -> Tensor:
    if tangent is None:
        return beside.new_zeros(shape, dtype=TORCH_DTYPES[dtype])
    return tangent if tangent.shape == shape else tangent.expand(shape).contiguous()


def recorder(name: str, forward: Any, backward: Any, jvp: Any) -> Callable[..., Sequence[Tensor]]:
    """The `apply` of a Function that records one level, and leaves the rest to the dispatcher."""
    rules = {"forward": forward, "backward": untraced(backward), "jvp": jvp}
    methods = {key: staticmethod(rule) for key, rule in rules.items()}
    function: Any = type(f"Pullback{name}", (private.SingleLevelFunction,), methods)
    return cast(Callable[..., Sequence[Tensor]], function.apply)


# Each op has its own Function, which names its tape's nodes.
_RECORDERS = {kind: recorder(kind.__name__, _forward, _backward, _jvp) for kind in OPERATORS}
