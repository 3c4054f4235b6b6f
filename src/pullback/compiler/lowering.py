"""From ops to planned launches, through the table of planners."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pullback.backends import Device, Layout
from pullback.backends.array import dense_strides
from pullback.backends.cache import LOADED_KERNELS
from pullback.backends.cores import usable_cores
from pullback.backends.interrupts import delays_interrupts, raise_if_interrupted
from pullback.compiler.joins import Joins
from pullback.compiler.program import (
    NO_STASH,
    CompiledProgram,
    Constant,
    Stash,
    compile_program,
    place,
)
from pullback.compiler.reuse import PlannedNode, allow_reuse
from pullback.graph import Graph, Leaf, Op, Shape, TensorId
from pullback.lang import Kernel
from pullback.ops.logic import Cast
from pullback.planning.builder import PlanBuilder, PlannedLaunch, Planners, find_planner
from pullback.planning.operand import Operand
from pullback.planning.repeats import Repeats, drop_repeated_launches


@functools.cache
def _planners() -> Planners:
    """Kernels are imported at the first op, which takes a fifth off `import pullback`."""
    from pullback.kernels.registry import PLANNERS

    return PLANNERS


def new_builder(device: Device) -> PlanBuilder:
    """A builder that can plan any op."""
    return PlanBuilder(device, _planners())


def has_planner(kind: type[Op]) -> bool:
    return find_planner(_planners(), kind) is not None


def compile_graph(
    graph: Graph,
    device: Device,
    layouts: Sequence[Layout],
    replaced: Mapping[int, int] | None = None,
    orders: Sequence[Shape | None] | None = None,
    stash: Stash = NO_STASH,
) -> CompiledProgram:
    """The program that runs `graph` on inputs of these layouts. `reuse` explains `replaced`.

    With `orders`, each result fills an allocation of its own, in that order of axes if it has one.
    Only then can any be in a `stash`.
    """
    given, constants = dict(zip((x.id for x in graph.inputs), layouts, strict=True)), []
    for x in (node.outputs[0] for node in graph.nodes):
        if x.id in graph.constants:
            given[x.id] = Layout.of(device, x.dtype, x.shape, dense_strides(x.shape), True)
            constants.append(Constant(given[x.id], graph.constants[x.id]))
    p = new_builder(device)
    values = {key: p.argument(layout) for key, layout in given.items()}
    nodes = _plan_nodes(p, graph, values)
    results = [values[out.id] for out in graph.outputs]
    if orders is not None:
        results = _apart(p, results, orders)
    reusable = allow_reuse(p, nodes, results, replaced) if replaced else {}
    drop_repeated_launches(p)
    compile_in_parallel(device, p.launches)
    return compile_program(place(p, results, reusable=reusable, stash=stash), constants)


def _apart(p: PlanBuilder, results: list[Operand], orders: Sequence[Shape | None]) -> list[Operand]:
    taken, found = set(range(p.given)), []
    for x, wanted in zip(results, orders, strict=True):
        order, whole = x.order if wanted is None else wanted, p.slots[x.slot]
        is_whole = (x.offset, x.size, x.dtype) == (0, whole.size, whole.dtype)
        if x.slot in taken or not (is_whole and x.is_dense(order)):
            packed = p.packed(x, order)
            x = p.apply(Cast(x.dtype), x) if packed.slot == x.slot else packed
        taken.add(x.slot)
        found.append(x.with_axes([*zip(x.shape, dense_strides(x.shape, order), strict=True)]))
    return found


def _plan_nodes(p: PlanBuilder, graph: Graph, values: dict[TensorId, Operand]) -> list[PlannedNode]:
    """Plans each node in turn, and adds its outputs to `values`."""
    nodes, plan, joins = [], Repeats(p).outputs, Joins(p, graph, values)
    for node in graph.nodes:
        if not isinstance(node.op, Leaf):
            first, inputs = len(p.launches), [values[x.id] for x in node.inputs]
            places = joins.places(node)
            outputs = (
                p.outputs(node.op, *inputs, places=places) if places else plan(node.op, inputs)
            )
            values.update(zip((out.id for out in node.outputs), outputs, strict=True))
            nodes.append(PlannedNode(node.op, inputs, outputs, range(first, len(p.launches))))
    return nodes


@functools.lru_cache(LOADED_KERNELS)
def _sightings(device: Device, kernel: Kernel) -> Iterator[int]:
    """Counts them, since waking a thread takes longer than finding a kernel that is loaded."""
    return itertools.count()


@delays_interrupts
def compile_in_parallel(device: Device, launches: Iterable[PlannedLaunch]) -> None:
    """This thread builds the kernels, which takes the GIL, while others compile them."""
    try:
        from concurrent.futures import ThreadPoolExecutor
    except RuntimeError:  # The main thread has ended. Binding compiles in any case.
        return
    pool, started = ThreadPoolExecutor(min(usable_cores(), 16)), []
    try:
        for launch in launches:
            raise_if_interrupted()
            if next(_sightings(device, kernel := launch.kernel)) == 0:
                with contextlib.suppress(RuntimeError):  # As above.
                    started.append(pool.submit(device.prepare, kernel))
        for future in started:
            raise_if_interrupted()
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, it waits only for those under way.
