"""A run of nodes as one wrapped function."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

import pullback as pb
from pullback.autodiff.trees import leaves
from pullback.errors import DomainError, IndexingError, OutOfMemoryError, PullbackError
from pullback.torch import private
from pullback.torch.backend import nodes
from pullback.torch.backend.scheduling import Schedule
from pullback.torch.backend.trials import order_of
from pullback.torch.wrapping import Traces


class Part:
    """It is traced for each set of sizes. If pullback refuses one, PyTorch runs the nodes instead.

    `inputs` and `outputs` are nodes of Dynamo's graph, and `members` include the views it reads.
    """

    def __init__(
        self,
        schedule: Schedule,
        members: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        device: torch.device,
        refusals: collections.Counter[str],
    ) -> None:
        self._members, self._inputs, self._outputs = members, inputs, outputs
        self._same, self._refusals, self._device = schedule.same, refusals, device
        self._steps = {x: schedule.steps[x].run for x in members if x in schedule.steps}
        updated = dict.fromkeys(x for node in members for x in nodes.statistics_of(node))
        self._updated = [inputs.index(x) for x in updated]
        tensors = [(at, x) for at, node in enumerate(inputs) for x in nodes.tensors_of(node)]
        self._on_host = [at for at, x in tensors if x.device != device]
        orders = [order_of(x) for node in (*outputs, *updated) for x in nodes.tensors_of(node)]
        self._traces = Traces(self._run, "torch.compile", orders) if tensors else None
        self._refused: dict[object, str] = {}
        self._in_pytorch: Callable[..., Any] | None = None

    def call(self, *given: Any) -> Any:
        if self._traces is None:  # It only makes constants.
            return self._run_in_pytorch(given)
        if not (self._refused and _sizes(given) in self._refused):
            try:
                return self._run_compiled(self._traces, [*given])
            except (DomainError, IndexingError, OutOfMemoryError):
                raise
            except PullbackError as error:
                self._refused[_sizes(given)] = str(error).split("; got")[0]
        self._refusals[self._refused[_sizes(given)]] += 1
        return self._run_in_pytorch(given)

    def _run_compiled(self, traces: Traces, given: list[Any]) -> Any:
        for at in self._on_host:
            given[at] = given[at].to(self._device, non_blocking=True)
        outputs, statistics = traces.call(given, {})
        if statistics:
            with torch.no_grad():
                private.copy_each([given[at] for at in self._updated], statistics)
        return outputs

    def _run(self, *given: Any) -> tuple[list[Any], list[pb.Tensor]]:
        values = dict(zip(self._inputs, given, strict=True))
        updated = [self._inputs[at] for at in self._updated]
        values.update((x, values[x].detach().clone()) for x in updated)

        def look_up(node: Node) -> Any:
            return values[self._same.get(node, node)]

        for node in self._members:
            step = self._steps.get(node)
            values[node] = step(look_up) if step else nodes.run(node, look_up)
        return [*map(look_up, self._outputs)], [*map(look_up, updated)]

    def _run_in_pytorch(self, given: Sequence[Any]) -> Any:
        if self._in_pytorch is None:
            graph = Graph()
            copies = {x: graph.placeholder(x.name) for x in self._inputs}
            for node in self._members:
                copies[node] = graph.node_copy(node, lambda x: copies[self._same.get(x, x)])
            graph.output([copies[x] for x in self._outputs])
            self._in_pytorch = GraphModule({}, graph).forward
        return self._in_pytorch(*given)


def _sizes(given: Sequence[Any]) -> object:
    return tuple(x.shape if isinstance(x, Tensor) else x for x in leaves(given))
