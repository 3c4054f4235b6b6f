"""One trace of a jitted function: when it applies, its graph, and what it writes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback.autodiff import dispatch
from pullback.autodiff.mode import mode
from pullback.autodiff.trees import map_leaves
from pullback.backends import Array, Layout, get_device
from pullback.compiled.derivatives import Pullback
from pullback.compiled.profiling import Profile
from pullback.compiled.recording import decompose
from pullback.compiled.script import Log
from pullback.compiled.tracing import UNREAD, GradOf, Source, Tracer
from pullback.compiler import Executable, optimise, prune
from pullback.compiler.costs import bytes_of
from pullback.compiler.simplifying import FOLDED_BYTES
from pullback.dtypes import DType
from pullback.errors import AutodiffError, DTypeError
from pullback.graph import Graph, TensorIr
from pullback.tensors import host
from pullback.tensors.core import Tensor

_LAYOUTS_KEPT = 16
_PLAIN_RESULTS = (bool, int, float, complex, str, bytes, DType)


class _Output:
    """Where a tensor stood in the function's result."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Write(NamedTuple):
    source: int
    output: int | None


def number_outputs(tracer: Tracer, returned: object) -> tuple[Any, list[Tensor]]:
    """The shape of a result, and its tensors."""
    tensors: list[Tensor] = []

    def number(x: object) -> object:
        if isinstance(x, Tensor):
            tensors.append(tracer.stand_in(x))
            return _Output(len(tensors) - 1)
        if not isinstance(x, _PLAIN_RESULTS):
            raise DTypeError(
                "jit: the function must return tensors and plain values, in tuples, lists or "
                f"dicts if several; got {type(x).__name__}"
            )
        return x

    return map_leaves(number, returned), tensors


