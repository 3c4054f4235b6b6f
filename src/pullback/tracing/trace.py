"""Tracing: writing down the ops that a function runs, as a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.custom import CustomCall
from pullback.autodiff.mode import Observer, mode, observed_by, restores_mode
from pullback.autodiff.recorder import Recorder
from pullback.autodiff.trees import map_leaves
from pullback.autodiff.views import current
from pullback.backends import Array
from pullback.compiler.passes.lifetimes import prune
from pullback.errors import AutodiffError, DTypeError
from pullback.functional import stream
from pullback.graph import Graph, Leaf, Op, Result, TensorId, TensorIr
from pullback.ops.creation import Random
from pullback.ops.movement import Detach, Reshape, Transfer
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.callable_graph import CallableGraph, on_device


class _Tracer(Recorder, Observer):
    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[TensorId, Array] = {}
        self.gradients: list[TensorIr] = []
        self._began_with_grad = mode.grad_enabled
        # What was computed under no_grad, and the Detach that hides it from later derivatives.
        self._untracked: dict[TensorIr, TensorIr | None] = {}

    def leaf(self, x: Tensor) -> TensorIr:
        return self.note(Leaf(x.shape, x.dtype), (), [x._array])[0]

    def read(self, x: Tensor) -> TensorIr:
        """`x` in the graph. What the function took from outside becomes a constant."""
        if (known := self.values.get(x._array)) is None:
            known = self.leaf(x)
            self.captured[known.id] = x._array
        if not (mode.grad_enabled and known in self._untracked):
            return known
        device = self.devices[known.id]
        detached = self._untracked[known] or self.add(Detach(), [known], [known], device)[0]
        self._untracked[known] = detached
        return detached

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if isinstance(op, Transfer):
            if self._is_traced(inputs[0]):
                raise AutodiffError(
                    f"trace: a graph runs on one device, but the function moves a tensor from "
                    f"{op.source} to {op.destination}"
                )
            return
        op = op.from_options(op.options)  # Each in its declared type, as a file holds it.
        values = self.note(op, [self.read(x) for x in inputs], [x._array for x in outputs])
        if inputs and self._began_with_grad and not mode.grad_enabled:
            self._untracked.update(dict.fromkeys(values))

    def check_readable(self, x: Tensor) -> None:
        if self._is_traced(x):
            raise AutodiffError(
                "trace: item, numpy, bool and the like cannot read a traced tensor, since the "
                "graph would keep today's value; use pb.where in place of a branch"
            )

    def note_gradient(self, grad: Tensor) -> None:
        if (known := self.values.get(grad._array)) is not None:
            self.gradients.append(known)

    def note_untracked_write(self, x: Tensor, value: Tensor, keeps_tangent: bool) -> None:
        if self._is_traced(x) and not x.is_leaf:
            raise AutodiffError(
                "trace: a graph cannot change a value and keep its history, as a write through "
                ".data or under no_grad does. Use y + (z - y).detach()"
            )

    def note_custom(self, call: CustomCall) -> None:
        if mode.grad_enabled and any(map(self._is_traced, call.inputs)):
            raise AutodiffError(
                f"trace: a graph cannot hold the derivatives of {call.name}. For its values alone, "
                "trace it under no_grad; or use pb.jit"
            )

    def _is_traced(self, x: Tensor) -> bool:
        """Whether it is a value of the graph other than a constant."""
        known = self.values.get(x._array)
        return known is not None and known.id not in self.captured


@restores_mode
def trace(fn: Callable[..., Any], *inputs: Tensor) -> CallableGraph:
    """Runs `fn(*inputs)` once, and returns the ops that it ran, backward ops included.

    `fn` returns a tensor, or tuples and lists of tensors and None. Other tensors that it uses
    become constants. Ops that lead neither to its result nor to a `.grad` are left out. It may
    draw random numbers only after its own `manual_seed`.
    """
    dispatch.check_callable("trace", fn)
    dispatch.check_tensor("trace", *inputs)
    tracer, has_drawn = _Tracer(), stream.watch()
    # Leaves of their own keep the inputs' `.grad` as it is, and tell apart one that is given twice.
    aliases = [wrap(dispatch.apply(Reshape(x.shape), x)._array) for x in inputs]
    leaves = tuple(tracer.leaf(alias) for alias in aliases)
    with observed_by((*mode.observers, tracer)):
        returned = fn(
            *(a.requires_grad_(x.requires_grad) for a, x in zip(aliases, inputs, strict=True))
        )
        map_leaves(lambda x: isinstance(x, Tensor) and current(x), returned)
    outputs: list[TensorIr] = []
    result = _number_outputs(returned, tracer, outputs)
    devices = list(dict.fromkeys(device.name for device in tracer.devices.values())) or ["cpu"]
    if len(devices) > 1:
        raise AutodiffError(f"trace: a graph runs on one device; got {', '.join(devices)}")
    constants = {key: host.download(array).tobytes() for key, array in tracer.captured.items()}
    graph = Graph(tuple(tracer.nodes), leaves, tuple(outputs), constants, result)
    if has_drawn() and any(isinstance(node.op, Random) for node in prune(graph).nodes):
        raise AutodiffError(
            "trace: the function draws random numbers, which every call of the graph would repeat; "
            "call eval() on a model with dropout, pass the noise as an input, or use pb.jit. "
            "To keep one draw, call pb.manual_seed in the function"
        )
    return on_device(prune(graph, keep=tracer.gradients), devices[0])


def _number_outputs(returned: object, tracer: _Tracer, outputs: list[TensorIr]) -> Result:
    if isinstance(returned, Tensor):
        outputs.append(tracer.read(returned))
        return len(outputs) - 1
    if isinstance(returned, tuple | list):
        return tuple(_number_outputs(item, tracer, outputs) for item in returned)
    if returned is not None:
        raise DTypeError(
            "trace: the function must return tensors, in tuples or lists if several; "
            f"got {type(returned).__name__}"
        )
    return None
