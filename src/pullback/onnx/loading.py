"""An ONNX model as a module."""

import collections
import os
import re
from typing import Any, NamedTuple

import numpy as np
import onnx.inliner

from pullback.autodiff import dispatch
from pullback.dtypes import DType, float32, kind_of, promote
from pullback.errors import DeviceError, DTypeError, FormatError, ShapeError
from pullback.functional.creation import tensor
from pullback.nn.module import Module, Parameter
from pullback.onnx.parsing import Parser
from pullback.onnx.protos import BUFFER_NOTE, DTYPES, Proto, UnsupportedError, read_model
from pullback.onnx.readers.registry import READERS, SETTINGS, Role
from pullback.onnx.running import Block, Known, Operation, Place, Values, as_tensor
from pullback.tensors.core import Tensor

_PYTORCH_LITERAL = re.compile(r"val_\d+|scalar_tensor_default(_\d+)?")
"""What PyTorch calls the initialisers that it makes of literals, such as a mask's -inf."""


def load(path: str | os.PathLike[str] | bytes | Proto, device: str = "cpu") -> Module:
    """Reads a file, its bytes or an `onnx.ModelProto` as a differentiable module.

    The module takes the graph's inputs in order, or by name, and returns a tensor, or a tuple of
    several; its `input_names` and `output_names` list them. Float initialisers are its parameters,
    under their own names. One error names all the ops and types that are unsupported.
    """
    model, source = read_model(path)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=False)
        except Exception as error:  # It passes on whatever its C++ throws.
            raise FormatError(f"onnx.load: the model's functions are damaged ({error})") from None
    parser = Parser(model.opset_import, source)
    block = parser.graph(model.graph)
    parser.finish()
    buffers = {x.name for x in model.graph.initializer if x.doc_string == BUFFER_NOTE}
    if model.producer_name == "pytorch":
        block = _untie(block)
        literals = (name for name in block.constants if _PYTORCH_LITERAL.fullmatch(name))
        buffers.update(name for name in literals if _is_uniform(block.constants[name]))
    return OnnxModule(model.graph, block, buffers, device)


class _Input(NamedTuple):
    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    """With a name, or "?", for each size that is free."""

    @staticmethod
    def of(value: Proto) -> "_Input":
        declared = value.type.tensor_type
        shape = tuple(
            x.dim_value if x.dim_value > 0 else x.dim_param or "?" for x in declared.shape.dim
        )
        return _Input(
            value.name,
            DTYPES.get(declared.elem_type),
            shape if declared.HasField("shape") else None,
        )

    def checked(self, x: Tensor, device: str) -> Tensor:
        where = f"the ONNX model's input {self.name!r}"
        dispatch.check_tensor(where, x)
        if x.device != device:
            raise DeviceError(f"{where} must be on {device}, as the model is; got {x.device}")
        if self.shape is not None:
            pairs = zip(self.shape, x.shape, strict=False)
            if len(self.shape) != x.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
                raise ShapeError(f"{where} must have shape {self.shape}; got {x.shape}")
        if self.dtype is None or (self.dtype.is_floating_point and x.is_floating_point()):
            return x  # `Module.to` and autocast change float types.
        if (
            kind_of(self.dtype) != kind_of(x.dtype)
            or promote(self.dtype, x.dtype) is not self.dtype
        ):
            raise DTypeError(f"{where} must be {self.dtype}; got {x.dtype}")
        return x.to(self.dtype)


