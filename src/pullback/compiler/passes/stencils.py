"""The pass that fuses filters with each other, and with the maps and sums around them.

A stencil grows from the first filter that is left. It takes the like filters whose results meet
its own, each map that needs nothing from after it, and the sums of those. So one kernel computes a
loss and the first steps of its gradient. The maps that make the filters' inputs, and that nothing
else reads, become its prologue.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from pullback.compiler.passes import costs
from pullback.compiler.passes.formulas import FormulaBuilder
from pullback.compiler.passes.lifetimes import prune, readers_of
from pullback.dtypes import widened
from pullback.graph import Graph, Node, TensorIr
from pullback.kernels.stencil.tiles import choose_room
from pullback.lang import Target
from pullback.ops.fusion import Map, WithPrologue
from pullback.ops.movement import Cat
from pullback.ops.reduction import Mean, Sum
from pullback.ops.stencil import Filter, Stencil

_MOST_NODES, _MOST_TENSORS = 64, 28
_EPILOGUE_WORK = 400
_PROLOGUE_WORK = 40
"""A prologue runs again for the rows that runs share, and is written out for each row of one."""


def fuse_stencils(graph: Graph, target: Target) -> Graph:
    """Turns every `Filter` into part of a `Stencil`."""
    while seed := next((node for node in graph.nodes if isinstance(node.op, Filter)), None):
        graph = _Grower(graph, target, seed).fuse()
    return graph


class _Total(NamedTuple):
    op: Sum | Mean
    x: TensorIr
    """What it sums. If a prologue computes that, this only stands for it."""


def _total_of(node: Node) -> _Total | None:
    op = node.op
    if isinstance(op, WithPrologue) and isinstance(op.core, Sum | Mean):
        return _Total(op.core, TensorIr(node.outputs[0].id, *op.map.output_types()[0]))
    return _Total(op, node.inputs[0]) if isinstance(op, Sum | Mean) else None


def _filters(nodes: Iterable[Node]) -> tuple[Filter, ...]:
    return tuple(node.op for node in nodes if isinstance(node.op, Filter))


class _Grower:
    def __init__(self, graph: Graph, target: Target, seed: Node) -> None:
        self._graph, self._target, self._seed = graph, target, seed
        self._shape, self._dtype = seed.outputs[0].shape, seed.outputs[0].dtype
        self._readers = readers_of(graph)

    def fuse(self) -> Graph:
        filters = [node for node in self._graph.nodes if isinstance(node.op, Filter)]
        kinds = [cast(Filter, node.op).kind(node.inputs[0]) for node in filters]
        alike = [node for node, kind in zip(filters, kinds, strict=True) if kind == kinds[0]]
        members = self._members(self._related(self._members(alike)))[:_MOST_NODES]
        return self._placed(next(filter(self._fits, self._attempts(members))))

    # What may join.

    def _members(self, filters: Sequence[Node]) -> list[Node]:
        """Those of the filters, and the maps and sums after them, that can run as one kernel."""
        members, allowed, totals = [], {node.outputs[0] for node in filters}, None
        inside: set[TensorIr] = set()
        later: set[TensorIr] = set()
        for node in self._graph.nodes:
            is_free, is_near = later.isdisjoint(node.inputs), not inside.isdisjoint(node.inputs)
            if is_free and (
                _is_map(node, self._seed.outputs[0]) if is_near else node.outputs[0] in allowed
            ):
                members.append(node)
                inside.update(node.outputs)
            elif is_near or not is_free:
                later.update(node.outputs)
                if is_free and (kind := self._kind_of_total(node)) and totals in (None, kind):
                    members.append(node)
                    totals = kind
        return members

    def _kind_of_total(self, node: Node) -> Hashable:
        """What the totals of a stencil must have in common. None if the node cannot be one."""
        if not (total := _total_of(node)) or total.x.shape != self._shape:
            return None
        kept = total.op.kept_shape(total.x)
        is_able = max(kept[2:]) == 1 and widened(total.x.dtype) is widened(self._dtype)
        return (kept, total.x.dtype) if is_able else None

    def _related(self, members: Sequence[Node]) -> list[Node]:
        """The filters that share an input, a map or a `Cat` with the first, as many as fit."""
        known, count = {self._seed.outputs[0]}, 0
        inside = {out for node in members for out in node.outputs}
        cats = [node for node in self._graph.nodes if isinstance(node.op, Cat)]
        while count < len(known):
            count = len(known)
            for node in (*members, *cats):
                reads = node.inputs[:1] if isinstance(node.op, Filter) else inside & {*node.inputs}
                if not known.isdisjoint(links := {*reads, *node.outputs}):
                    known |= links
        chosen: list[Node] = []
        for node in members:
            is_related = isinstance(node.op, Filter) and node.outputs[0] in known
            if is_related and choose_room(self._target, _filters([*chosen, node]), self._dtype):
                chosen.append(node)
        return chosen

    def _outsiders(self, node: Node, taken: set[TensorIr]) -> list[Node | None]:
        """Its readers, but for the nodes whose first outputs are `taken`."""
        readers = (reader for out in node.outputs for reader in self._readers[out])
        return [reader for reader in readers if not (reader and reader.outputs[0] in taken)]

    def _feeders(self, filters: Sequence[Node]) -> list[Node]:
        """The maps that serve only to make the filters' inputs."""
        maps: list[Node] = []
        taken, wanted = {node.outputs[0] for node in filters}, {node.inputs[0] for node in filters}
        for node in reversed(self._graph.nodes):
            is_wanted = not wanted.isdisjoint(node.outputs) and _is_map(node, self._seed.inputs[0])
            if is_wanted and not self._outsiders(node, taken):
                maps.append(node)
                taken.add(node.outputs[0])
                wanted.update(node.inputs)
        return maps[::-1]

    def _stored(self, members: Sequence[Node]) -> list[TensorIr]:
        """What others read. If that is more, maps compute it again from the filters' results."""
        taken = {node.outputs[0] for node in members}
        read, needed = list[TensorIr](), list[TensorIr]()
        for node in (node for node in members if isinstance(node.op, Filter | Map)):
            others = self._outsiders(node, taken)
            if others:
                read += node.outputs
            if isinstance(node.op, Filter) or not all(x and isinstance(x.op, Map) for x in others):
                needed += node.outputs
        return min(read, needed, key=len)

    # The stencil.

    def _attempts(self, members: Sequence[Node]) -> Iterator[Node]:
        """Ever smaller stencils. The last is one filter alone, which always fits."""
        for count in range(len(members), 0, -1):
            filters = [node for node in members[:count] if isinstance(node.op, Filter)]
            if feeders := self._feeders(filters):
                yield self._stencil(feeders, filters, members[:count])
            yield self._stencil([], filters, members[:count])

    def _fits(self, node: Node) -> bool:
        op = cast(Stencil, node.op)
        buffers = len(op.stored_types()) + bool(op.totals)
        return (
            costs.work_of(op.prologue) <= _PROLOGUE_WORK
            and costs.work_of(op.epilogue) <= _EPILOGUE_WORK
            and costs.fits(self._target, node.inputs, buffers, _MOST_TENSORS)
        )

    def _stencil(
        self, feeders: Sequence[Node], filters: Sequence[Node], members: Sequence[Node]
    ) -> Node:
        totals = {node.outputs[0]: total for node in members if (total := _total_of(node))}
        stored, results = self._stored(members), [node.outputs[0] for node in filters]
        prologue, sources = _joined(feeders, [node.inputs[0] for node in filters])
        epilogue, loaded = _joined(members, [*stored, *(total.x for total in totals.values())])
        tables = list(dict.fromkeys(x for node in filters for x in node.inputs[1:]))
        op = Stencil(
            prologue,
            _filters(filters),
            tuple(tuple(map(tables.index, node.inputs[1:])) for node in filters),
            epilogue,
            tuple(results.index(x) if x in results else None for x in loaded),
            tuple(total.op for total in totals.values()),
        )
        inputs = (*sources, *tables, *(x for x in loaded if x not in results))
        return Node(op, inputs, (*stored, *totals))

    def _placed(self, stencil: Node) -> Graph:
        """It runs once its inputs exist, and any earlier node that needs it waits till then."""
        given, missing = set(stencil.outputs), {*stencil.inputs, self._seed.outputs[0]}
        nodes: list[Node] = []
        waiting, late = [stencil], set(given)
        for node in self._graph.nodes:
            missing.difference_update(node.outputs)
            if given.isdisjoint(node.outputs):
                must_wait = bool(waiting) and not late.isdisjoint(node.inputs)
                (waiting if must_wait else nodes).append(node)
                late.update(node.outputs if must_wait else ())
            if not missing:
                nodes += waiting
                waiting = []
        return prune(dataclasses.replace(self._graph, nodes=tuple(nodes)))


def _is_map(node: Node, like: TensorIr) -> bool:
    return isinstance(node.op, Map) and node.op.shape == like.shape and not node.op.windows


def _joined(nodes: Sequence[Node], values: Sequence[TensorIr]) -> tuple[Map, tuple[TensorIr, ...]]:
    """One map for the maps and prologues among `nodes`, and its inputs. It loads all else."""
    builder, known = FormulaBuilder(), dict[TensorIr, int]()
    for node in nodes:
        if isinstance(node.op, Map):
            known |= builder.include(node, known)
        elif isinstance(node.op, WithPrologue) and (total := _total_of(node)):
            known |= builder.include(Node(node.op.map, node.inputs, (total.x,)), known)
    results = [known[x] if x in known else builder.load(x) for x in values]
    return builder.finish(values[0].shape, results, [x.dtype for x in values])
