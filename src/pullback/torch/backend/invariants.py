"""Convolving only once the channels that a recurrent layer is given in every step.

A convolutional GRU joins its state to a fixed context, and a convolution is a sum over channels.
So the context's share of that sum is found once, and its gradients once too.
"""

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from pullback.torch.backend import nodes
from pullback.torch.backend.nodes import Storage, storages_of
from pullback.torch.backend.scheduling import find_writes
from pullback.torch.private import example_of, set_example

_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv3d
_LEAST_STEPS = 3


def hoist_fixed_channels(graph: Graph) -> None:
    layers = collections.defaultdict[object, list[Node]](list)
    for node in graph.nodes:
        if node.target in _CONVOLUTIONS and node.args[6:] == (1,) and not node.kwargs:
            layers[node.target, str(node.args[1:])].append(node)
    loops = [steps for steps in layers.values() if len(steps) >= _LEAST_STEPS]
    if not loops or nodes.changes_mode(graph):
        return
    writes = {x: node for node, written in find_writes([*graph.nodes]).items() for x in written}
    joins = _Joins(graph, writes)
    for steps in loops:
        shared = set.intersection(*({*joins.parts(step.args[0])} for step in steps))
        if shared and _suits(steps, writes):
            joins.hoist(steps, *max(shared, key=lambda x: (_channels(x[0]), x[1], x[0])))
    for node in reversed([*graph.nodes]):
        if node.target is torch.cat and not node.users and "out" not in node.kwargs:
            graph.erase_node(node)


def _suits(steps: Sequence[Node], writes: dict[Storage, Node]) -> bool:
    """In a half type the two shares would each be rounded."""
    weight = example_of(steps[0].args[1])
    is_like = all((x.ndim, x.dtype) == (weight.ndim, weight.dtype) for x in map(example_of, steps))
    is_fixed = storages_of(*steps[0].all_input_nodes[1:]).isdisjoint(writes)
    return is_like and is_fixed and weight.dtype.itemsize >= 4 and type(weight.shape[1]) is int


def _channels(node: Node) -> Any:
    return example_of(node).shape[1]


class _Joins:
    """`writes` has the last node that writes to some memory."""

    def __init__(self, graph: Graph, writes: dict[Storage, Node]) -> None:
        self._graph, self._writes = graph, writes
        self._others: dict[tuple[Node, Node, int], Node] = {}

    def _is_settled(self, x: Node, reader: Node) -> bool:
        return all(self._writes[at] < reader for at in storages_of(x) if at in self._writes)

    def _joined(self, x: Node) -> Sequence[Node]:
        """What it joins along the channels, if all that stays as it is from then on."""
        axes = [*x.args[1:], *x.kwargs.values()]
        if x.target is not torch.cat or axes != [1] or not x.args or not self._is_settled(x, x):
            return ()
        like, parts = example_of(x), x.args[0]
        fits = isinstance(parts, tuple | list) and all(
            (example_of(y).ndim, example_of(y).dtype) == (like.ndim, like.dtype)
            and type(_channels(y)) is int
            and self._is_settled(y, x)
            for y in parts
        )
        return parts if fits and len(parts) > 1 else ()

    def parts(self, x: Node, start: int = 0) -> Iterator[tuple[Node, int]]:
        """Those at any depth, each with its first channel."""
        for part in self._joined(x):
            yield part, start
            yield from self.parts(part, start)
            start += _channels(part)

    def _without(self, x: Node, fixed: Node, start: int) -> Iterator[Node]:
        """The widest parts that make up all else."""
        for part in self._joined(x):
            if not 0 <= start < _channels(part):
                yield part
            elif part is not fixed:
                yield from self._without(part, fixed, start)
            start -= _channels(part)

    def hoist(self, steps: Sequence[Node], fixed: Node, start: int) -> None:
        convolve, (_, weight, bias, *options) = steps[0].target, steps[0].args
        sizes = [start, _channels(fixed), _channels(weight) - start - _channels(fixed)]
        with self._graph.inserting_before(steps[0]):
            split = self._add(torch.split, weight, sizes, 1)
            before, own, after = (self._add(operator.getitem, split, at) for at in range(3))
            share = self._add(convolve, fixed, own, bias, *options)
            weight = self._add(torch.cat, [before, after], 1)
        for step in steps:
            key = step.args[0], fixed, start
            with self._graph.inserting_after(step.args[0]):
                if key not in self._others:  # Several gates read one input.
                    self._others[key] = self._add(torch.cat, [*self._without(*key)], 1)
            with self._graph.inserting_before(step):
                rest = self._add(convolve, self._others[key], weight, None, *options)
            step.target, step.args = operator.add, (rest, share)

    def _add(self, function: Any, *arguments: Any) -> Node:
        node = self._graph.call_function(function, arguments)
        set_example(node, nodes.run(node, example_of))  # Fake tensors bring their own mode.
        return node
