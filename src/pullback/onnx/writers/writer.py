"""The stage on which a model is traced for export. No kernel runs; each op is written as it comes.

`write(w, op, *inputs)` gives an op's ONNX form. It may add nodes with `w.node`, call pullback's
own functions, which are written in turn, or both. It returns each output as a tensor or a `Ref`,
or `NotImplemented`. A composite that has no form is written as its decomposition.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.emitter import decompose
from pullback.autodiff.mode import executed_by, no_grad, observed_by
from pullback.autodiff.recorder import StagingRecorder
from pullback.autodiff.views import current, settle
from pullback.backends import Array, Device, get_device
from pullback.dtypes import DType, Number, bool_, float16, to_numpy
from pullback.graph import Op, TensorId, TensorType, Typed
from pullback.nn.module import Module
from pullback.onnx.draft import Draft, Port, Ref, State
from pullback.onnx.protos import CODES
from pullback.ops.elementwise import Elementwise
from pullback.ops.logic import Cast
from pullback.ops.movement import Transfer
from pullback.ops.rules import Composite
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap

_F = TypeVar("_F", bound=Callable[..., Any])
Input = Tensor | Ref | np.ndarray[Any, Any] | Sequence[int] | None

_FORMS: dict[type[Op], Callable[..., Any]] = {}


def writes(*op_classes: type[Op]) -> Callable[[_F], _F]:
    """Registers the ONNX form of these ops."""

    def register(function: _F) -> _F:
        _FORMS.update(dict.fromkeys(op_classes, function))
        return function

    return register


class Writer(StagingRecorder):
    def __init__(self, module: Module | None) -> None:
        super().__init__()
        self.draft = Draft()
        self._refs: dict[TensorId, Ref] = {}
        self._origins: dict[TensorId, tuple[Op, list[Tensor]]] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._state: dict[Tensor, State] | None = None
        if module is not None:
            self._state = {x: State(name, True) for name, x in module.named_buffers()}
            self._state |= {x: State(name, False) for name, x in module.named_parameters()}

    # For the forms.

    def node(self, op_type: str, *inputs: Input, **attributes: Any) -> Ref:
        """Adds a node. Arrays become constants, and lists of integers int64 ones."""
        return self.draft.node(op_type, *map(self._ref, inputs), **attributes)

    def typed(self, ref: Ref, shape: Sequence[int], like: Tensor) -> Tensor:
        """A node's output as a tensor, on the device and of the dtype of `like`."""
        return self._tensor(ref, TensorType(tuple(shape), like.dtype), like._array.layout.device)

    def origin(self, x: Tensor) -> tuple[Op | None, list[Tensor]]:
        """The op that made `x`, and its inputs."""
        return self._origins.get(self.value(x._array).id, (None, []))

    # For `export`.

    def input(self, like: Tensor, batch_factor: int) -> Tensor:
        shape = (*(size * batch_factor for size in like.shape[:1]), *like.shape[1:])
        self.draft.inputs.append(Port(ref := self.draft.new(), like.dtype, shape))
        return self.typed(ref, shape, like).requires_grad_(like._edge is not None)

    def finish(self, outputs: Sequence[Tensor]) -> Draft:
        # An output needs a name of its own, even if it is an input or another output.
        self.draft.outputs = [Port(self.node("Identity", x), x.dtype, x.shape) for x in outputs]
        self.draft.prune()
        return self.draft

    # As a stage.

    def stand_in(self, x: Tensor) -> Tensor:
        if self.owns(x._array):
            return x
        if x not in self._stand_ins:
            with executed_by(None):
                ref = self.draft.constant(host.download(settle(x)._array))
            if self._state is None and x._edge is not None:
                self.draft.state[ref] = State(f"parameter{len(self.draft.state)}", False)
            elif self._state and x in self._state:
                self.draft.state[ref] = self._state[x]
            self._stand_ins[x] = self.typed(ref, x.shape, x).requires_grad_(x._edge is not None)
        return self._stand_ins[x]

    def grad_of(self, x: Tensor) -> Tensor | None:
        return self.stand_in(x)._grad

    def number(self, read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
        if dtype.is_floating_point:
            return dispatch.scalar(read(), dtype, device)
        return dispatch.scalar(0, dtype, device)  # A random key, which is not to be used up.

    def choice(self, read: Callable[[], Any]) -> Any:
        return read()

    def effect(self, action: Callable[..., object], *values: Any) -> None:
        """Exporting changes nothing."""

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        inputs = [*map(wrap, arrays)]
        if isinstance(op, Transfer):
            ref, types = self._ref(inputs[0]), TensorType(inputs[0].shape, inputs[0].dtype)
            assert ref is not None
            return [self._tensor(ref, types, get_device(op.destination))._array]
        types_out = op.output_types(*inputs)
        with no_grad(), observed_by(()):
            refs = self._write(op, inputs, types_out)
        outputs = [self._tensor(*pair, device) for pair in zip(refs, types_out, strict=True)]
        self._origins.update((self.value(x._array).id, (op, inputs)) for x in outputs)
        return [x._array for x in outputs]

    def _write(self, op: Op, inputs: list[Tensor], types: Sequence[TensorType]) -> list[Ref]:
        form, dtype = _FORMS.get(type(op)), None
        if isinstance(op, Elementwise) and not isinstance(op, Cast):
            inputs, dtype = _promoted(op, inputs, has_form=form is not None)
        results = NotImplemented if form is None else form(self, op, *inputs)
        if results is NotImplemented and isinstance(op, Composite):
            results = decompose(op.decompose, inputs)
        if results is NotImplemented:
            self.node(op.name, *inputs, outputs=len(types))
            self.draft.nodes[-1].is_unsupported = True
            return self.draft.nodes[-1].outputs
        listed = results if isinstance(results, tuple | list) else [results]
        return [self._fitted(x, to, dtype) for x, to in zip(listed, types, strict=True)]

    def _fitted(self, result: Tensor | Ref, to: TensorType, computed: DType | None) -> Ref:
        """An elementwise form works in `computed`, and its result is cast back."""
        if isinstance(result, Ref):
            is_cast = computed not in (None, to.dtype)
            return self.node("Cast", result, to=CODES[to.dtype]) if is_cast else result
        fitted = result.to(to.dtype)
        ref = self._ref(fitted if fitted.shape == to.shape else fitted.expand(to.shape))
        assert ref is not None
        return ref

    def _tensor(self, ref: Ref, typed: Typed, device: Device) -> Tensor:
        value = self.new_value(typed, device)
        self._refs[value.id] = ref
        return wrap(self.placeholder(value, device))

    def _ref(self, x: Input) -> Ref | None:
        if isinstance(x, Tensor):
            return self._refs[self.value(current(self.stand_in(x))._array).id]
        if x is None or isinstance(x, Ref):
            return x
        return self.draft.constant(x if isinstance(x, np.ndarray) else np.array(x, np.int64))


def scalar(value: Number, dtype: DType) -> np.ndarray[Any, Any]:
    with np.errstate(over="ignore"):
        return np.array(value, to_numpy(dtype))


def _promoted(op: Elementwise, inputs: list[Tensor], has_form: bool) -> tuple[list[Tensor], DType]:
    """The inputs in one dtype, as ONNX needs, and the dtype of the op's result on those."""
    dtypes = {x.dtype for x in inputs}
    if dtypes == {bool_} and op.name.startswith("Bitwise"):
        return inputs, bool_
    dtype = float16 if dtypes == {float16} and has_form else op.compute_dtype(*inputs)
    names = op.input_names
    cast = [
        x if name == "condition" else x.to(dtype) for name, x in zip(names, inputs, strict=True)
    ]
    return cast, op.output_dtype(*cast)
