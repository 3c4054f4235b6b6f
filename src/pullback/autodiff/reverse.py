"""Reverse mode: walking the tape backwards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from pullback.autodiff import dispatch, emitter, long_rules, mutation, views
from pullback.autodiff.mapped import check_storable
from pullback.autodiff.mode import GradMode, is_watched, mode, restores_mode
from pullback.autodiff.record import Edge, LeafOrigin, Origin, Record, junction
from pullback.errors import AutodiffError, ShapeError
from pullback.ops.arithmetic import Add
from pullback.ops.creation import Full
from pullback.ops.rules import Call, LongRule, Needs
from pullback.tensors.core import Tensor, wrap

Seeds = Sequence[tuple[Edge, Tensor]]
Restore = Callable[[Record], dict[str, Tensor]]
"""Gives the values that a record saved, by name."""

_ADD = Add()
_SEQUENCE = operator.attrgetter("sequence")


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` for each of `inputs`, as `torch.autograd.grad` gives it.

    With `create_graph` the gradients are on the tape themselves, and can be differentiated.
    """
    wanted = _listed(inputs)
    edges = _edges("grad", "input", wanted)
    retain = create_graph if retain_graph is None else retain_graph
    found = propagate(_seeds("grad", outputs, grad_outputs), set(edges), retain, create_graph)
    grads: list[Tensor | None] = []
    for position, edge in enumerate(edges):
        if (g := found.get(edge)) is None and materialize_grads:
            g = wanted[position].new_zeros(wanted[position].shape)
        elif g is None and not allow_unused:
            raise AutodiffError(
                f"grad: the outputs do not depend on input {position}; "
                "pass allow_unused=True to get None for it"
            )
        grads.append(None if g is None else views.arranged(wrap(g._array, g._edge)))
    return tuple(grads)


