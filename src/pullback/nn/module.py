"""`Module` and `Parameter`: a tree of layers, and the tensors that it owns."""

from __future__ import annotations

import contextvars
import copy
import functools
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

from pullback.autodiff import dispatch, live, mutation, views
from pullback.autodiff.leaves import clear_grad
from pullback.autodiff.mode import mode as state
from pullback.autodiff.mode import no_grad
from pullback.autodiff.recorder import Placeholder
from pullback.dtypes import DType, bfloat16, check_dtype, float16, float32, float64
from pullback.errors import AutodiffError, DTypeError, OptionError, ShapeError
from pullback.functional.conversion import MemoryFormat, cuda_device, ordered_like, read_targets
from pullback.functional.creation import tensor
from pullback.tensors.advice import ModuleAdvice
from pullback.tensors.core import Tensor
from pullback.tensors.links import form_of, own_link

__all__ = ["Module", "Parameter"]

_T = TypeVar("_T")
_EXTRA_STATE = "_extra_state"
_owners = contextvars.ContextVar[tuple[int, ...]]("owners", default=())
"""The ids of the modules that are now passing a call on to their children."""


class Parameter(Tensor):
    """A leaf that a module lists among its parameters when it is set as an attribute."""

    __slots__ = ()

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        dispatch.check_tensor("Parameter", data)
        data = views.current(data)
        self._array, self._edge, self._grad = views.data_of(data)._array, None, None
        mutation.share(self, data)
        self.requires_grad_(requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Parameter:
        return Parameter(views.copy_of(self.detach()), self.requires_grad)


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` gives."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(ModuleAdvice, live.Stateful):
    """A layer or a model. Subclass it, set its parts as attributes and define `forward`.

    Attributes that are parameters, registered buffers or modules make up its state, in the order
    in which they were first set.
    """

    _optional_state: ClassVar[tuple[str, ...]] = ()
    """Names that a checkpoint may lack."""
    _shown: ClassVar[tuple[str, ...]] = ()
    """The attributes that `repr` lists."""
    _training = True
    _is_persistent: Mapping[str, bool] = {}
    """For each buffer, whether `state_dict` holds it."""

    if TYPE_CHECKING:
        # Each module takes its own arguments, which no one signature describes.
        @property
        def forward(self) -> Callable[..., Any]: ...

    else:

        def forward(self, *args, **kwargs):
            """What calling the module computes. Each subclass defines it."""
            raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.executor is not None:
            state.executor.note_module(self)
        return self.forward(*args, **kwargs)

    def _is_read(self, name: str, value: object) -> bool | None:
        """Its parts, and what could become one. `training` is read through `live`."""
        if name == "_training":
            return False
        is_part = value is None or isinstance(value, Parameter | Module) or self._is_buffer(name)
        return (
            True if is_part or (not name.startswith("_") and _has_our_layer(type(self))) else None
        )

    def _is_buffer(self, name: str) -> bool:
        return name in self._is_persistent

    # Its parts.

    def __setattr__(self, name: str, value: Any) -> None:
        # Anything else would drop out of the state unnoticed.
        held = vars(self).get(name)
        if isinstance(held, Parameter | Module):
            self._check_kind(name, value, Module if isinstance(held, Module) else Parameter)
        elif name in self._is_persistent:
            self._check_kind(name, value, Tensor)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._is_persistent = {key: v for key, v in self._is_persistent.items() if key != name}

    def _check_kind(self, name: str, value: object, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            hint = "; change its value with .assign(value) or .data" if kind is Parameter else ""
            raise DTypeError(
                f"{type(self).__name__}: {name!r} must be a {kind.__name__} or None; "
                f"got {type(value).__name__}{hint}"
            )

    def _register(self, name: str, value: object, kind: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise OptionError(
                f"{type(self).__name__}: a part's name must be text without dots, and not the "
                f"name of a method; got {name!r}"
            )
        self._check_kind(name, value, kind)
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Sets a child under a name that is only known at run time."""
        self._register(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Sets a parameter under a name that is only known at run time."""
        self._register(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. It moves with the module."""
        self._register(name, tensor, Tensor)
        self._is_persistent = {**self._is_persistent, name: persistent}

    def _own(self, kind: type[_T]) -> list[tuple[str, _T]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, x) for name, x in self._own(Parameter) if name not in self._is_persistent]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in self._own(Tensor) if name in self._is_persistent]

    def _walk(
        self, prefix: str, recurse: bool = True, above: tuple[int, ...] = ()
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it. One that is shared comes once under each of its names."""
        yield prefix, self
        above += (id(self),)
        for name, child in self._own(Module) if recurse else ():
            if id(child) not in above:  # A child may point back to its owner.
                yield from child._walk(_joined(prefix, name), above=above)

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and each below it, once, with its dotted name."""
        return _distinct(self._walk(prefix))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each module directly below this one, once, with its name."""
        return _distinct(self._own(Module))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter, once, with its dotted name."""
        tree = self._walk(prefix, recurse)
        return _distinct(
            (_joined(at, name), x) for at, m in tree for name, x in m._own_parameters()
        )

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each buffer, once, with its dotted name."""
        tree = self._walk(prefix, recurse)
        return _distinct((_joined(at, name), x) for at, m in tree for name, x in m._own_buffers())

    def modules(self) -> Iterator[Module]:
        """`named_modules` without the names."""
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        """`named_children` without the names."""
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """`named_parameters` without the names."""
        return (x for _, x in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """`named_buffers` without the names."""
        return (x for _, x in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on each module below this one, and then on this one."""
        self._pass_on(lambda child: child.apply(fn))
        fn(self)
        return self

    def _pass_on(self, call: Callable[[Module], object]) -> None:
        """To each child, whose method may be its own; but not back to an owner that it holds."""
        token = _owners.set(owners := (*_owners.get(), id(self)))
        try:
            for child in self.children():
                if id(child) not in owners:
                    call(child)
        finally:
            _owners.reset(token)

    # Training.

    @property
    def training(self) -> bool:
        """Whether layers such as dropout and batch norm act as in training."""
        if state.executor is None:
            return self._training
        state.executor.note_module(self)
        return bool(live.choice(functools.partial(vars(self).get, "_training", True)))

    @training.setter
    def training(self, mode: bool) -> None:
        live.effect(vars(self).__setitem__, "_training", mode)

    def train(self, mode: bool = True) -> Self:
        """Sets `training` on this module and all below it."""
        if not isinstance(mode, bool):
            raise DTypeError(f"train: the mode must be True or False; got {mode!r}")
        self.training = mode
        self._pass_on(lambda child: child.train(mode))
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether each parameter collects a gradient."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the parameters' gradients."""
        for x in self.parameters():
            clear_grad(x, set_to_none)

    # State.

    def _state(self, prefix: str = "") -> Iterator[tuple[str, Tensor, bool]]:
        """Each tensor that is saved: its name, itself and whether a checkpoint must hold it."""
        for at, module in self._walk(""):
            for name, x in (*module._own_parameters(), *module._own_buffers()):
                if module._is_persistent.get(name, True):
                    yield prefix + _joined(at, name), x, name not in module._optional_state

    def _with_extra_state(self, method: str) -> dict[str, Any]:
        """Each module's `method`, if it has one, by the name of its extra state."""
        found = ((at, getattr(module, method, None)) for at, module in self._walk(""))
        return {_joined(at, _EXTRA_STATE): bound for at, bound in found if bound is not None}

    def _refuse_overrides(self, where: str, hook: str) -> None:
        """PyTorch would call these, so to pass them by would lose state."""
        for at, module in self._walk(""):
            kind = type(module)
            saves_itself = at and where == "state_dict" and kind.state_dict is not Module.state_dict
            if saves_itself or hasattr(kind, hook):
                raise OptionError(
                    f"{where}: {kind.__name__}.{where if saves_itself else hook} would not be "
                    "called; keep that state in a buffer, or define get_extra_state and "
                    "set_extra_state"
                )

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """Parameters and buffers by name, as they are now: later training does not change them.

        It also holds what `get_extra_state` returns, for each module that defines that.
        """
        self._refuse_overrides("state_dict", "_save_to_state_dict")
        tensors = {name: x if keep_vars else x.detach() for name, x, _ in self._state(prefix)}
        getters = self._with_extra_state("get_extra_state")
        return tensors | {prefix + name: copy.deepcopy(get()) for name, get in getters.items()}

    @no_grad()
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Takes values by name, keeping its own dtypes, devices and layouts.

        The values may be tensors or NumPy arrays. After an error, nothing has changed.
        """
        if not isinstance(state_dict, Mapping):
            raise DTypeError(f"load_state_dict: expects a dict; got {type(state_dict).__name__}")
        self._refuse_overrides("load_state_dict", "_load_from_state_dict")
        own = {name: x for name, x, _ in self._state()}
        setters = self._with_extra_state("set_extra_state")
        needed = [*(name for name, _, is_needed in self._state() if is_needed), *setters]
        keys = IncompatibleKeys(
            [name for name in needed if name not in state_dict],
            [name for name in state_dict if name not in own and name not in setters],
        )
        if strict and any(keys):
            raise OptionError(
                f"load_state_dict: the names must be those of {type(self).__name__}, unless "
                f"strict=False; missing: {keys.missing_keys}, unexpected: {keys.unexpected_keys}"
            )
        given = {name: _as_tensor(state_dict[name]) for name in own if name in state_dict}
        if misfits := [name for name, x in given.items() if x.shape != own[name].shape]:
            listed = (f"{name} is {own[name].shape}, not {given[name].shape}" for name in misfits)
            raise ShapeError(
                f"load_state_dict: shapes must match the module's; {'; '.join(listed)}"
            )
        fitted = {name: stored_like(x, own[name]) for name, x in given.items()}
        for name, value in fitted.items():
            own[name].assign(value)
        for name, restore in setters.items():
            if name in state_dict:
                restore(copy.deepcopy(state_dict[name]))
        return keys

    @no_grad()
    def to(
        self,
        *targets: str | DType | Tensor | None,
        device: str | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Converts the state in place.

        `dtype` applies to floats, and `memory_format` to tensors of 4 or 5 axes. `non_blocking`
        changes nothing.
        """
        device, dtype = read_targets(targets, device, dtype)
        if dtype is not None and not check_dtype(dtype).is_floating_point:
            raise DTypeError(f"to: a module's dtype must be a float type; got {dtype}")

        def convert(x: Tensor) -> Tensor:
            value = x.to(
                device=device,
                dtype=dtype if x.dtype.is_floating_point else None,
                memory_format=memory_format if x.ndim in (4, 5) else None,
            )
            if isinstance(value._array, Placeholder) and not isinstance(x._array, Placeholder):
                raise AutodiffError("to: a jitted function cannot convert a module; do it outside")
            return value

        # All conversions come first, so that a failure leaves the module whole.
        parameters = [(x, convert(x), x.grad) for x in self.parameters()]
        buffers = {x: convert(x) for x in self.buffers()}
        for parameter, value, grad in parameters:
            if value is not parameter and value._array.layout is not parameter._array.layout:
                mutation.move_to(parameter, value._array)
                parameter._link = own_link(parameter, form_of(value))
            parameter.grad = None if grad is None else convert(grad)
        for module in self.modules():
            for name, x in module._own_buffers():
                setattr(module, name, buffers[x])
        return self

    def cpu(self) -> Self:
        """Moves the state to the CPU."""
        return self.to("cpu")

    def cuda(self, device: int | str | None = None) -> Self:
        """Moves the state to the first CUDA device, or to the one with this index or name."""
        return self.to(cuda_device(device))

    def half(self) -> Self:
        """Converts the floats to float16."""
        return self.to(float16)

    def bfloat16(self) -> Self:
        """Converts the floats to bfloat16."""
        return self.to(bfloat16)

    def float(self) -> Self:
        """Converts the floats to float32."""
        return self.to(float32)

    def double(self) -> Self:
        """Converts the floats to float64."""
        return self.to(float64)

    def extra_repr(self) -> str:
        """The options that `repr` shows."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [self.extra_repr()] if self.extra_repr() else []
        children = [f"({name}): {child!r}" for name, child in self._own(Module)]
        body = "\n".join(lines + children)
        inside = f"\n{textwrap.indent(body, '  ')}\n" if children else body
        return f"{type(self).__name__}({inside})"


def _has_our_layer(kind: type) -> bool:
    """Whether code of ours, which `jit` does not look into, reads its options."""
    return any(
        x is not Module and x.__module__.startswith("pullback.")
        for x in kind.__mro__
        if issubclass(x, Module)
    )


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, _T]]) -> Iterator[tuple[str, _T]]:
    """Each object once, under its first name."""
    first: dict[int, tuple[str, _T]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return iter(first.values())


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else tensor(value)


def stored_like(value: Tensor, like: Tensor) -> Tensor:
    """`value` with the dtype, the device and the order in memory of `like`."""
    return ordered_like(value.to(like), like)
