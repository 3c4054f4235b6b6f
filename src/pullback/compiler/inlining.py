"""The first pass of fusion: it decides which elementwise values are stored, and inlines the rest.

A value that is not stored is computed again in each kernel that reads it, which is a map, a
reduction or a sampler. Views between such values move down to the tensors that are loaded.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from pullback.compiler import costs
from pullback.compiler.costs import bytes_of, size_of
from pullback.compiler.formulas import FormulaBuilder
from pullback.compiler.rewriting import Rewriter
from pullback.dtypes import int32, widened
from pullback.graph import Graph, Node, Op, Shape, TensorId, TensorIr
from pullback.lang import Target
from pullback.ops.arithmetic import Mul, Scale
from pullback.ops.creation import Full
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Window, WithPrologue
from pullback.ops.logic import Where
from pullback.ops.movement import Expand, Permute, Reshape, Slice, Unslice
from pullback.ops.normalization import Moments, Projections
from pullback.ops.reduction import Reduction
from pullback.ops.sampling import Sampling

_MOST_VIEWS = 8
_WINDOW_WORK = 5
_MOST_READS = 8
"""Places at which one value may be computed."""
_PROLOGUE_STEPS, _PROLOGUE_TENSORS = 12, 4
_STREAMED = (((Reduction, Moments), ("x",)), (Projections, ("x", "grad")), (Sampling, ("grid",)))
"""The inputs of which an op reads each element once, or nearly: a prologue can compute them."""


def inline_elementwise(graph: Graph, target: Target) -> Graph:
    """Turns every elementwise op into part of a `Map`, or of another op's prologue."""
    return _Writer(graph, _Chooser(graph, target).choose()).write()


def _is_formula(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Scale | Full) and size_of(node.outputs[0]) > 0


def _is_view(node: Node) -> bool:
    """Whether it can move past any elementwise op, and costs nothing on any strides."""
    if not node.inputs or size_of(node.outputs[0]) == 0:
        return False
    if isinstance(node.op, Reshape):
        return [n for n in node.inputs[0].shape if n != 1] == [n for n in node.op.shape if n != 1]
    return isinstance(node.op, Permute | Expand | Slice)


def _is_window(node: Node) -> bool:
    return (
        isinstance(node.op, Unslice) and set(node.op.steps) == {1} and size_of(node.inputs[0]) > 1
    )


def _prologue_positions(node: Node) -> list[int]:
    streamed = next((names for kind, names in _STREAMED if isinstance(node.op, kind)), ())
    positions = map(node.op.input_names.index, streamed)
    return [at for at in positions if size_of(node.inputs[at]) > 1]


class _Route(NamedTuple):
    """How a value reaches a kernel's own elements: through views, and then perhaps a window."""

    views: tuple[Op, ...] = ()
    window: Window | None = None

    def into(self, node: Node, x: TensorIr) -> _Route:
        """The route of an input of `node`, given that of its output."""
        if isinstance(node.op, Unslice):
            return _Route((), Window(node.op.starts, x.shape))
        if _is_view(node):
            return _Route((node.op, *self.views), self.window)
        shape = node.outputs[0].shape
        return self if x.shape == shape else _Route((Expand(shape), *self.views), self.window)


@dataclass(eq=False)
class _Kernel:
    """A kernel as it grows: what it loads so far."""

    shape: Shape
    outputs: int
    host: Op | None = None
    """The op whose prologue it is."""
    loads: set[tuple[TensorIr, _Route]] = field(default_factory=set)
    steps: int = 1


class _Effort(NamedTuple):
    """What computing a value again would take, if all before it that may be inlined is."""

    loads: frozenset[TensorIr]
    work: int