def backward(
    output: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """Adds this tensor's gradient to the `.grad` of each leaf that it depends on."""
    retain = create_graph if retain_graph is None else retain_graph
    found = propagate(_seeds("backward", output, gradient), None, retain, create_graph)
    _add_to_leaves(found, create_graph)


@restores_mode
def _add_to_leaves(found: dict[Edge, Tensor], create_graph: bool) -> None:
    with GradMode(create_graph):
        for (origin, _), g in found.items():
            leaf = cast(LeafOrigin, origin).tensor()
            if leaf is None or leaf._edge is None:
                continue
            check_storable("backward", leaf, g)
            total = _add_to_grad(leaf, g)
            for observer in mode.observers:
                observer.note_gradient(total)


def _add_to_grad(leaf: Tensor, g: Tensor) -> Tensor:
    """If another thread has added to it meanwhile, this one starts again."""
    while True:
        total = g if (before := leaf.grad) is None else dispatch.apply(_ADD, before, g)
        if leaf._grad is before:
            mutation.replace_grad(leaf, total, is_in_place=not mode.grad_enabled)
            return total


def vjp_of(
    fn: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Needs,
) -> list[Tensor | None]:
    """Runs `fn` again on the tape, and pulls `grads` back to its inputs and no further."""
    create_graph = mode.grad_enabled
    aliases = [_alias(x) if need else x for x, need in zip(inputs, needs, strict=True)]
    with GradMode(True):
        outputs = fn(*aliases)
    pairs = zip(outputs, grads, strict=True)
    seeds = [(y._edge, emitter.fit_tangent(g, y)) for y, g in pairs if y._edge and g is not None]
    edges = [x._edge if need else None for x, need in zip(aliases, needs, strict=True)]
    found = propagate(seeds, {edge for edge in edges if edge}, True, create_graph)
    return [found.get(edge) if edge else None for edge in edges]


def _alias(x: Tensor) -> Tensor:
    """The same value with an origin of its own, so that its gradient can be told apart."""
    x = views.current(x)
    return wrap(x._array, junction(x._array, x._edge))


def _listed(items: Any) -> list[Any]:
    if type(items) is list:
        return items
    is_many = hasattr(items, "__iter__") and not hasattr(items, "shape")  # Nor another's array.
    return list(items) if is_many else [items]


def _edges(where: str, role: str, tensors: Sequence[Tensor]) -> list[Edge]:
    edges: list[Edge] = []
    for x in tensors:
        if not isinstance(x, Tensor):
            raise dispatch.not_a_tensor(where, x)
        if (edge := views.current(x)._edge) is None:
            raise AutodiffError(
                f"{where}: {role} {len(edges)} does not require a gradient. Make its inputs with "
                "requires_grad=True, and compute it outside no_grad"
            )
        edges.append(edge)
    return edges


def _seeds(where: str, outputs: Any, grads: Any) -> Seeds:
    roots = _listed(outputs)
    given = [None] * len(roots) if grads is None else _listed(grads)
    if len(given) != len(roots):
        raise ShapeError(f"{where}: got {len(roots)} outputs but {len(given)} gradients for them")
    edges = enumerate(_edges(where, "output", roots))
    return [(edge, _seed(where, roots[at], given[at])) for at, edge in edges]


def _seed(where: str, output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        if output.numel() != 1:
            raise AutodiffError(
                f"{where}: an output of shape {output.shape} needs a gradient of that shape; "
                "pass one, or reduce the output to one element"
            )
        return dispatch.create(Full(output.shape, 1.0, output.dtype), output._array.layout.device)
    if not isinstance(given, Tensor) or given._array.layout is not output._array.layout:
        dispatch.check_tensor(where, given)
        given = given.to(output.dtype)
        dispatch.check_type(f"{where}: an output's gradient", given, dispatch.type_of(output))
    return views.current(given)


def saved_values(record: Record) -> dict[str, Tensor]:
    values = {}
    for name, position, array in record.saved or ():
        values[name] = wrap(array, record.edge_at(position) if mode.grad_enabled else None)
    return values


@restores_mode
def propagate(
    seeds: Seeds,
    wanted: Collection[Edge] | None,
    retain: bool,
    create_graph: bool,
    restore: Restore = saved_values,
) -> dict[Edge, Tensor]:
    """The gradients at the `wanted` edges, or else at every leaf.

    Records run from the newest to the oldest, which fixes the order in which gradients add up.
    """
    schedule = _schedule([edge[0] for edge, _ in seeds], wanted)
    pending: dict[Edge, Tensor] = {}
    with GradMode(create_graph):
        for edge, g in seeds:
            _accumulate(pending, edge, g if create_graph else wrap(g._array))
        for record, needs in schedule:
            grads, reached = [], False
            for i in range(record.output_count):
                edge = (record, i)
                grads.append(
                    pending.get(edge) if wanted and edge in wanted else pending.pop(edge, None)
                )
                reached = reached or grads[-1] is not None
            if reached:
                _pull_back(record, grads, needs, pending, restore)
            if record.saved and not retain:
                record.saved = None
    return pending


def _accumulate(pending: dict[Edge, Tensor], edge: Edge, g: Tensor) -> None:
    pending[edge] = dispatch.apply(_ADD, pending[edge], g) if edge in pending else g


def _pull_back(
    record: Record, grads: Any, needs: Needs, pending: dict[Edge, Tensor], restore: Restore
) -> None:
    values: Any = restore(record)
    if isinstance(record.op, LongRule) and not is_watched():
        results: Any = long_rules.apply_rule(record, values, grads, needs)
    else:
        results = record.op.vjp(emitter.emit, Call(values, record.types), grads, needs)
    for i, edge in enumerate(record.edges):
        if edge and needs[i] and (g := results[i]) is not None:
            found, layout = g._array.layout, record.types[i]
            if found is not layout and (found.shape, found.dtype) != (layout.shape, layout.dtype):
                g = emitter.fit_gradient(g, layout)
            _accumulate(pending, edge, g)


def _schedule(roots: list[Origin], wanted: Collection[Edge] | None) -> list[tuple[Record, Needs]]:
    """The records to run, newest first, each with the inputs whose gradients lead somewhere."""
    oldest = min([edge[0].sequence for edge in wanted]) if wanted else -1
    records = sorted(reachable(roots, oldest), key=_SEQUENCE)
    if wanted is None:
        schedule = [(record, record.needs) for record in records]
    else:
        schedule = []
        useful: set[Origin] = set()
        for record in records:
            needs = tuple([e is not None and (e in wanted or e[0] in useful) for e in record.edges])
            if any(needs):
                useful.add(record)
                schedule.append((record, needs))
    for record, _ in schedule:
        if record.saved is None:
            raise AutodiffError(
                f"{record.op.name}: an earlier backward pass freed the values that this one "
                "needs; pass retain_graph=True to the earlier one"
            )
    return schedule[::-1]


def reachable(roots: list[Origin], oldest: int) -> list[Record]:
    """The records behind `roots` that are newer than `oldest`."""
    seen, records = set(roots), []
    stack = list(seen)
    while stack:
        origin = stack.pop()
        if origin.sequence > oldest and isinstance(origin, Record):
            records.append(origin)
            for edge in origin.edges:
                if edge is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    stack.append(edge[0])
    return records
