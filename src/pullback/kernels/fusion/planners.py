"""Plans an op together with a map before or after it. If its kernels refuse, the map runs apart."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from pullback.graph import Shape
from pullback.kernels.fusion.maps import result_order, run_map
from pullback.kernels.fusion.virtual import Recipe, touches, virtualise
from pullback.ops.fusion import Formula, Map, Samples, WithEpilogue, WithPrologue
from pullback.ops.sampling import GridSampleBackward, Sampling
from pullback.planning.builder import Places, PlanBuilder, nowhere
from pullback.planning.operand import Operand


def plan_with_prologue(p: PlanBuilder, op: WithPrologue, *inputs: Operand) -> Sequence[Operand]:
    own, sources = op.split(inputs)
    virtual = p.empty(*op.map.output_types()[0], _reading_order(op, sources))
    own.insert(op.position, virtual)
    first = len(p.launches)
    results = p.outputs(op.core, *own)
    is_returned = any(x.slot == virtual.slot for x in results)
    if is_returned or not virtualise(p, first, [virtual], Recipe.of(p, op.map, [virtual], sources)):
        planned = p.launches[first:]
        del p.launches[first:]
        run_map(p, op.map, sources, [virtual])
        p.launches += planned
    return results


def _reading_order(op: WithPrologue, sources: Sequence[Operand]) -> Shape:
    """That of the sources. A grid from mixed ones has each component apart, in long rows."""
    order, shape = result_order(op.map, sources), op.map.shape
    core, position = op.core, op.position
    while isinstance(core, WithPrologue):
        position += position >= core.position
        core = core.core
    core = core.members[position // 2] if isinstance(core, Samples) else core
    is_dout = isinstance(core, GridSampleBackward) and position == 0
    if not isinstance(core, Sampling) or core.coordinates == "displacement" or is_dout:
        return order
    if all(x.size == 1 or (x.shape == shape and x.is_dense(order)) for x in sources):
        return order
    return (0, len(shape) - 1, *range(1, len(shape) - 1))


def plan_with_epilogue(
    p: PlanBuilder, op: WithEpilogue, *inputs: Operand, places: Places = nowhere
) -> list[Operand]:
    own, others = op.split(inputs)
    first, first_slot = len(p.launches), len(p.slots)
    results = p.outputs(op.core, *own)
    given = iter(others)
    sources = [next(given) if number is None else results[number] for number in op.feeds]
    kept = [results[number] for number in op.kept]

    def users(x: Operand) -> list[int]:
        return [at for at in reversed(range(first, len(p.launches))) if touches(p.launches[at], x)]

    # The map runs with the results that are written last, so any others must be whole by then.
    fed = sorted(dict.fromkeys(results[n] for n in op.feeds if n is not None), key=users)
    last = fed[-1]
    virtual = [x for x in fed if users(x) == users(last)]
    settled = max((at for x in fed if x not in virtual for at in users(x)), default=-1)
    outputs = [
        _if_quick(p, places(number, last.order)) or p.empty(*x, last.order)
        for number, x in enumerate(op.map.output_types())
    ]
    if all(at > settled for at in users(last)) and all(
        x.slot >= first_slot and x.is_dense(last.order) and x.size == p.slots[x.slot].size
        for x in virtual
    ):
        copies = {x: p.empty(x.shape, x.dtype, x.order) for x in kept if x in virtual}
        fused = _also_giving(op.map, map(sources.index, copies))
        recipe = Recipe.of(p, fused, virtual, sources, [*outputs, *copies.values()])
        if virtualise(p, first, virtual, recipe):
            return outputs + [copies.get(x, x) for x in kept]
    run_map(p, op.map, sources, outputs)
    return outputs + kept


def _if_quick(p: PlanBuilder, place: Operand | None) -> Operand | None:
    """A CPU's vectors might cross a gap, so it would have to store each lane on its own."""
    return place if place and (p.target.is_gpu or place.is_dense(place.order)) else None


def _also_giving(op: Map, arguments: Iterable[int]) -> Map:
    return replace(op, formula=Formula(op.formula.steps, (*op.formula.results, *arguments)))
