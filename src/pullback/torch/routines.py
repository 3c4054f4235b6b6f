"""A function of pullback's tensors on inputs of fixed forms, and those that follow from it.

A first backward pass runs from values that the forward pass has saved: see `Split`. All else is a
new routine, which runs the function again from its inputs. So any transform can follow any other.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pullback import func
from pullback.autodiff import forward, reverse
from pullback.autodiff.decomposition import decompose
from pullback.backends import Device
from pullback.compiler import store
from pullback.compiler.keys import graph_key, program_key
from pullback.compiler.lowering import compile_graph
from pullback.compiler.passes.costs import bytes_of, size_of
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.program import NO_STASH, Stash
from pullback.dtypes import float16
from pullback.functional.creation import zeros
from pullback.functional.shaping import stack
from pullback.graph import Graph, Leaf, Shape, TensorIr, Typed
from pullback.ops.creation import Random
from pullback.ops.rules import Needs
from pullback.tensors.core import Tensor
from pullback.torch.execution import Description, Launcher, device_for
from pullback.torch.saving import choose_saved, first_equals, largest_stored, put_off
from pullback.torch.staging import Form, Function, Trace
from pullback.tracing.callable_graph import on_device

_LAYOUTS_KEPT = 16
_T = TypeVar("_T")


def spread(values: Sequence[_T], present: Needs) -> list[_T | None]:
    """The reverse of `itertools.compress`."""
    given = iter(values)
    return [next(given) if is_there else None for is_there in present]


def _row_major(x: Typed) -> Form:
    return Form(x.shape, x.dtype, (*range(len(x.shape)),))


def _remembered(method: Callable[..., _T]) -> Callable[..., _T]:
    """`functools.cache` for a method, which lets go with the object."""

    @functools.wraps(method)
    def remembering(self: Any, *arguments: Any) -> _T:
        try:
            found: _T = self.known[method, arguments]
        except KeyError:
            found = self.known.setdefault((method, arguments), method(self, *arguments))
        return found

    return remembering


class Routine:
    """`fn` takes tensors and gives a list, in which None is a derivative that is zero.

    A result has the order of axes in `orders`, where None leaves it to the compiler; and by default
    the one that PyTorch would give it. With `graph`, that stands for a trace of `fn`.
    """

    is_stale: Callable[[], bool] | None = None
    """For a forward pass, whether Python state that the function read has changed since."""

    def __init__(
        self,
        name: str,
        fn: Function,
        forms: Sequence[Form],
        device: Device,
        orders: Sequence[Shape | None] | None = None,
        graph: Graph | None = None,
    ) -> None:
        self.name, self.fn, self.forms, self.device = name, fn, forms, device
        self.known: dict[object, Any] = {}
        self.present = (True,) * len(graph.outputs) if graph else self.trace.present
        self.outputs = graph.outputs if graph else self.trace.outputs
        wanted = self.trace.orders if orders is None else itertools.compress(orders, self.present)
        self.orders: list[Shape | None] = [*wanted]
        self._graph = graph
        self.launcher = functools.lru_cache(_LAYOUTS_KEPT)(self._launcher)
        """For inputs of the descriptions that it is given."""

    @functools.cached_property
    def trace(self) -> Trace:
        return Trace(self.fn, self.forms, self.device)

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = self.trace.graph(self.trace.inputs, self.outputs, checks=True)
        return self._graph

    @functools.cached_property
    def optimised(self) -> Graph:
        return optimise(decompose(self.graph, self.device), self.device.target)

    def _launcher(self, *given: Description, stash: Stash = NO_STASH) -> Launcher:
        device = device_for(given[0].device)
        layouts, key = [x.layout(device) for x in given], graph_key(self.graph, {})
        program = store.fetch(
            program_key(key and f"{key} {self.orders} {stash}", device, layouts),
            device,
            lambda: compile_graph(self.optimised, device, layouts, None, self.orders, stash),
        )
        return Launcher(program)

    def _derived(self, fn: Function, forms: Sequence[Form], orders: Any = None) -> "Routine":
        return Routine(self.name, fn, forms, self.device, orders)

    def of_graph(self, graph: Graph, orders: Sequence[Shape | None]) -> "Routine":
        forms, fn = [*map(_row_major, graph.inputs)], on_device(graph, self.device.name)
        return Routine(self.name, fn, forms, self.device, orders, graph)

    def as_graph(self, graph: Graph, orders: Sequence[Shape | None]) -> "Routine":
        """`of_graph` for one that runs in this routine's place."""
        routine = self.of_graph(graph, orders)
        routine.is_stale = self.is_stale
        return routine

    def _results(self, *inputs: Tensor) -> list[Tensor]:
        return [x for x in self.fn(*inputs) if x is not None]

    @_remembered
    def foreseeable(self) -> "Routine":
        """The same, with strides that are known before it is compiled."""
        if None not in self.orders:
            return self
        pairs = zip(self.orders, self.outputs, strict=True)
        return self.as_graph(self.graph, [order or _row_major(x).order for order, x in pairs])

    @_remembered
    def depends(self, needs: Needs) -> Needs:
        return self.trace.depends(needs)

    @_remembered
    def split(self, needs: Needs) -> "Split":
        return Split(self, needs)

    @_remembered
    def vjp(self, needs: Needs, kept: Needs, present: Needs) -> "Routine":
        """From the `kept` inputs and then the `present` gradients, to the inputs' gradients."""
        count, device = sum(kept), self.device.name

        def pull_back(*given: Tensor) -> Sequence[Tensor | None]:
            inputs = [
                zeros(form.shape, dtype=form.dtype, device=device) if x is None else x
                for x, form in zip(spread(given, kept), self.forms, strict=True)
            ]
            return reverse.vjp_of(self._results, inputs, spread(given[count:], present), needs)

        seeds = map(_row_major, itertools.compress(self.outputs, present))
        forms = [*itertools.compress(self.forms, kept), *seeds]
        return self._derived(pull_back, forms, [form.order for form in self.forms])

    @_remembered
    def jvp(self, present: Needs) -> "Routine":
        """From the inputs and then the `present` tangents, to the outputs' tangents."""
        count = len(self.forms)

        def push(*given: Tensor) -> Sequence[Tensor | None]:
            tangents = spread(given[count:], present)
            outputs, tangent_of = forward.push_forward(self._results, given[:count], tangents)
            return [*map(tangent_of, outputs)]

        forms = [*self.forms, *itertools.compress(self.forms, present)]
        return self._derived(push, forms, self.orders)

    @_remembered
    def vmap(self, mapped: Needs, count: int) -> "Routine":
        """The `mapped` inputs, and all outputs, have a first axis of `count`."""

        def each(*given: Tensor) -> Sequence[Tensor | None]:
            pairs = [*zip(given, mapped, strict=True)]
            rows = [[x[at] if has else x for x, has in pairs] for at in range(count)]
            return [*map(stack, zip(*itertools.starmap(self._results, rows), strict=True))]

        # An example's random numbers must be those that its own seed gives in every other pass.
        draws = any(isinstance(node.op, Random) for node in self.trace.forward.nodes)
        axes = tuple(0 if has else None for has in mapped)
        fn = each if draws else func.vmap(self._results, axes)
        forms = [
            Form((count, *x.shape), x.dtype, (0, *(at + 1 for at in x.order))) if has else x
            for x, has in zip(self.forms, mapped, strict=True)
        ]
        return self._derived(fn, forms)


