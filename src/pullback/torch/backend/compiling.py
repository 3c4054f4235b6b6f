"""The back end's entry point: from Dynamo's graph to one that calls parts."""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import checkpoint

from pullback.backends import get_device
from pullback.errors import OptionError
from pullback.torch import private
from pullback.torch.backend import nodes
from pullback.torch.backend.constants import keep_host_constants
from pullback.torch.backend.invariants import hoist_fixed_channels
from pullback.torch.backend.nodes import name_of, storages_of, tensors_of
from pullback.torch.backend.parts import Part
from pullback.torch.backend.patterns import fuse_attention
from pullback.torch.backend.reporting import SUMMARIES, Summary
from pullback.torch.backend.scheduling import Schedule
from pullback.torch.execution import is_transformed

_CHANGE_METADATA = frozenset(
    "as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ "
    "transpose_ unsqueeze_".split()
)
"""Dynamo's examples would show a tensor only as it is after these."""
_DIFFERENTIATING = ("_nesting", "_dual_level", "backward", "grad", "inference_mode")


def compile_graph(module: GraphModule, example_inputs: object = (), **options: Any) -> Any:
    """What `torch.compile(backend="pullback")` calls for each graph."""
    if options:
        raise OptionError(f"the back end 'pullback' takes no mode and no options; got {options}")
    calls = [node for node in module.graph.nodes if nodes.is_call(node)]
    summary = Summary(0, collections.Counter(), collections.Counter(), collections.Counter())
    if reason := _objection(module.graph):
        summary.declined.update((name_of(node), reason) for node in calls)
        SUMMARIES.append(summary)
        return module.forward
    keep_host_constants(module)
    hoist_fixed_channels(module.graph)
    fuse_attention(module.graph)
    device = _main_device(module.graph)
    get_device(str(device))  # If the extra `cuda` is missing, this says so.
    schedule = Schedule(module.graph, device)
    assembly = _Assembly(module, schedule, device, summary)
    summary.taken.update(name_of(x) for x in schedule.steps if x not in schedule.views)
    summary.declined.update((name_of(x), reason) for x, reason in schedule.reasons.items())
    SUMMARIES.append(summary._replace(parts=assembly.parts))
    return GraphModule(module, assembly.graph).forward


def _objection(graph: Graph) -> str | None:
    """Why PyTorch must run the whole graph."""
    for node in graph.nodes:
        name = name_of(node) if nodes.is_call(node) else ""
        is_mode = name == "_set_grad_enabled"
        if name in _CHANGE_METADATA or (name.endswith(_DIFFERENTIATING) and not is_mode):
            return f"the graph calls {name}"
        for x in tensors_of(node):
            is_dense = x.layout is torch.strided and not x.is_nested
            if type(x) not in private.TRACING_TENSORS or not is_dense or is_transformed():
                return "the graph has a sparse, nested or transformed tensor, or a subclass"
    return None


def _main_device(graph: Graph) -> torch.device:
    devices = (x.device for node in graph.nodes for x in tensors_of(node))
    return next((x for x in devices if x.type == "cuda"), torch.device("cpu"))


class _Assembly:
    """Builds the graph that runs: PyTorch's stages as they were, and a call for each part."""

    def __init__(
        self, module: GraphModule, schedule: Schedule, device: torch.device, summary: Summary
    ) -> None:
        self.graph, self.parts = Graph(), 0
        self._module, self._schedule, self._device, self._summary = (
            module,
            schedule,
            device,
            summary,
        )
        self._copies: dict[Node, Node] = {}
        *listed, output = module.graph.nodes
        self._position = {node: at for at, node in enumerate(listed)}
        stages: list[list[Node]] = [[] for _ in range(max(schedule.stages.values(), default=0) + 2)]
        for node in listed:
            if node not in schedule.views:
                stages[schedule.stages[node]].append(node)
        for view in self._views_for([*(x for stage in stages[::2] for x in stage), output]):
            stages[schedule.stages[view] + schedule.stages[view] % 2].append(view)
        stages[1::2] = [[*stage, *self._views_for(stage)] for stage in stages[1::2]]
        stages = [sorted(stage, key=self._position.__getitem__) for stage in stages]
        inputs = [self._inputs_of(stage) for stage in (*stages, [output])]
        self._crossing = {x for each in inputs for x in each}
        for number, stage in enumerate(stages):
            if number % 2:
                self._add_part(number, stage, inputs[number])
            else:
                for node in stage:
                    self._add_node(node)
        self.graph.node_copy(output, self._copy_of)

    def _sources(self, node: Node) -> list[Node]:
        return [self._schedule.same.get(x, x) for x in node.all_input_nodes]

    def _views_for(self, readers: Iterable[Node]) -> set[Node]:
        found, pending = set[Node](), [*readers]
        while pending:
            new = self._schedule.views.intersection(self._sources(pending.pop())) - found
            found |= new
            pending += new
        return found

    def _inputs_of(self, stage: Sequence[Node]) -> list[Node]:
        members = set(stage)
        return [
            *dict.fromkeys(x for node in stage for x in self._sources(node) if x not in members)
        ]

    def _copy_of(self, node: Node) -> Node:
        return self._copies[self._schedule.same.get(node, node)]

    def _add_node(self, node: Node) -> None:
        if name_of(node) != "tag_activation_checkpoint":
            self._copies[node] = self.graph.node_copy(node, self._copy_of)
            return
        body, *given = node.args
        function = _checkpointed(self._module.get_submodule(body.target))
        self._copies[node] = self.graph.call_function(function, map_arg((*given,), self._copy_of))

    def _add_part(self, stage: int, members: list[Node], inputs: list[Node]) -> None:
        if not members:
            return
        outputs = [x for x in members if x in self._crossing and x not in self._schedule.views]
        part = Part(self._schedule, members, inputs, outputs, self._device, self._summary.refusals)
        given = tuple(self._kept_safe(x, self._copies[x], stage) for x in inputs)
        called = self.graph.call_function(_named_part(part), given)
        for at, node in enumerate(outputs):
            item = self.graph.call_function(operator.getitem, (called, at))
            self._copies[node] = self._kept_safe(node, item, stage)
        self.parts += 1

    def _kept_safe(self, node: Node, copy: Node, stage: int) -> Node:
        """A part may save what PyTorch would not, so it shares no memory that is written later."""
        is_written = any(self._schedule.last_writes.get(x, 0) > stage for x in storages_of(node))
        is_tensor = isinstance(private.example_of(node), torch.Tensor)
        return self.graph.call_method("clone", (copy,)) if is_written and is_tensor else copy


def _named_part(part: Part) -> Callable[..., Any]:
    def pullback_part(*given: Any) -> Any:  # FX calls only functions.
        return part.call(*given)

    return pullback_part


def _checkpointed(body: GraphModule) -> Callable[..., Any]:
    """Dynamo only tags a checkpoint, and leaves it to the back end to compute it twice."""
    compiled, options = compile_graph(body), private.checkpoint_options(body)

    def checkpointed(*given: Any) -> Any:
        return checkpoint(compiled, *given, use_reentrant=False, **options)

    return checkpointed
