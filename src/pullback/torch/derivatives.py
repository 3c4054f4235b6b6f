"""An op's own derivative rules, written down as recipes for PyTorch's tensors.

Running a rule takes longer than launching its kernels, so a backward pass only follows its recipe.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pullback.dtypes import DType
from pullback.graph import Op, Shape, TensorType
from pullback.ops.arithmetic import Add
from pullback.ops.rules import Call, Composite, Differentiable, Emitter, MaybeTerms, Needs
from pullback.torch.shapes import infer


@dataclass(frozen=True, eq=False)
class Recipe:
    """Values are numbered: first those given, and then the outputs of each step."""

    steps: list[tuple[Op, list[int]]]
    results: list[int | None]
    """None stands for zero."""

    @staticmethod
    def of(op: Op, inputs: int) -> "Recipe":
        outputs = range(inputs, inputs + len(op.present_outputs))
        return Recipe([(op, [*range(inputs)])], [*outputs])


class Rules:
    """Those of one op on inputs of given types."""

    def __init__(self, op: Differentiable, types: Sequence[TensorType]) -> None:
        self.op, self.types = op, types
        self.outputs = infer(op, types)
        # Saving all that any gradient reads, as PyTorch does, spares the rules their stand-ins.
        self.saved = [op.input_names.index(name) for name in op.reads((True,) * len(types))]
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
        rule: Callable[..., MaybeTerms],
        inputs: Sequence[int],
        seeds: Sequence[TensorType],
        present: Needs,
    ) -> Recipe:
        recorder = _Recorder()
        values: Any = {self.op.input_names[at]: recorder.term(self.types[at]) for at in inputs}
        pairs = zip(seeds, present, strict=True)
        given = [recorder.term(seed) if is_there else None for seed, is_there in pairs]
        results: Any = rule(cast(Emitter, recorder), Call(values, self.types), given)
        return Recipe(recorder.steps, [term and term.number for term in results])


@dataclass(frozen=True, eq=False)
class _Term:
    recorder: "_Recorder"
    number: int
    shape: Shape
    dtype: DType

    def __add__(self, other: "_Term") -> Any:
        return self.recorder(Add(), self, other)


class _Recorder:
    """As much of an emitter as the bridged ops' rules use."""

    def __init__(self) -> None:
        self.steps: list[tuple[Op, list[int]]] = []
        self._count = 0

    def term(self, kind: TensorType) -> _Term:
        self._count += 1
        return _Term(self, self._count - 1, *kind)

    def __call__(self, op: Op, *inputs: Any) -> Any:
        if isinstance(op, Composite):
            return op.decompose(self, *inputs)
        return self.outputs(op, *inputs)[0]

    def outputs(self, op: Op, *inputs: _Term) -> list[_Term]:
        self.steps.append((op, [x.number for x in inputs]))
        # Of two terms of a sum, only the second can be a bias that is yet to be spread.
        types = [TensorType(inputs[0].shape, inputs[0].dtype)]
        return [*map(self.term, types if isinstance(op, Add) else infer(op, inputs))]
