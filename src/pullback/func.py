"""Transforms of functions, as in `torch.func`. They nest in any order, and inside `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from pullback.autodiff import dispatch, forward, reverse, views
from pullback.autodiff.mapping import Level
from pullback.autodiff.mode import GradMode, mode, restores_mode
from pullback.autodiff.record import Record, junction, next_sequence
from pullback.autodiff.trees import leaves, map_leaves, rebuilt
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional import creation
from pullback.functional.arguments import read_axis, read_choice, read_int, read_ints
from pullback.functional.shaping import cat
from pullback.nn.module import Module
from pullback.tensors.core import Tensor, wrap

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp",
    "vmap",
]  # fmt: skip

_Function = Callable[..., Any]
_Numbers = int | tuple[int, ...]


def vmap(
    func: _Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> _Function:
    """`func` for each slice of its arguments along `in_dims`, with the results along `out_dims`.

    Either is an axis, None for what all examples share, or containers of those that match.
    """
    dispatch.check_callable("vmap", func)
    read_choice("vmap", "randomness", randomness, ("error", "different", "same"))
    if chunk_size is not None and read_int("vmap", "chunk_size", chunk_size) < 1:
        raise OptionError(f"vmap: chunk_size must be at least 1; got {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        pairs = _with_dims("in_dims", args, in_dims)
        wholes = [None if dim is None else _examples_first(x, dim) for x, dim in pairs]
        sizes = {len(x) for x in wholes if x is not None}
        if len(sizes) != 1:
            raise ShapeError(f"vmap: the mapped axes must have one size; got {sorted(sizes)}")
        size, chunks, start = sizes.pop(), [], next_sequence()
        if randomness == "same" and (chunk_size or size) < size:
            raise OptionError("vmap: randomness='same' cannot be combined with chunk_size")
        for first in range(0, max(size, 1), step := chunk_size or max(size, 1)):
            parts = [x if x is None or step >= size else x[first : first + step] for x in wholes]
            level = Level(min(step, size - first), randomness)
            result = _run(level, functools.partial(func, **kwargs), args, parts)
            chunks.append(
                [_joined(level, *pair) for pair in _with_dims("out_dims", result, out_dims)]
            )
        dims = [dim for _, dim in _with_dims("out_dims", result, out_dims)]
        return _tidied(rebuilt(result, map(_placed, zip(*chunks, strict=True), dims)), start)

    return mapped


def _with_dims(name: str, tree: Any, dims: Any) -> list[tuple[Any, Any]]:
    """Each leaf with its axis. One axis serves a whole branch."""
    if isinstance(dims, dict) and isinstance(tree, dict) and dims.keys() == tree.keys():
        return [pair for key, x in tree.items() for pair in _with_dims(name, x, dims[key])]
    if not isinstance(dims, tuple | list | dict):
        return [(x, dims) for x in leaves(tree)]
    branches = tree if isinstance(tree, tuple | list) else [tree]
    if isinstance(dims, dict) or len(branches) != len(dims):
        raise OptionError(f"vmap: {name} must be nested as the values are; got {dims!r}")
    return [
        pair for x, dim in zip(branches, dims, strict=True) for pair in _with_dims(name, x, dim)
    ]


def _examples_first(x: Any, dim: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise DTypeError(f"vmap: can only map over tensors; give a {type(x).__name__} in_dims=None")
    return x.movedim(read_axis("vmap", dim, x.ndim, 0), 0)


def _run(level: Level, func: _Function, args: Any, wholes: Sequence[Tensor | None]) -> Any:
    examples = {at: level.example(x) for at, x in enumerate(wholes) if x is not None}
    before = {at: x._array for at, x in examples.items()}
    given = rebuilt(args, (examples.get(at, x) for at, x in enumerate(leaves(args))))
    result = level.call(lambda: map_leaves(_current, func(*given)))
    for at, x in examples.items():
        if x._array is not before[at] and (whole := wholes[at]) is not None:
            whole.copy_(level.whole(x))
    return result


def _current(x: Any) -> Any:
    return views.current(x) if isinstance(x, Tensor) else x


def _joined(level: Level, x: Any, dim: Any) -> Any:
    if dim is not None:
        dispatch.check_tensor("vmap: the function's result", x)
        return level.whole(x)
    if isinstance(x, Tensor) and level.owns(x._array):
        raise OptionError("vmap: a result that differs between examples cannot have out_dims=None")
    return x


def _placed(chunks: Sequence[Any], dim: Any) -> Any:
    if dim is None:
        return chunks[0]
    whole = views.copy_of(chunks[0]) if len(chunks) == 1 else cat(chunks)
    return whole if dim == 0 else whole.movedim(0, read_axis("vmap", dim, whole.ndim))


# Reverse mode.


class _Tape:
    """A call on a stretch of the tape of its own, which starts at `primals`."""

    @restores_mode
    def __init__(self, where: str, func: _Function, primals: Any, has_aux: bool) -> None:
        self._where, self._primals, start = where, primals, next_sequence()
        self._inputs = [self._alias(x) for x in _floats(where, "the arguments", primals)]
        self._edges = [x._edge for x in self._inputs]
        with GradMode(True):
            returned = map_leaves(_current, func(*rebuilt(primals, self._inputs)))
        self._output = _split(where, returned, has_aux)[0]
        self._outputs = _floats(where, "the results", self._output)
        self._roots = [x._edge for x in self._outputs]
        self.is_tied = mode.grad_enabled and _leads_outside(leaves(returned), start)
        """Whether the call depends on anything else that needs a gradient."""
        self.returned = returned if self.is_tied else map_leaves(_untied, returned)

    @staticmethod
    def _alias(x: Tensor) -> Tensor:
        x = views.current(x)
        return wrap(x._array, junction(x._array, x._edge if mode.grad_enabled else None))

    def pull(self, cotangents: Any, retain_graph: bool = True, create_graph: Any = None) -> Any:
        given = leaves(cotangents)
        if len(given) != len(self._outputs):
            raise ShapeError(f"{self._where}: needs a cotangent for each of the function's results")
        for x, like in zip(given, self._outputs, strict=True):
            dispatch.check_type(f"{self._where}: a cotangent", x, dispatch.type_of(like))
        seeds = [(at, views.current(x)) for at, x in zip(self._roots, given, strict=True) if at]
        records = mode.grad_enabled if create_graph is None else create_graph
        restore = reverse.saved_values if self.is_tied else _saved_constants
        wanted, start = cast(Any, {*self._edges}), next_sequence()
        found = reverse.propagate(seeds, wanted, retain_graph or self.is_tied, records, restore)
        grads = (
            views.arranged(wrap(g._array, g._edge)) if g is not None else creation.zeros_like(x)
            for x, g in zip(self._inputs, map(found.get, self._edges), strict=True)  # type: ignore[arg-type]
        )
        return _tidied(rebuilt(self._primals, grads), start)


def _floats(where: str, what: str, tree: Any) -> list[Tensor]:
    found = leaves(tree)
    if not found or not all(isinstance(x, Tensor) and x.is_floating_point() for x in found):
        raise DTypeError(f"{where}: {what} to differentiate must be tensors of floats")
    return found


def _split(where: str, returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
        raise DTypeError(f"{where}: with has_aux, the function must return (output, aux)")
    return returned if has_aux else (returned, None)


def _leads_outside(values: list[Any], start: int) -> bool:
    origins = [x._edge[0] for x in values if isinstance(x, Tensor) and x._edge]
    records = reverse.reachable(origins, start)
    origins += [edge[0] for record in records for edge in record.edges if edge]
    return not {*records}.issuperset(origins)


def _tidied(tree: Any, start: int) -> Any:
    """Without histories that all begin after `start`, along which no gradient can go anywhere."""
    return tree if _leads_outside(leaves(tree), start) else map_leaves(_untied, tree)


def _untied(x: Any) -> Any:
    return views.arranged(wrap(x._array)) if isinstance(x, Tensor) and x._edge else x


def _saved_constants(record: Record) -> dict[str, Tensor]:
    return {name: wrap(array) for name, _, array in record.saved or ()}


def vjp(func: _Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from its cotangents to a gradient for each primal."""
    dispatch.check_callable("vjp", func)
    tape = _Tape("vjp", func, primals, has_aux)
    return (
        (tape.returned[0], tape.pull, tape.returned[1]) if has_aux else (tape.returned, tape.pull)
    )


