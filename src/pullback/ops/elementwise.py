"""How elementwise ops are defined. `arithmetic`, `unary` and `logic` hold the ops themselves.

An op gives its `formula` over kernel values, and for each input `a` a rule `grad_a(e, g, ...)`
that multiplies `g` by the partial derivative. The Jacobian is diagonal, so that rule serves both
modes. Its further parameters are named after the inputs, or `out`, and are what the tape saves.
They are also the inputs of its `Derivative` node, and so part of the graph file format.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

from pullback import lang
from pullback.dtypes import (
    DType,
    Number,
    arithmetic_dtype,
    bool_,
    float32,
    kind_of,
    promote,
    promote_all,
)
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.lang import Value
from pullback.ops.rules import (
    Call,
    Composite,
    Differentiable,
    Emitter,
    MaybeTerms,
    Needs,
    Term,
    only,
    total,
)

__all__ = ["Derivative"]


def broadcast_shapes(op: Op, shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        grown = [size for size in sizes if size != 1] or [1]  # No set: a size may be symbolic.
        op.require_shape(
            all(size == grown[0] for size in grown),
            "sizes must be equal or 1, counting from the last axis; "
            f"got shapes {' and '.join(map(str, shapes))}",
        )
        result.append(grown[0])
    return tuple(result)


def result_dtype(inputs: Sequence[Typed]) -> DType:
    """PyTorch's promotion, in which a 0-d tensor counts only if it is of a higher kind."""
    return _result_dtype(*[(x.dtype, not x.shape) for x in inputs])


@functools.lru_cache(1024)
def _result_dtype(*inputs: tuple[DType, bool]) -> DType:
    with_axes = [dtype for dtype, is_scalar in inputs if not is_scalar]
    scalars = promote_all(dtype for dtype, is_scalar in inputs if is_scalar)
    if with_axes and kind_of(scalars) <= kind_of(promote_all(with_axes)):
        return promote_all(with_axes)
    return promote(promote_all(with_axes), scalars)


class Elementwise(Op, frozen=True):
    """An op that broadcasts its inputs, promotes them to one dtype and applies `formula`."""

    always_float: ClassVar[bool] = False
    """Whether integers are taken as float32."""
    takes_bool: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def formula(self) -> Callable[..., Any]: ...

    def common_dtype(self, *inputs: Typed) -> DType:
        dtype = result_dtype(inputs)
        self.require_dtype(self.takes_bool or dtype is not bool_, "does not take bool tensors")
        return float32 if self.always_float and not dtype.is_floating_point else dtype

    def compute_dtype(self, *inputs: Typed) -> DType:
        """The type in which `formula` receives every input."""
        dtype = self.common_dtype(*inputs)
        return arithmetic_dtype(dtype)

    def output_dtype(self, *inputs: Typed) -> DType:
        return self.common_dtype(*inputs)

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        shape = broadcast_shapes(self, [x.shape for x in inputs])
        return (TensorType(shape, self.output_dtype(*inputs)),) * len(self.output_names)


class Smooth(Elementwise, Differentiable, frozen=True):
    """An elementwise op with `grad_` rules. An input without one has a derivative of zero."""

    fuses_rules: ClassVar[bool] = True
    """Whether a rule runs as one `Derivative` node. Pointless for rules of one op or none."""

    def reads(self, needs: Needs) -> Iterable[str]:
        rules = [rule for rule, need in zip(_rules(type(self)), needs, strict=True) if need]
        return {name for rule in rules if rule for name in rule.reads}

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        g = only(grads)
        return [self._partial(e, call, i, g) if need else None for i, need in enumerate(needs)]

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        moving = [(i, tangent) for i, tangent in enumerate(tangents) if tangent is not None]
        return (total(self._partial(e, call, i, tangent) for i, tangent in moving),)

    def _partial(self, e: Emitter, call: Call, index: int, g: Term) -> Term:
        rule = _rules(type(self))[index]
        if rule is None:
            return e.zeros(g, call.types[index].shape, g.dtype)
        values = map(call.values.__getitem__, rule.reads)
        if self.fuses_rules:
            return e(Derivative(self, index), g, *values)
        return rule.apply(self, e, g, *values)


class _Rule:
    def __init__(self, method: Callable[..., Term]) -> None:
        self.apply = method
        self.reads = tuple(inspect.signature(method).parameters)[3:]


@functools.cache
def _rules(op_class: type[Smooth]) -> tuple[_Rule | None, ...]:
    methods = (getattr(op_class, f"grad_{name}", None) for name in op_class.input_names)
    return tuple(None if method is None else _Rule(method) for method in methods)


class Fused(Elementwise, Composite, frozen=True):
    """A composite of elementwise ops. Its kernel is its decomposition, run on kernel values."""

    def formula(self, *values: Value) -> Any:
        def emit(op: Elementwise, *inputs: Value | Number) -> Any:
            like = values[0]
            lifted = (x if isinstance(x, Value) else lang.lift(x, like.dtype) for x in inputs)
            return op.formula(*lifted)

        return self.decompose(cast(Emitter, emit), *values)


class Derivative(Fused, frozen=True):
    """`output_grad` times the partial derivative of the op `of` by its input number `wrt`.

    Its other inputs are those of `of` that the derivative reads, and perhaps its `result`.
    """

    of: Smooth
    wrt: int

    always_float = True

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("output_grad", *("result" if x == "out" else x for x in self._rule.reads))

    @property
    def _rule(self) -> _Rule:
        rules = _rules(type(self.of)) if self.of.fuses_rules else ()
        rule = rules[self.wrt] if 0 <= self.wrt < len(rules) else None
        self.require_option(rule is not None, f"{self.of.name} has no fused rule {self.wrt}")
        return cast(_Rule, rule)

    def decompose(self, e: Emitter, grad: Term, *values: Term) -> Term:
        return self._rule.apply(self.of, e, grad, *values)