class Variant:
    def __init__(
        self,
        tracer: Tracer,
        argument_count: int,
        result: Any,
        outputs: Sequence[Tensor],
        jit: Callable[..., Any],
    ) -> None:
        self.script, self._result = tracer.script, result
        sources = tracer.sources
        self._kinds = [source.kind for source in sources]
        self._derived = [(at, x.derived) for at, x in enumerate(sources) if x.derived is not None]
        self._without_grad = [at for at, source in enumerate(sources) if source.grad is None]
        self._reads_grad = {at for at, source in enumerate(sources) if source.grad is not UNREAD}
        self._outside: list[Any] = [source.captured and source.captured() for source in sources]
        self._captured = {id(x): at for at, x in enumerate(self._outside) if x is not None}
        self._pinned = [at if sources[at].captured else None for at in range(argument_count)]
        is_constant = {
            at
            for at, source in enumerate(sources[argument_count:], argument_count)
            if source.held is not None and self._outside[at] is None
        }
        for at in is_constant:
            self._outside[at] = dispatch.wrap(sources[at].held)  # type: ignore[arg-type]
            self._kinds[at] = self._kinds[at]._replace(requires_grad=False)
        live = {at: source for at, source in enumerate(sources) if at not in is_constant}

        self._tracked = [at for at, source in live.items() if source.edge]
        self.pullback = Pullback([live[at].edge for at in self._tracked], outputs, jit)  # type: ignore[misc]
        arrays = [x._array for x in outputs] + self.pullback.saved
        self._returned = len(arrays)
        self._find_writes(live, arrays)
        self._build_graph(tracer, arrays, is_constant)
        self._executable = functools.lru_cache(_LAYOUTS_KEPT)(
            functools.partial(_compile, self.graph, self._device.name)
        )

    def _find_writes(self, sources: dict[int, Source], arrays: list[Array]) -> None:
        """Notes how the stand-ins changed, and adds their new values to `arrays`."""

        def write(at: int, x: Tensor | None) -> _Write:
            if x is not None:
                arrays.append(x._array)
            return _Write(at, None if x is None else len(arrays) - 1)

        self._assigned, self._grads, self._toggled = [], [], []
        for at, source in sources.items():
            x = source.stand_in
            if x._array is not source.array:
                self._assigned.append(write(at, x))
            if x._grad is not UNREAD and x._grad is not source.grad:
                self._grads.append(write(at, x._grad))
            if (x._edge is None) != (source.edge is None):
                self._toggled.append(at)
        self._changed = [at for at, output in self._assigned + self._grads if output is not None]

    def _build_graph(self, tracer: Tracer, arrays: list[Array], is_constant: set[int]) -> None:
        vectors = tracer.define_numbers()
        outputs = tuple(map(tracer.value, arrays))
        nodes = prune(Graph(tuple(tracer.nodes), (), outputs)).nodes
        used = {out.id for node in nodes for out in node.outputs}
        devices = dict.fromkeys(tracer.devices[key] for key in sorted(used))
        if len(devices) > 1:
            names = " and ".join(map(str, devices))
            raise AutodiffError(f"jit: a function runs on one device; this one uses {names}")
        self._device = next(iter(devices), get_device("cpu"))
        inputs: list[TensorIr] = []
        self._read, constants = [], {}
        for at, source in enumerate(tracer.sources):
            if (leaf := tracer.value(source.array)).id not in used:
                continue
            # A large constant stays where it is on the device, as one more input.
            if at in is_constant and bytes_of(leaf) <= FOLDED_BYTES:
                constants[leaf.id] = host.download(self._outside[at]._array).tobytes()
            else:
                inputs.append(leaf)
                self._read.append(at)
        vectors = {vector: numbers for vector, numbers in vectors.items() if vector.id in used}
        self._numbers = list(vectors.values())
        graph = Graph(nodes, (*inputs, *vectors), outputs, constants, tuple(range(len(outputs))))
        self.graph = optimise(decompose(graph, self._device), self._device.target)

    def bind(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """Every tensor that this trace takes from outside; None if it does not apply to them."""
        if [self._captured.get(id(x)) for x in arguments] != self._pinned:
            return None
        tensors = [*arguments, *self._outside[len(arguments) :]]
        for at, derived in self._derived:
            origin = tensors[derived.source]
            if not isinstance(derived, GradOf):
                tensors[at] = origin.detach().to(derived.device)
            elif (grad := origin._grad) is not None:
                tensors[at] = grad
            else:
                return None
        for x, (shape, dtype, device, requires_grad) in zip(tensors, self._kinds, strict=True):
            layout = x._array.layout
            if layout.shape != shape or layout.dtype is not dtype or layout.device is not device:
                return None
            if (x._edge is not None) != requires_grad:
                return None
        return None if any(tensors[at]._grad is not None for at in self._without_grad) else tensors

    def run(self, tensors: Sequence[Tensor], log: Log) -> Any:
        if not all(tensors[at].is_leaf for at in self._changed):
            raise AutodiffError(
                "jit: the function calls backward through, or assigns to, a tensor that has a "
                "history from outside. Compute that tensor inside the function, or detach it"
            )
        inputs = [tensors[at]._array for at in self._read]
        inputs += [numbers.upload(log) for numbers in self._numbers]
        for at, _ in self._grads:  # As after zero_grad, their memory can serve again.
            tensors[at]._grad = tensors[at]._grad if at in self._reads_grad else None
        watch = mode.executor.watch if isinstance(mode.executor, Profile) else None
        arrays = self._executable(*[array.layout for array in inputs]).run(inputs, watch)
        returned = arrays[: self._returned]
        if self.pullback:
            outputs = self.pullback.attach([tensors[at] for at in self._tracked], returned)
        else:
            outputs = list(map(dispatch.wrap, returned))
        self._write_back(tensors, arrays)
        return map_leaves(lambda x: outputs[x.number] if type(x) is _Output else x, self._result)

    def _write_back(self, tensors: Sequence[Tensor], arrays: list[Any]) -> None:
        """Ctrl-C lands between lines of Python, so one built-in call rebinds every tensor."""
        writes = [(tensors[at], "_array", arrays[output]) for at, output in self._assigned]  # type: ignore[index]
        for at, output in self._grads:
            grad = None if output is None else dispatch.wrap(arrays[output])
            writes.append((tensors[at], "_grad", grad))
        list(itertools.starmap(setattr, writes))
        for at in self._toggled:
            tensors[at].requires_grad_(tensors[at]._edge is None)


def _compile(graph: Graph, device: str, *layouts: Layout) -> Executable:
    return Executable(graph, get_device(device), layouts)