class _Chooser:
    """Walks from the last node to the first, so it knows every reader of a value in time."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._readers: dict[TensorId, set[tuple[_Kernel, _Route]]] = collections.defaultdict(set)
        self._stored = {x.id for x in graph.outputs}
        self._efforts = self._estimate()

    def _estimate(self) -> dict[TensorId, _Effort]:
        stored = {x.id for x in self._graph.outputs}
        for node in reversed(self._graph.nodes):
            is_passed = _is_view(node) and node.outputs[0].id not in stored
            if not (_is_formula(node) or _is_window(node) or is_passed):
                streamed = _prologue_positions(node)
                stored.update(x.id for at, x in enumerate(node.inputs) if at not in streamed)
        efforts: dict[TensorId, _Effort] = {}
        seen: dict[TensorId, _Effort] = {}
        for node in self._graph.nodes:
            inputs = [seen.get(x.id) or _Effort(frozenset([x]), 0) for x in node.inputs]
            if not (_is_formula(node) or _is_window(node) or _is_view(node)):
                continue
            loads = frozenset[TensorIr]().union(*(x.loads for x in inputs))
            work = _work(node) + sum(x.work for x in set(inputs))
            for out in node.outputs:
                efforts[out.id] = _Effort(loads, work)
                is_free = (work == 0 and out.id not in stored) or not loads
                if is_free or (out.id not in stored and len(loads) <= 8 and work <= 200):
                    seen[out.id] = efforts[out.id]
        return efforts

    def choose(self) -> set[TensorId]:
        """The values that their readers compute, in place of loading them."""
        inlined: set[TensorId] = set()
        for node in reversed(self._graph.nodes):
            reads = {read for out in node.outputs for read in self._readers[out.id]}
            is_stored = any(out.id in self._stored for out in node.outputs)
            if reads and self._may_inline(node, reads, is_stored) and self._inline(node, reads):
                inlined.update(out.id for out in node.outputs)
            else:
                is_stored = True
            if is_stored:
                self._store(node)
        return inlined

    def _store(self, node: Node) -> None:
        if _is_formula(node) or _is_window(node):
            kernel = _Kernel(node.outputs[0].shape, len(node.outputs))
            for x in node.inputs:
                self._read(kernel, x, _Route().into(node, x))
            return
        streamed = _prologue_positions(node)
        for at, x in enumerate(node.inputs):
            if at in streamed:
                self._read(_Kernel(x.shape, 0, node.op, steps=0), x, _Route())
            else:
                self._stored.add(x.id)

    def _read(self, kernel: _Kernel, x: TensorIr, route: _Route) -> None:
        self._readers[x.id].add((kernel, route))
        if not self._is_literal(x):
            kernel.loads.add((x, route))

    def _is_literal(self, x: TensorIr) -> bool:
        """Whether it is so cheap a constant that it is always inlined."""
        effort = self._efforts.get(x.id)
        return effort is not None and not effort.loads and effort.work < _WINDOW_WORK

    def _may_inline(self, node: Node, reads: set[tuple[_Kernel, _Route]], is_stored: bool) -> bool:
        if self._is_literal(node.outputs[0]):
            return True
        if _is_view(node):
            return all(len(route.views) < _MOST_VIEWS for _, route in reads)
        if not (_is_formula(node) or _is_window(node)):
            return False
        out = node.outputs[0]
        loads, work = self._efforts[out.id]
        if _is_window(node) and any(route != _Route() or kernel.host for kernel, route in reads):
            return False
        if is_stored or len(reads) > _MOST_READS:
            return False
        kernels = {kernel for kernel, _ in reads}
        if any(isinstance(view, Expand) for _, route in reads for view in route.views):
            return work <= 2 and len(loads) <= 1  # Each element would be computed many times.
        if len(reads) == 1 or all(isinstance(kernel.host, Sampling) for kernel in kernels):
            return True
        loaded, own = sum(min(bytes_of(x), 2 * bytes_of(out)) for x in loads), bytes_of(out)
        more_work = (len(reads) - 1) * work * size_of(out) * costs.BYTES_PER_INSTRUCTION
        return (len(kernels) - 1) * loaded + more_work <= (len(kernels) + 1) * own

    def _inline(self, node: Node, reads: set[tuple[_Kernel, _Route]]) -> bool:
        """Lets the readers take the node in, if they all have room."""
        routes = collections.defaultdict(list)
        for kernel, route in reads:
            routes[kernel].append(route)
        steps = 0 if _is_view(node) or self._is_literal(node.outputs[0]) else 1
        for kernel, own in routes.items():
            loads = [x for x, _ in kernel.loads if x not in node.outputs]
            fresh = {(x, route.into(node, x)) for route in own for x in node.inputs} - kernel.loads
            loads += [x for x, _ in fresh if not self._is_literal(x)]
            if steps and not self._has_room(kernel, loads, kernel.steps + len(own)):
                return False
        for kernel, own in routes.items():
            kernel.loads = {load for load in kernel.loads if load[0] not in node.outputs}
            kernel.steps += steps * len(own)
            for route in own:
                for x in node.inputs:
                    self._read(kernel, x, route.into(node, x))
        return True

    def _has_room(self, kernel: _Kernel, loads: list[TensorIr], steps: int) -> bool:
        if kernel.host is None:
            return steps <= costs.MOST_STEPS and costs.fits(self._target, loads, kernel.outputs)
        tensors = sum(size_of(x) > 1 for x in loads)
        is_small = steps <= _PROLOGUE_STEPS and tensors <= _PROLOGUE_TENSORS
        return is_small and costs.fits(self._target, loads, 1)


def _work(node: Node) -> int:
    if isinstance(node.op, Elementwise):
        return costs.instructions(node.op, node.op.compute_dtype(*node.inputs), len(node.inputs))
    return _WINDOW_WORK if isinstance(node.op, Unslice) else int(isinstance(node.op, Scale))


class _Writer:
    def __init__(self, graph: Graph, inlined: set[TensorId]) -> None:
        self._graph, self._inlined = graph, inlined
        self._rewriter = Rewriter(graph)
        self._producers = {out.id: node for node in graph.nodes for out in node.outputs}
        self._views: dict[tuple[Op, TensorIr], TensorIr] = {}
        self._builder = FormulaBuilder()
        self._found: dict[tuple[TensorId, _Route], int] = {}

    def write(self) -> Graph:
        needed = self._needed()
        for node in self._graph.nodes:
            if not any(out.id in needed for out in node.outputs):
                continue
            if _is_formula(node) or _is_window(node):
                self._builder, self._found = FormulaBuilder(), {}
                results, dtypes = self._compute(node, _Route()), [x.dtype for x in node.outputs]
                op, inputs = self._builder.finish(node.outputs[0].shape, results, dtypes)
                self._rewriter.keep(Node(op, inputs, node.outputs))
            else:
                self._rewriter.keep(self._with_prologues(node))
        return self._rewriter.finish()

    def _needed(self) -> set[TensorId]:
        """All but the inlined values that nothing reads from memory."""
        needed = {key for key in self._producers if key not in self._inlined}
        needed.update(x.id for x in self._graph.outputs)
        for node in self._graph.nodes:
            if not (_is_formula(node) or _is_window(node) or _is_view(node)):
                streamed = _prologue_positions(node)
                needed.update(x.id for at, x in enumerate(node.inputs) if at not in streamed)
        for node in reversed(self._graph.nodes):
            if _is_view(node) and node.outputs[0].id in needed:
                needed.add(node.inputs[0].id)
        return needed

    def _with_prologues(self, node: Node) -> Node:
        op, inputs = node.op, list(node.inputs)
        extra: list[TensorIr] = []
        for at in _prologue_positions(node):
            self._builder, self._found = FormulaBuilder(), {}
            x = node.inputs[at]
            prologue, sources = self._builder.finish(x.shape, [self._value(x, _Route())], [x.dtype])
            position = at - (len(node.inputs) - len(inputs))
            if prologue.formula.steps or prologue.constants:
                op = WithPrologue(op, position, prologue)
                del inputs[position]
                extra += sources
            else:
                (source,) = sources
                inputs[position] = (
                    source if source.shape == x.shape else self._view(Expand(x.shape), source)
                )
        return Node(op, (*inputs, *extra), node.outputs)

    def _value(self, x: TensorIr, route: _Route) -> int:
        if (x.id, route) not in self._found:
            if x.id in self._inlined:
                node = self._producers[x.id]
                keys = [(out.id, route) for out in node.outputs]
                self._found.update(zip(keys, self._compute(node, route), strict=True))
            else:
                self._found[x.id, route] = self._load(x, route)
        return self._found[x.id, route]

    def _compute(self, node: Node, route: _Route) -> list[int]:
        op, builder, dtype = node.op, self._builder, node.outputs[0].dtype
        values = [self._value(x, route.into(node, x)) for x in node.inputs]
        if isinstance(op, Full):
            return [builder.constant(op.value, dtype)]
        if isinstance(op, Scale):
            factor = builder.constant(op.factor, widened(dtype))
            return builder.step(Mul(), [*values, factor], widened(dtype), [dtype])
        if isinstance(op, Unslice):
            inside = builder.inside(Window(op.starts, node.inputs[0].shape))
            compute = widened(dtype) if widened(dtype).itemsize >= 4 else int32
            return builder.step(
                Where(), [inside, *values, builder.constant(0, compute)], compute, [dtype]
            )
        if isinstance(op, Elementwise):
            dtypes = [out.dtype for out in node.outputs]
            return builder.step(op, values, op.compute_dtype(*node.inputs), dtypes)
        return values

    def _load(self, x: TensorIr, route: _Route) -> int:
        if size_of(x) == 1:
            return self._builder.load(self._view(Reshape(()), x) if x.shape else x)
        views = list(route.views)
        while views and isinstance(views[-1], Expand):  # A map broadcasts by itself.
            views.pop()
        for view in views:
            x = self._view(view, x)
        return self._builder.load(x, route.window)

    def _view(self, op: Op, x: TensorIr) -> TensorIr:
        if (op, x) not in self._views:
            self._views[op, x] = self._rewriter.apply(op, x)
        return self._views[op, x]