class OnnxModule(Module):
    """What `load` returns. The graph fixes the mode: one that trains raises after `eval`."""

    _shown = ("input_names", "output_names")
    _floats: Tensor
    """Holds nothing, but shows the device and the float type that `to` has chosen."""

    def __init__(self, graph: Proto, block: Block, buffers: set[str], device: str) -> None:
        self._block, self._training_step = block, _training_step(block)
        self._inputs = [_Input.of(x) for x in graph.input if x.name not in block.constants]
        self.input_names = [x.name for x in self._inputs]
        self.output_names = list(block.outputs)
        self._attributes: dict[str, str] = {}
        """For each initialiser that is state, the attribute that holds it."""
        settings = _sources(block, self.input_names, SETTINGS)
        floats = {name: x.dtype for name, x in block.constants.items() if x.dtype.is_floating_point}
        state = [name for name in floats if name not in settings]
        dtypes = [floats[name] for name in state]
        dtypes = dtypes or [x.dtype for x in self._inputs if x.dtype and x.dtype.is_floating_point]
        self._file_floats = collections.Counter(dtypes or [float32]).most_common(1)[0][0]
        self.register_buffer(
            "_floats", tensor([], dtype=self._file_floats, device=device), persistent=False
        )
        buffers = buffers | _sources(block, self.input_names, {Role.STATISTIC})
        for name in state:
            value = tensor(block.constants.pop(name).array, device=device)
            self._keep(name, value, is_trained=name not in buffers)

    def _keep(self, name: str, value: Tensor, *, is_trained: bool) -> None:
        """Names stay as they are, dots and all, unless one would hide another attribute."""
        attribute = name
        while hasattr(self, attribute):
            attribute += "_"
        self._attributes[name] = attribute
        setattr(self, attribute, Parameter(value) if is_trained else value)
        if not is_trained:
            self._is_persistent = {**self._is_persistent, attribute: True}

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        if len(inputs) > len(self._inputs) or named.keys() != set(self.input_names[len(inputs) :]):
            raise DTypeError(
                f"this ONNX model takes the inputs {self.input_names}; got {len(inputs)} in order"
                + (f", and {list(named)} by name" if named else "")
            )
        if self._training_step and not self.training:
            raise UnsupportedError(
                f"this ONNX model cannot follow eval(), since {self._training_step} is fixed in "
                "training mode; export the model again in evaluation mode, or call train()"
            )
        device, floats = self._floats.device, self._floats.dtype
        place = Place(device, None if floats is self._file_floats else (self._file_floats, floats))
        given = dict(zip(self.input_names, inputs, strict=False)) | named
        values: Values = {x.name: x.checked(given[x.name], device) for x in self._inputs}
        values.update((name, getattr(self, held)) for name, held in self._attributes.items())
        # Views, so that no caller can rebind a constant or a parameter through a result.
        outputs = [as_tensor(x, place) for x in self._block.run(values, place)]
        outputs = [x.reshape(x.shape) if x.is_leaf else x for x in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _sources(block: Block, inputs: list[str], roles: set[Role]) -> set[str]:
    """The values that steps read in these roles, and that no input's elements go into."""
    varying = set(inputs)
    for step in block.steps:
        if any(name in varying and role is not Role.TYPE for name, role in step.uses()):
            varying.update(step.outputs)
    found: set[str] = set()
    for step in reversed(block.steps):
        counted = set(Role) - {Role.TYPE} if found.intersection(step.outputs) else roles
        found.update(name for name, role in step.uses() if role in counted and name not in varying)
    return found


def _training_step(block: Block) -> str | None:
    """The label of a dropout or a batch norm that always acts as in training."""
    known = {name: x.array for name, x in block.constants.items()}
    for step in block.steps:
        if not isinstance(step, Operation):
            continue
        if step.reader is READERS["Constant"]:
            known[step.outputs[0]] = step.attributes.get("value", False)
        elif step.reader is READERS["Dropout"]:
            if any(np.any(known.get(name, False)) for name in step.inputs[2:]):
                return step.label
        elif step.reader is READERS["BatchNormalization"] and (
            step.attributes.get("training_mode") or any(step.outputs[1:])
        ):
            return step.label
    return None


def _is_uniform(value: Known) -> bool:
    return bool(np.all(value.array == value.array.flat[:1]))


def _untie(block: Block) -> Block:
    """PyTorch stores equal tensors once, so all the norms of a new model share one weight."""
    steps, constants = [], dict(block.constants)
    for step in block.steps:
        is_copy = isinstance(step, Operation) and step.reader is READERS["Identity"]
        source = constants.get(step.inputs[0]) if is_copy else None
        if source and _is_uniform(source):
            constants[step.outputs[0]] = source
        else:
            steps.append(step)
    return Block(steps, block.outputs, constants)
