"""Functions with derivatives of your own, as in `torch.autograd`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pullback.autodiff import custom, dispatch, emitter, mutation, views
from pullback.autodiff.custom import MaybeTensors
from pullback.autodiff.mapped import needs_gradient
from pullback.autodiff.mode import GradMode, mode, restores_mode
from pullback.autodiff.reverse import grad
from pullback.autodiff.trees import leaves, map_leaves
from pullback.backends import Layout
from pullback.errors import AutodiffError, DTypeError, ShapeError
from pullback.functional.creation import zeros
from pullback.ops.movement import Reshape
from pullback.tensors.core import Tensor, wrap

__all__ = ["Function", "FunctionCtx", "grad"]


class FunctionCtx:
    """What `forward` leaves for `backward` and `jvp`. It also takes attributes of your own."""

    needs_input_grad: tuple[bool, ...]
    """For each argument of `forward`, whether a gradient can flow to it."""
    saved_tensors: tuple[Any, ...] = ()
    """What `save_for_backward` was given, or in `jvp`, `save_for_forward`."""
    _for_forward: tuple[Any, ...] = ()
    _dirty: tuple[Tensor, ...] = ()
    _constants: tuple[Tensor, ...] = ()
    _materialises = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `backward`. Inputs and outputs keep their histories there."""
        dispatch.check_tensor("save_for_backward", *(x for x in tensors if x is not None))
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `jvp`."""
        dispatch.check_tensor("save_for_forward", *(x for x in tensors if x is not None))
        self._for_forward = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        """Names the inputs that `forward` changes in place, and returns."""
        self._dirty = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Names the outputs that are constants."""
        self._constants = args

    def set_materialize_grads(self, value: bool) -> None:
        """Whether a gradient or a tangent of zero arrives as zeros, or else as None."""
        self._materialises = value


