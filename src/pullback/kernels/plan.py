"""A plan that is ready to run: its kernels compiled and its launches bound."""

from collections.abc import Callable, Sequence

from pullback.backends import Array, Binding, Device, Launch, Layout
from pullback.graph import Op
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder, PlannedLaunch


def bind(
    device: Device, launch: PlannedLaunch, places: Callable[[int], Binding] | None = None
) -> Launch:
    """Compiles a launch. `places` says where each slot lies, if not in an array of its own."""
    bindings = []
    for operand in launch.values.operands:
        slot, start = places(operand.slot) if places else (operand.slot, 0)
        bindings.append(Binding(slot, start + operand.offset * operand.dtype.itemsize))
    return device.bind(launch.kernel, launch.groups, launch.values.numbers, bindings)


class Plan:
    """Runs one op on arrays of fixed layouts, with results and workspace from the device's pool."""

    def __init__(self, device: Device, op: Op, layouts: Sequence[Layout]) -> None:
        p = PlanBuilder(device)
        results = p.outputs(op, *map(p.argument, layouts))
        self._launches = [bind(device, launch) for launch in p.launches]
        self._results: list[tuple[int, Layout | None, int]] = []
        # A launch uses only an array's address, so an allocation can be born as its result.
        born_as: dict[int, Operand] = {}
        for result in results:
            if result.slot >= p.given and result.offset == 0 and result.slot not in born_as:
                born_as[result.slot] = result
                self._results.append((result.slot, None, 0))
            else:
                offset_bytes = result.offset * result.dtype.itemsize
                self._results.append((result.slot, _layout(device, result), offset_bytes))
        self._allocators = [
            device.memory.source(_layout(device, born_as.get(x.slot, x)), x.size * x.dtype.itemsize)
            for x in p.slots[p.given :]
        ]

    def run(self, inputs: list[Array]) -> list[Array]:
        """Each result is a new `Array`, even one that views an input."""
        arrays = inputs.copy()
        for allocate in self._allocators:
            arrays.append(allocate())
        for launch in self._launches:
            launch(arrays, 0)
        return [
            arrays[slot] if layout is None else arrays[slot].view(layout, offset_bytes)
            for slot, layout, offset_bytes in self._results
        ]


def _layout(device: Device, x: Operand) -> Layout:
    return Layout.of(device, x.dtype, x.shape, x.strides, x.aligned)
