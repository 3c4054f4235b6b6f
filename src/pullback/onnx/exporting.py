"""Writing a module or a function as an ONNX model."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import onnx

import pullback as pb
from pullback.autodiff import dispatch
from pullback.autodiff.mode import executed_by, observed_by
from pullback.backends import Array
from pullback.errors import AutodiffError, DTypeError, OptionError
from pullback.files import save_file
from pullback.nn.module import Module
from pullback.onnx.batching import TRIAL_FACTORS, free_the_batch
from pullback.onnx.draft import Draft
from pullback.onnx.protos import UnsupportedError
from pullback.onnx.writers import Writer
from pullback.tensors.core import Tensor

OPSET = 20
_IR_VERSION = 9


def export(
    model: Callable[..., Any],
    args: Tensor | Sequence[Tensor],
    f: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_batch: bool = False,
) -> None:
    """Traces `model(*args)` and writes it to the file `f`, whole or not at all.

    `model` is a function, what `pb.trace` returned, or a module or its method, jitted or not. Each
    module that it calls is traced in evaluation mode and left as it was. Only the shapes and dtypes
    of `args` matter, and the file takes those alone; with `dynamic_batch` it takes any size on
    their first axis.
    """
    inputs: list[Any] = list(args) if isinstance(args, tuple | list) else [args]
    dispatch.check_tensor("onnx.export", *inputs)
    if not callable(model) or not isinstance(f, str | os.PathLike):
        raise DTypeError(
            "onnx.export: takes a module or a function, its inputs and a path; "
            f"got a {type(model).__name__} first and a {type(f).__name__} last"
        )
    if dynamic_batch:
        draft = free_the_batch([_traced(model, inputs, factor) for factor in TRIAL_FACTORS])
    else:
        draft = _traced(model, inputs, 1)
    graph = draft.graph(
        _read_names("input", input_names, len(draft.inputs)),
        _read_names("output", output_names, len(draft.outputs)),
    )
    proto = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="pullback",
        producer_version=pb.__version__,
    )
    save_file(f, [proto.SerializeToString()], "write the ONNX model")


def _module_of(model: object) -> Module | None:
    """The module itself, the one whose method this is, or the one that `pb.jit` was given."""
    if model is None or isinstance(model, Module):
        return model
    return _module_of(getattr(model, "__self__", getattr(model, "__wrapped__", None)))


class _Evaluator(Writer):
    """Puts each module that it meets in evaluation mode, and notes what the model changes."""

    def __init__(self, module: Module | None) -> None:
        super().__init__(module)
        self._attributes: dict[int, tuple[Module, dict[str, Any]]] = {}
        self._arrays: dict[Tensor, Array] = {}
        self.note_module(module)

    def note_module(self, model: object) -> None:
        if isinstance(model, Module) and id(model) not in self._attributes:
            with executed_by(None):
                for module in model.modules():
                    self._attributes.setdefault(id(module), (module, dict(vars(module))))
                    module.training = False

    def stand_in(self, x: Tensor) -> Tensor:
        found = super().stand_in(x)
        if found is not x:
            self._arrays.setdefault(x, found._array)
        return found

    def has_changed_state(self) -> bool:
        """Whether a tensor that the model took from outside has been written, or replaced."""
        return any(self.stand_in(x)._array is not old for x, old in self._arrays.items()) or any(
            isinstance(x, Tensor) and x in self._arrays and vars(module).get(name) is not x
            for module, attributes in self._attributes.values()
            for name, x in attributes.items()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Puts back every attribute, since a tensor that a trace caches in one has no values."""
        for module, attributes in self._attributes.values():
            module.__dict__ = attributes


def _traced(model: Callable[..., Any], inputs: Sequence[Tensor], batch_factor: int) -> Draft:
    with _Evaluator(_module_of(model)) as writer, observed_by(()), executed_by(writer):
        try:
            result = model(*(writer.input(x, batch_factor) for x in inputs))
        except AutodiffError as error:
            error.args = (f"onnx.export traces as jit does. {error}",)
            raise
        if writer.has_changed_state():
            raise UnsupportedError(
                "onnx.export: the model changes a tensor that it keeps, but a file would start "
                "from the same value on every call; take that state as an input, and return it"
            )
        outputs = list(_flattened(result))
        if not outputs:
            raise DTypeError("onnx.export: the model returns no tensor")
        draft = writer.finish(outputs)
    if lacking := sorted({node.op_type for node in draft.nodes if node.is_unsupported}):
        raise UnsupportedError(f"onnx.export: these ops have no ONNX form: {', '.join(lacking)}")
    return draft


def _flattened(result: object) -> Iterator[Tensor]:
    if isinstance(result, tuple | list | dict):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _flattened(item)
    elif isinstance(result, Tensor):
        yield result
    elif result is not None:
        raise DTypeError(f"onnx.export: the model must return tensors; got {type(result).__name__}")


def _read_names(kind: str, names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [kind] if count == 1 else [f"{kind}{number}" for number in range(count)]
    is_listed = isinstance(names, tuple | list) and all(isinstance(x, str) and x for x in names)
    if not is_listed or len(names) != count:
        raise OptionError(f"onnx.export: {kind}_names must be a list of {count}; got {names!r}")
    return list(names)
