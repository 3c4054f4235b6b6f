"""Plans an op together with a map before or after it. If its kernels refuse, the map runs apart."""

from collections.abc import Sequence

from pullback.graph import Op, Shape
from pullback.kernels.fusion.maps import result_order, run_map
from pullback.kernels.fusion.virtual import Recipe, touches, virtualise
from pullback.ops.fusion import Formula, Map, WithEpilogue, WithPrologue
from pullback.ops.sampling import GridSampleBackward, Sampling
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def plan_with_prologue(p: PlanBuilder, op: WithPrologue, *inputs: Operand) -> Sequence[Operand]:
    own, sources = op.split(inputs)
    virtual = p.empty(*op.map.output_types()[0], _reading_order(op, sources))
    own.insert(op.position, virtual)
    first = len(p.launches)
    results = p.outputs(op.core, *own)
    is_returned = any(x.slot == virtual.slot for x in results)
    if is_returned or not virtualise(p, first, virtual, Recipe.of(op.map, virtual, sources)):
        planned = p.launches[first:]
        del p.launches[first:]
        run_map(p, op.map, sources, [virtual])
        p.launches += planned
    return results


def _reading_order(op: WithPrologue, sources: Sequence[Operand]) -> Shape:
    """That of the sources. A grid from mixed ones has each component apart, in long rows."""
    order, shape = result_order(op.map, sources), op.map.shape
    core: Op = op.core.core if isinstance(op.core, WithPrologue) else op.core
    is_dout = isinstance(core, GridSampleBackward) and core is op.core and op.position == 0
    if not isinstance(core, Sampling) or core.coordinates == "displacement" or is_dout:
        return order
    if all(x.size == 1 or (x.shape == shape and x.is_dense(order)) for x in sources):
        return order
    return (0, len(shape) - 1, *range(1, len(shape) - 1))


def plan_with_epilogue(p: PlanBuilder, op: WithEpilogue, *inputs: Operand) -> list[Operand]:
    own, others = op.split(inputs)
    first, first_slot = len(p.launches), len(p.slots)
    results = p.outputs(op.core, *own)
    given = iter(others)
    sources = [next(given) if number is None else results[number] for number in op.feeds]
    kept = [results[number] for number in op.kept]

    def last_launch(x: Operand) -> int:
        users = (at for at in range(first, len(p.launches)) if touches(p.launches[at], x))
        return max(users, default=-1)

    # The map runs with the result that is written last, so any others must be whole by then.
    *earlier, virtual = sorted({results[n] for n in op.feeds if n is not None}, key=last_launch)
    outputs = [p.empty(op.map.shape, dtype, virtual.order) for dtype in op.map.dtypes]
    settled = max(map(last_launch, earlier), default=-1)
    if (
        virtual.slot >= first_slot
        and virtual.is_dense(virtual.order)
        and virtual.size == p.slots[virtual.slot].size
        and not any(touches(launch, virtual) for launch in p.launches[first : settled + 1])
    ):
        copies = [p.empty(x.shape, x.dtype, x.order) if x == virtual else x for x in kept]
        fused = _also_giving(op.map, sources.index(virtual)) if virtual in kept else op.map
        targets = outputs + [copy for copy in copies if copy not in kept]
        if virtualise(p, first, virtual, Recipe.of(fused, virtual, sources, targets)):
            return outputs + copies
    run_map(p, op.map, sources, outputs)
    return outputs + kept


def _also_giving(op: Map, argument: int) -> Map:
    formula = Formula(op.formula.steps, (*op.formula.results, argument))
    return Map(op.shape, formula, op.dtypes, op.constants, op.windows, op.placed)
