"""The first pass of fusion: it writes a formula for each kernel that `storing` has chosen.

Views between the values of a formula move down to the tensors that it loads.
"""

from pullback.compiler.passes.costs import size_of
from pullback.compiler.passes.formulas import FormulaBuilder
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.rewriting import Rewriter
from pullback.compiler.passes.routes import Route, prologue_positions
from pullback.compiler.passes.storing import Choices, choose
from pullback.dtypes import arithmetic_dtype, widened
from pullback.graph import Graph, Node, Op, TensorIr
from pullback.lang import Target
from pullback.ops.arithmetic import Mul, Scale
from pullback.ops.creation import Full
from pullback.ops.elementwise import Elementwise
from pullback.ops.fusion import Window, WithPrologue
from pullback.ops.logic import Where
from pullback.ops.movement import Expand, Reshape, Unslice


def inline_elementwise(graph: Graph, target: Target) -> Graph:
    """Turns every elementwise op into part of a `Map`, or of another op's prologue."""
    graph = prune(graph)
    return _Writer(graph, choose(graph, target)).write()


class _Writer:
    def __init__(self, graph: Graph, choices: Choices) -> None:
        self._graph, self._choices = graph, choices
        self._rewriter = Rewriter(graph)
        self._views: dict[tuple[Op, TensorIr], TensorIr] = {}

    def write(self) -> Graph:
        for node in self._graph.nodes:
            if (node.outputs[0], None) in self._choices:
                self._begin(node, None)
                results, dtypes = self._compute(node, Route()), [x.dtype for x in node.outputs]
                op, inputs = self._builder.finish(node.outputs[0].shape, results, dtypes)
                self._rewriter.keep(Node(op, inputs, node.outputs))
            else:  # If all its readers compute it, it is dropped at the end.
                self._rewriter.keep(self._with_prologues(node))
        return self._rewriter.finish()

    def _begin(self, node: Node, position: int | None) -> None:
        self._inlined = self._choices[node.outputs[0], position]
        self._builder = FormulaBuilder()
        self._found: dict[tuple[TensorIr, Route], int] = {}

    def _with_prologues(self, node: Node) -> Node:
        op, inputs = node.op, list(node.inputs)
        extra: list[TensorIr] = []
        for at in prologue_positions(node):
            self._begin(node, at)
            x, position = node.inputs[at], at - (len(node.inputs) - len(inputs))
            prologue, sources = self._builder.finish(x.shape, [self._value(x, Route())], [x.dtype])
            if prologue.formula.steps or prologue.constants:
                op = WithPrologue(op, position, prologue)
                del inputs[position]
                extra += sources
            else:
                inputs[position] = self._view(Expand(x.shape), *sources)
        return Node(op, (*inputs, *extra), node.outputs)

    def _value(self, x: TensorIr, route: Route) -> int:
        if (x, route) not in self._found:
            if x in self._inlined:
                node = self._rewriter.old_producers[x]
                keys = [(out, route) for out in node.outputs]
                self._found.update(zip(keys, self._compute(node, route), strict=True))
            else:
                self._found[x, route] = self._load(x, route)
        return self._found[x, route]

    def _compute(self, node: Node, route: Route) -> list[int]:
        op, builder, dtype = node.op, self._builder, node.outputs[0].dtype
        values = [self._value(x, route.into(node, x)) for x in node.inputs]
        if isinstance(op, Full):
            return [builder.constant(op.value, dtype)]
        if isinstance(op, Scale):
            factor = builder.constant(op.factor, widened(dtype))
            return builder.step(Mul(), [*values, factor], widened(dtype), [dtype])
        if isinstance(op, Unslice):
            inside = builder.inside(Window(op.starts, node.inputs[0].shape))
            compute = arithmetic_dtype(dtype)
            zero = builder.constant(0, compute)
            return builder.step(Where(), [inside, *values, zero], compute, [dtype])
        if isinstance(op, Elementwise):
            dtypes = [out.dtype for out in node.outputs]
            return builder.step(op, values, op.compute_dtype(*node.inputs), dtypes)
        return values

    def _load(self, x: TensorIr, route: Route) -> int:
        if size_of(x) == 1:
            return self._builder.load(self._view(Reshape(()), x) if x.shape else x)
        views = list(route.views)
        while views and isinstance(views[-1], Expand):  # A map broadcasts by itself.
            views.pop()
        for view in views:
            x = self._view(view, x)
        return self._builder.load(x, route.window)

    def _view(self, op: Op, x: TensorIr) -> TensorIr:
        if op == Expand(x.shape):
            return x
        if (op, x) not in self._views:
            self._views[op, x] = self._rewriter.apply(op, x)
        return self._views[op, x]