class Split:
    """A routine as a forward pass that also gives some values to save, and the backward pass.

    The backward pass reads the `extra` last results of `forward`, the `kept` inputs, and the
    outputs that `stored` names.
    """

    def __init__(self, routine: Routine, needs: Needs) -> None:
        self._routine, self._needs, trace = routine, needs, routine.trace
        self.known: dict[object, Any] = {}
        self._depends = routine.depends(needs)
        self._whole = seeds, grads = trace.pull_back(needs, self._depends)
        joint = trace.graph([*trace.inputs, *seeds], [*filter(None, grads)], checks=False)
        self.kept = _read_inputs(joint)[: len(needs)]
        saved = choose_saved(trace.forward, trace.backward_nodes(grads))
        self.stored = [trace.outputs.index(x) for x in saved if x in trace.outputs]
        self._same = first_equals(trace.forward, [x for x in saved if x not in trace.outputs])
        extra = [*dict.fromkeys(self._same.values())]
        self._is_early = self._suits_early_gradients(saved, grads)
        if self._is_early:
            self._whole = _, grads = trace.pull_back(needs, self._depends, from_ones=True)
            extra, self.stored = [*filter(None, grads)], []
        stored = map(trace.outputs.__getitem__, self.stored)
        self._saved = [*extra, *itertools.compress(trace.inputs, self.kept), *stored]
        self.forward, self.extra = routine, len(extra)
        self.stash = Stash(results=len(extra), room=largest_stored(trace.forward))
        if extra:
            graph = trace.graph(trace.inputs, [*trace.outputs, *extra], checks=True)
            self.forward = routine.as_graph(graph, [*routine.orders, *[None] * len(extra)])

    def _suits_early_gradients(self, saved: list[TensorIr], grads: list[TensorIr | None]) -> bool:
        """A loss's gradients can be found with its value, in one program, and only scaled later.

        That is done if they are smaller than what would be saved. In float16 they could underflow,
        since they would lack the factor of a gradient scaler.
        """
        trace = self._routine.trace
        roots = [*itertools.compress(trace.outputs, self._depends)]
        return (
            sum(map(size_of, roots)) == len(roots) == 1
            and sum(map(bytes_of, filter(None, grads))) < sum(map(bytes_of, saved))
            and trace.has_linear_rules
            and not any(x.dtype is float16 for node in trace.forward.nodes for x in node.outputs)
        )

    @_remembered
    def backward(self, present: Needs) -> tuple[Routine, Needs]:
        """From the saved tensors and the `present` gradients; and the inputs that get one."""
        routine, trace = self._routine, self._routine.trace
        is_usual = present == self._depends
        seeds, grads = self._whole if is_usual else trace.pull_back(self._needs, present)
        found = tuple(grad is not None for grad in grads)
        orders = [form.order for form in itertools.compress(routine.forms, found)]
        if not self._is_early:
            ends = [*self._saved, *seeds], [*filter(None, grads)]
            graph = trace.graph(*ends, checks=False, same=self._same)
            return routine.of_graph(put_off(graph, trace.forward), orders), found

        def scale(*given: Tensor) -> list[Tensor]:
            return [x * given[-1].reshape(()) for x in given[: self.extra]]

        forms = [*map(_row_major, (*self._saved, *seeds))]
        return Routine(routine.name, scale, forms, routine.device, orders), found


def _read_inputs(graph: Graph) -> Needs:
    read = {x for node in graph.nodes if not isinstance(node.op, Leaf) for x in node.inputs}
    return tuple(x in read or x in graph.outputs for x in graph.inputs)