def _transform(where: str, func: _Function, argnums: _Numbers, body: _Function) -> _Function:
    """A function that calls `body` with `func` of only the chosen arguments, and with those."""
    dispatch.check_callable(where, func)
    numbers = read_ints(where, "argnums", argnums)

    @functools.wraps(func, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        places = [at % len(args) for at in numbers if -len(args) <= at < len(args)]
        if not numbers or len({*places}) < len(numbers):
            raise OptionError(
                f"{where}: argnums {argnums} must name distinct ones of {len(args)} arguments"
            )

        def partial(*chosen: Any) -> Any:
            moved = dict(zip(places, chosen, strict=True))
            return func(*(moved.get(at, x) for at, x in enumerate(args)), **kwargs)

        return body(partial, tuple(args[at] for at in places))

    return transformed


def _chosen(argnums: _Numbers, per_argument: Any) -> Any:
    return per_argument[0] if isinstance(argnums, int) else per_argument


def grad_and_value(func: _Function, argnums: _Numbers = 0, has_aux: bool = False) -> _Function:
    """A function that gives the gradient of `func` for the arguments `argnums`, and its result."""

    def body(partial: _Function, primals: Any) -> Any:
        tape = _Tape("grad", partial, primals, has_aux)
        value = _split("grad", tape.returned, has_aux)[0]
        if not isinstance(value, Tensor) or value.shape:
            raise ShapeError("grad: the function must return one 0-d tensor; see vjp and jacrev")
        return _chosen(argnums, tape.pull(creation.ones_like(value), False)), tape.returned

    return _transform("grad", func, argnums, body)


def grad(func: _Function, argnums: _Numbers = 0, has_aux: bool = False) -> _Function:
    """A function that gives the gradient of `func`, which is 0-d, for the arguments `argnums`."""
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        grads, returned = both(*args, **kwargs)
        return (grads, returned[1]) if has_aux else grads

    return gradient


def _basis(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each element of them all, tensors like them that are 1 only there."""
    sizes = [x.numel() for x in tensors]
    parts = creation.eye(sum(sizes), device=tensors[0].device).split(sizes, 1)
    return [y.reshape((len(y), *x.shape)).to(x) for x, y in zip(tensors, parts, strict=True)]


def _blocks(whole: Tensor, axis: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the axis of a `_basis` cut into the shapes of its tensors."""
    parts = whole.split([x.numel() for x in tensors], axis)
    before, after = whole.shape[:axis], whole.shape[axis + 1 :]
    return [y.reshape((*before, *x.shape, *after)) for x, y in zip(tensors, parts, strict=True)]


def jacrev(
    func: _Function, argnums: _Numbers = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> _Function:
    """A function that gives the Jacobian of `func`, by one backward pass for all its results."""

    def body(partial: _Function, primals: Any) -> Any:
        tape = _Tape("jacrev", partial, primals, has_aux)
        output, aux = _split("jacrev", tape.returned, has_aux)
        # A backward pass draws only what a checkpoint's forward pass drew.
        pull = vmap(tape.pull, randomness="error" if chunk_size else "same", chunk_size=chunk_size)
        rows = pull(_basis(leaves(output)))
        blocks = zip(*(_blocks(x, 0, leaves(output)) for x in leaves(rows)), strict=True)
        jacobian = rebuilt(output, (_chosen(argnums, rebuilt(primals, row)) for row in blocks))
        return (jacobian, aux) if has_aux else jacobian

    return _transform("jacrev", func, argnums, body)


# Forward mode.


def jvp(
    func: _Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)` and its derivative along `tangents`. Both may nest their tensors."""
    dispatch.check_callable("jvp", func)
    if not isinstance(primals, tuple):
        raise DTypeError("jvp: primals and tangents must be tuples, such as (x,)")
    kept = []

    def flat(*tensors: Tensor) -> Any:
        output, aux = _split("jvp", func(*rebuilt(primals, tensors)), has_aux)
        kept.append(map_leaves(_current, aux))
        return output

    found = forward.differentiate(flat, leaves(primals), leaves(tangents), strict)
    return (*found, *kept) if has_aux else found


def jacfwd(
    func: _Function, argnums: _Numbers = 0, has_aux: bool = False, *, randomness: str = "error"
) -> _Function:
    """A function that gives the Jacobian of `func`, by one forward pass for all its arguments."""

    def body(partial: _Function, primals: Any) -> Any:
        inputs = _floats("jacfwd", "the arguments", primals)

        def column(tangents: Any) -> Any:
            return jvp(partial, primals, tangents, has_aux=has_aux)[1:]

        dims = (-1, 0) if has_aux else -1
        columns, *aux = vmap(column, 0, dims, randomness)(_basis(inputs))
        jacobian = map_leaves(
            lambda x: _chosen(argnums, rebuilt(primals, _blocks(x, x.ndim - 1, inputs))), columns
        )
        return (jacobian, map_leaves(lambda x: x[0], aux[0])) if has_aux else jacobian

    return _transform("jacfwd", func, argnums, body)


def hessian(func: _Function, argnums: _Numbers = 0) -> _Function:
    """A function that gives the second derivatives of `func`: forward mode over reverse."""
    return jacfwd(jacrev(func, argnums), argnums)


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls a module with these tensors in place of its parameters and buffers of those names."""
    given: Any = parameter_and_buffer_dicts
    values = (
        dict(given) if isinstance(given, Mapping) else {k: v for x in given for k, v in x.items()}
    )
    dispatch.check_tensor("functional_call", *values.values())
    places = dict(_places(module))
    own = {name: vars(owner)[key] for name, (owner, key) in places.items()}
    tied = {id(own[name]): x for name, x in values.items() if name in own and tie_weights}
    swaps = {name: tied[id(x)] for name, x in own.items() if id(x) in tied} | values
    if strict and (names := swaps.keys() ^ own.keys()):
        raise OptionError(f"functional_call: these names are missing or unknown: {sorted(names)}")

    def put(tensors: Mapping[str, Tensor]) -> None:
        for name in swaps.keys() & own.keys():
            vars(places[name][0])[places[name][1]] = tensors[name]

    try:
        put(swaps)
        return module(
            *(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {}
        )
    finally:
        put(own)


def _places(module: Module, prefix: str = "") -> Iterator[tuple[str, tuple[Module, str]]]:
    """Every name of a parameter or a buffer, with its module and its attribute there."""
    for key, value in vars(module).items():
        if isinstance(value, Module):
            yield from _places(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield prefix + key, (module, key)