class Function:
    """A function with its own derivatives. Define static methods, and call `apply`.

    They are `forward(ctx, *args)`, or `forward(*args)` and `setup_context(ctx, inputs, output)`;
    `backward(ctx, *grads)`; and for forward mode `jvp(ctx, *tangents)`. `vmap` needs no more.
    """

    generate_vmap_rule: ClassVar[bool] = True

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the outputs. Its ops are not recorded."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Fills the context, for a `forward` that takes none."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """A gradient or None for each argument of `forward`, from one for each output."""
        raise AutodiffError("a Function must define backward to be differentiated in reverse mode")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        """A tangent for each output, from one or None for each argument of `forward`."""
        raise AutodiffError("a Function must define jvp to be differentiated in forward mode")

    @classmethod
    @restores_mode
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, and gives its outputs these derivatives."""
        is_apart = cls.setup_context is not Function.setup_context
        if is_apart:
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if any(isinstance(x, Tensor) for x in kwargs.values()):
            raise DTypeError(f"{cls.__name__}.apply: a tensor must be a positional argument")
        given = [_as_it_is(x) if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple(x is not None and needs_gradient(x) for x in given)
        with GradMode(False):
            returned = cls.forward(*args if is_apart else (ctx, *args), **kwargs)
            if is_apart:
                cls.setup_context(ctx, args, returned)
        results = _attached(cls, ctx, given, _listed(returned))
        return tuple(results) if isinstance(returned, tuple) else results[0]


def _as_it_is(x: Tensor) -> Tensor:
    """Its value and history now, whatever is later written to it."""
    x = views.current(x)
    return wrap(x._array, x._edge)


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]


@dataclass(frozen=True)
class _Slot:
    """Stands in a context for a tensor that the tape keeps, so that `jit` and `vmap` can see it."""

    number: int


def _attached(
    function: type[Function], ctx: FunctionCtx, args: MaybeTensors, results: list[Any]
) -> list[Any]:
    """The results of `forward`, with new tensors for those that have derivatives."""
    dirty, constants = ({*map(id, vars(ctx).pop(name, ()))} for name in ("_dirty", "_constants"))
    with GradMode(False):
        outputs = {
            at: views.arranged(dispatch.apply(Reshape(x.shape), x))
            for at, x in enumerate(results)
            if isinstance(x, Tensor) and x.is_floating_point() and id(x) not in constants
        }
    inputs = [x for x in args if x is not None]
    renewed = {views.current(results[at])._array: x for at, x in outputs.items()}
    for x in inputs:  # An input that is returned as it is stays the input.
        renewed.pop(x._array, None)
    known, saved = {*renewed, *(x._array for x in inputs)}, list[Tensor]()

    def keep(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        now = _as_it_is(x)
        if now._edge is not None and now._array not in known:
            return x  # `forward` has recorded a tape of its own, which `backward` may walk.
        saved.append(renewed.get(now._array, now))
        return _Slot(len(saved) - 1)

    rules = _Rules(
        function, _with(ctx, keep, Tensor), _layouts(args), _layouts(results), [*outputs]
    )
    custom.attach(
        custom.CustomCall(
            function.__name__, inputs, [*outputs.values()], saved, rules.pull, rules.push
        )
    )
    for at, x in outputs.items():
        if id(results[at]) in dirty:
            mutation.write(function.__name__, results[at], x, is_tracked=mode.grad_enabled)
        else:
            results[at] = x
    return results


def _layouts(values: Sequence[Any]) -> list[Layout | None]:
    return [x._array.layout if isinstance(x, Tensor) else None for x in values]


def _with(ctx: FunctionCtx, swap: Any, kind: type) -> FunctionCtx:
    """A copy, with `swap` applied within each attribute that holds something of this kind."""
    made = copy.copy(ctx)
    for name, value in vars(ctx).items():
        if any(isinstance(x, kind) for x in leaves(value)):
            setattr(made, name, map_leaves(swap, value))
    return made


class _Rules(NamedTuple):
    """Between the user's rules, which have a place for every argument and result, and the tape."""

    function: type[Function]
    ctx: FunctionCtx
    args: list[Layout | None]
    results: list[Layout | None]
    outputs: list[int]
    """The results that have derivatives."""

    @property
    def inputs(self) -> list[int]:
        return [at for at, layout in enumerate(self.args) if layout is not None]

    def pull(self, saved: MaybeTensors, grads: MaybeTensors) -> MaybeTensors:
        given = self._spread(grads, self.outputs, self.results)
        found = self.function.backward(self._context(saved), *given)
        return self._picked("backward", found, self.inputs, self.args)

    def push(self, saved: MaybeTensors, tangents: MaybeTensors) -> MaybeTensors:
        ctx = self._context(saved)
        ctx.saved_tensors = ctx._for_forward
        found = self.function.jvp(ctx, *self._spread(tangents, self.inputs, self.args))
        return self._picked("jvp", found, self.outputs, self.results)

    def _context(self, saved: MaybeTensors) -> FunctionCtx:
        return _with(self.ctx, lambda x: saved[x.number] if isinstance(x, _Slot) else x, _Slot)

    def _spread(self, terms: MaybeTensors, places: list[int], layouts: list[Layout | None]) -> Any:
        """Each in a tensor of its own, which the rule may change in place."""
        known = dict(zip(places, terms, strict=True))

        def term(x: Tensor | None, like: Layout | None) -> Tensor | None:
            if x is not None or like is None or not self.ctx._materialises:
                return x if x is None else views.arranged(_as_it_is(x))
            return zeros(like.shape, dtype=like.dtype, device=like.device.name)

        return [term(known.get(at), like) for at, like in enumerate(layouts)]

    def _picked(self, rule: str, found: Any, places: list[int], layouts: list[Any]) -> MaybeTensors:
        where, terms = f"{self.function.__name__}.{rule}", _listed(found)
        if len(terms) < len(layouts) or any(x is not None for x in terms[len(layouts) :]):
            raise AutodiffError(f"{where}: must return {len(layouts)} values; got {len(terms)}")
        for at, (x, like) in enumerate(zip(terms, layouts, strict=False)):
            if x is not None and like is None:
                raise AutodiffError(f"{where}: value {at} is for no tensor, and so must be None")
        return [_fitted(where, terms[at], layouts[at]) for at in places]


def _fitted(where: str, x: Tensor | None, like: Layout) -> Tensor | None:
    if x is None or not like.dtype.is_floating_point:
        return None
    dispatch.check_tensor(where, x)
    sizes = zip(like.shape[::-1], x.shape[::-1], strict=False)
    if x.ndim < len(like.shape) or any(own not in (1, given) for own, given in sizes):
        raise ShapeError(f"{where}: returned shape {x.shape} for a tensor of shape {like.shape}")
    return _as_it_is(emitter.fit_gradient(x.to(like.device.name), like))
