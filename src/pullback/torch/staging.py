"""Tracing a function of pullback's tensors for the bridge, and keeping its tape."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from pullback.autodiff import dispatch, reverse, views
from pullback.autodiff.mode import GradMode, executed_by, mode, observed_by, restores_mode
from pullback.autodiff.record import LeafOrigin, Record
from pullback.autodiff.recorder import StagingRecorder
from pullback.backends import Device
from pullback.backends.forking import delaying_forks
from pullback.compiler.passes.lifetimes import prune, prune_to_checks
from pullback.dtypes import DType, Number, int64
from pullback.errors import AutodiffError
from pullback.functional import stream
from pullback.graph import Graph, Leaf, Node, Op, Shape, TensorId, TensorIr
from pullback.ops.checks import Kept
from pullback.ops.creation import Full
from pullback.ops.rules import Needs
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import dense_form, form_of, own_link
from pullback.tracing.script import Log
from pullback.tracing.stand_ins import Moved, Source, Tracer

Function = Callable[..., Sequence[Tensor | None]]

_lock = threading.RLock()
"""Backward passes in several threads may walk one tape."""


class Form(NamedTuple):
    """All that a trace knows of a tensor."""

    shape: Shape
    dtype: DType
    order: Shape
    """Its axes from slowest to fastest."""


SEED = Form((), int64, ())


class SeedNeeded(Exception):  # noqa: N818 - it is no error.
    """The function draws random numbers, so it must be traced again with a seed as an input."""


class _Tracer(Tracer):
    """A call gives it nothing but tensors, so all else is a constant, which `script` guards."""

    seed: Tensor | None = None

    def number(self, read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
        if read is not stream.next_key:
            return dispatch.scalar(self.choice(read), dtype, device)
        if self.seed is None:
            raise SeedNeeded
        self.seed = self.seed + 1
        return self.seed

    def effect(self, action: Callable[..., object], *values: Any) -> None:
        raise AutodiffError(
            "wrap: the function changes Python's state, such as a seed or an optimiser's step. "
            "Do that outside it, in PyTorch"
        )


def draw_from(seed: Tensor) -> None:
    """The function that is being traced takes its random numbers from `seed`, from here on."""
    cast(_Tracer, mode.executor).seed = seed


class Trace:
    """One run of a function. Each of its float inputs is a leaf, so any can be differentiated."""

    @restores_mode
    def __init__(self, fn: Function, forms: Sequence[Form], device: Device) -> None:
        models = [_model(form, device) for form in forms]
        self.device, self._tracer = device, _Tracer(models, Log(), False)
        self._sources = [*self._tracer.sources]
        with self._staging():
            returned = fn(*(source.stand_in for source in self._sources))
            self._outputs = [views.current(x) for x in returned if x is not None]
            self._tracer.finish()
        self._check_sources()
        self.present = tuple(x is not None for x in returned)
        """Which of the function's results are outputs, and not None."""
        self.inputs = tuple(self._tracer.value(source.array) for source in self._sources)
        self.outputs = self._values(self._outputs)
        self.orders = [form_of(x).view.order for x in self._outputs]
        self.forward = Graph(tuple(self._tracer.nodes), self.inputs, self.outputs)
        roots = [x._edge[0] for x in self._outputs if x._edge]
        self._records = sorted(reverse.reachable(roots, -1), key=operator.attrgetter("sequence"))

    @contextlib.contextmanager
    def _staging(self) -> Iterator[None]:
        with delaying_forks(), _lock, executed_by(self._tracer), observed_by(()), GradMode(True):
            yield

    def _values(self, tensors: Sequence[Tensor]) -> tuple[TensorIr, ...]:
        return tuple(self._tracer.value(x._array) for x in tensors)

    def _check_sources(self) -> None:
        for source in self._tracer.sources:
            is_argument = source in self._sources
            if not is_argument and source.tensor() is None:
                continue
            if source.stand_in._array is not source.array:
                raise AutodiffError(
                    "wrap: the function writes to an argument, or to a tensor from outside it. "
                    "Return the new value instead"
                )
            if source.edge and not is_argument:
                raise AutodiffError(
                    "wrap: the function uses a pullback tensor that requires a gradient, which "
                    "PyTorch would never give it. Pass it as an argument, as a PyTorch tensor"
                )

    def staleness_test(self) -> Callable[[], bool] | None:
        """Whether a tensor or a mode that the function read has changed, if it read any."""
        script = self._tracer.script
        outside = self._tracer.sources[len(self.inputs) :]
        held = [(x.tensor, x.held) for x in outside if x.tensor() is not None]
        if not (held or script.logged):
            return None
        return lambda: (
            not script.replay(Log())
            or any(
                (x := get()) is not None and views.settle(x)._array is not at for get, at in held
            )
        )

    def depends(self, needs: Needs) -> Needs:
        """For each output, whether a gradient flows from it to an input that is needed."""
        reached = {
            x.edge[0] for x, need in zip(self._sources, needs, strict=True) if need and x.edge
        }
        for record in self._records:
            if any(edge and edge[0] in reached for edge in record.edges):
                reached.add(record)
        return tuple(x._edge is not None and x._edge[0] in reached for x in self._outputs)

    @property
    def has_linear_rules(self) -> bool:
        """Whether all its tape is of ops. A rule of the user's may clip a gradient, for one."""
        return all(type(x) is Record and isinstance(x.op, Op) for x in self._records)

    @restores_mode
    def pull_back(
        self, needs: Needs, present: Needs, *, from_ones: bool = False
    ) -> tuple[tuple[TensorIr, ...], list[TensorIr | None]]:
        """Adds a backward pass. It gives the seeds of the `present` outputs, and the gradients."""
        roots = [x for x, is_there in zip(self._outputs, present, strict=True) if is_there]
        edges = [x.edge if need else None for x, need in zip(self._sources, needs, strict=True)]
        with self._staging():
            ops = [
                Full(x.shape, 1.0, x.dtype) if from_ones else Leaf(x.shape, x.dtype) for x in roots
            ]
            seeds = [dispatch.create(op, self.device) for op in ops]
            pairs = [(x._edge, seed) for x, seed in zip(roots, seeds, strict=True) if x._edge]
            found = reverse.propagate(pairs, {*filter(None, edges)}, True, False)
            grads = [found.get(edge) if edge else None for edge in edges]
            values = [None if g is None else self._values([views.current(g)])[0] for g in grads]
        return self._values(seeds), values

    def backward_nodes(self, grads: Sequence[TensorIr | None]) -> Sequence[Node]:
        """Those of a backward pass that lead to its gradients."""
        nodes = self._tracer.nodes[len(self.forward.nodes) :]
        return prune(Graph(tuple(nodes), (), (*filter(None, grads),))).nodes

    def graph(
        self,
        inputs: Sequence[TensorIr],
        outputs: Sequence[TensorIr],
        *,
        checks: bool,
        same: Mapping[TensorIr, TensorIr] | None = None,
    ) -> Graph:
        """The nodes that lead from any of its values to any others, perhaps with its checks.

        `same` has the input that stands for each of some further values.
        """
        with _lock:
            leaves = {x: self._tracer.new_value(x, self.device) for x in inputs}
            given = tuple(leaves.values())
            leaves |= {x: leaves[equal] for x, equal in (same or {}).items()}
            nodes = [Node(Leaf(x.shape, x.dtype), (), (x,)) for x in given]
            nodes += [_reading(leaves, node, node.outputs) for node in self._tracer.nodes]
        if checks:
            checked = prune_to_checks(self.forward).nodes
            nodes += [self._kept(node, leaves) for node in checked if isinstance(node.op, Kept)]
        ends = given, tuple(leaves.get(x, x) for x in outputs)
        graph = prune(Graph(tuple(nodes), *ends))
        numbers = tuple(range(len(outputs)))
        return Graph(graph.nodes, *ends, self._constants(graph), numbers)

    def _kept(self, node: Node, leaves: dict[TensorIr, TensorIr]) -> Node:
        outputs = tuple(self._tracer.new_value(x, self.device) for x in node.outputs)
        return _reading(leaves, node, outputs)

    def _constants(self, graph: Graph) -> dict[TensorId, bytes]:
        used = {out.id for node in graph.nodes for out in node.outputs}
        outside = {self._tracer.value(x.array).id: x for x in self._tracer.sources}
        return {key: self._bytes(source) for key, source in outside.items() if key in used}

    def _bytes(self, source: Source) -> bytes:
        if isinstance(source.derived, Moved):
            return self._bytes(self._tracer.sources[source.derived.source])
        assert source.held is not None, (
            "all that a graph needs of the arguments is among its inputs"
        )
        return host.download(source.held).tobytes()


def _reading(leaves: dict[TensorIr, TensorIr], node: Node, outputs: tuple[TensorIr, ...]) -> Node:
    return Node(node.op, tuple(leaves.get(x, x) for x in node.inputs), outputs)


def _model(form: Form, device: Device) -> Tensor:
    """What a tracer takes for an argument. It has no memory."""
    x = wrap(StagingRecorder().leaf(form, device))
    x._link = own_link(x, dense_form(form.shape, form.order))
    if form.dtype.is_floating_point:
        x._edge = LeafOrigin(x), 0
    return x
