"""An op's own derivative rules, written down as recipes for PyTorch's tensors.

Running a rule takes longer than launching its kernels, so a backward pass only follows its recipe.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.emitter import emit
from pullback.autodiff.mode import GradMode, executed_by, observed_by, restores_mode
from pullback.autodiff.recorder import StagingRecorder
from pullback.backends import Array, Device, Layout, get_device
from pullback.compiler.passes.lifetimes import prune
from pullback.graph import Graph, Leaf, Node, Op, TensorIr, TensorType, Typed
from pullback.ops.rules import Call, Composite, Differentiable, Needs
from pullback.tensors.core import Tensor, wrap
from pullback.torch.shapes import infer


class Recipe(Graph):
    """A graph whose `result` has an output's number, or None for zero, for each thing asked for.

    It is a key on the hot path, so it compares by identity.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__
    result: tuple[int | None, ...]

    @functools.cached_property
    def steps(self) -> list[Node]:
        return [node for node in self.nodes if not isinstance(node.op, Leaf)]

    def arrange(self, outputs: Sequence[Any]) -> list[Any]:
        return [None if number is None else outputs[number] for number in self.result]


class _SymbolicRecorder(StagingRecorder):
    """Under `torch.compile` a size may be a symbol, which can be neither hashed nor fixed."""

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        if isinstance(op, Composite):  # PyTorch has operators only for their parts.
            return dispatch.run_decomposed(op, arrays)
        return super().run(op, arrays, device)

    def output_types(self, op: Op, inputs: Sequence[TensorIr]) -> Sequence[Typed]:
        return infer(op, inputs)

    def layout(self, value: TensorIr, device: Device) -> Layout:
        return Layout(device, value.dtype, value.shape, (0,) * len(value.shape), True)


@restores_mode
def record(fn: Callable[..., Any], types: Sequence[Typed | None]) -> Recipe:
    """What `fn` does to tensors of these types. Where a type is None, it is given None."""
    recorder, device = _SymbolicRecorder(), get_device("cpu")
    given = [None if kind is None else wrap(recorder.leaf(kind, device)) for kind in types]
    with executed_by(recorder), observed_by(()), GradMode(False):
        returned = fn(*given)

    def values(tensors: Sequence[Tensor | None]) -> tuple[TensorIr, ...]:
        return tuple(recorder.value(x._array) for x in tensors if x is not None)

    numbers = itertools.count()
    result = tuple(None if x is None else next(numbers) for x in returned)
    graph = prune(Graph(tuple(recorder.nodes), values(given), values(returned)))
    return Recipe(graph.nodes, graph.inputs, graph.outputs, result=result)


class Rules:
    """Those of one op on inputs of given types."""

    def __init__(self, op: Differentiable, types: Sequence[TensorType]) -> None:
        self.op, self.types = op, types
        self.outputs = infer(op, types)
        # Saving all that any gradient reads, as PyTorch does, spares the rules their stand-ins.
        # It does not save a bias, which a program may therefore change before the backward pass.
        read = [name for name in op.reads((True,) * len(types)) if name != "bias"]
        self.saved = [op.input_names.index(name) for name in read]
        self._known: dict[object, Recipe] = {}

    def reverse(self, needs: Needs, present: Needs) -> Recipe:
        """From the saved inputs and then the `present` gradients, to the inputs' gradients."""
        if (needs, present) not in self._known:
            self._known[needs, present] = self._record(
                functools.partial(self.op.vjp, needs=needs), self.saved, self.outputs, present
            )
        return self._known[needs, present]

    def forward(self, present: Needs) -> Recipe:
        """From the inputs and then the `present` tangents, to the outputs' tangents."""
        return self._record(self.op.jvp, range(len(self.types)), self.types, present)

    def _record(
        self,
        rule: Callable[..., Any],
        inputs: Sequence[int],
        seeds: Sequence[TensorType],
        present: Needs,
    ) -> Recipe:
        names = [self.op.input_names[at] for at in inputs]

        def apply(*given: Any) -> Any:
            values = dict(zip(names, given, strict=False))
            for name, kind in zip(self.op.input_names, self.types, strict=False):
                if name == "bias" and name not in values:  # Only its type is read.
                    values[name] = emit.zeros(given[0], kind.shape, kind.dtype)
            return rule(emit, Call(values, self.types), given[len(names) :])

        moving = [seed if is_there else None for seed, is_there in zip(seeds, present, strict=True)]
        return record(apply, [*(self.types[at] for at in inputs), *moving])
