"""A graph that can be called, saved and loaded."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.recorder import run_node
from pullback.autodiff.trees import map_leaves
from pullback.autodiff.views import copy_of
from pullback.backends import Array, get_device
from pullback.compiler.passes.lifetimes import last_uses, prune
from pullback.dtypes import to_numpy
from pullback.errors import DTypeError
from pullback.graph import Graph, Leaf, Node, TensorId
from pullback.graph.file import read_graph, write_graph
from pullback.ops import OPS
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap


@dataclass(frozen=True)
class CallableGraph(Graph):
    """A graph on a device. Calling it applies its nodes in turn, so it can be differentiated."""

    device: str = field(default="cpu", compare=False)
    """Where its constants are, and where its inputs must be."""

    def __call__(self, *inputs: Tensor) -> Any:
        """The outputs, nested as `result` says, for inputs of the traced shapes and dtypes."""
        self._check(inputs)
        values = {key: wrap(array) for key, array in self._arrays.items()}
        values.update((leaf.id, x) for leaf, x in zip(self.inputs, inputs, strict=True))
        device = get_device(self.device)
        for node, dying in self._steps:
            values.update(run_node(node, [values[x.id] for x in node.inputs], device))
            for key in dying:
                del values[key]
        # An output may be an input, or another output, but a write to it is its own.
        return map_leaves(lambda number: copy_of(values[self.outputs[number].id]), self.result)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph and its constants. An existing file is replaced whole or not at all."""
        write_graph(self, path, OPS)

    def __repr__(self) -> str:
        return str(self)

    @functools.cached_property
    def _steps(self) -> list[tuple[Node, set[TensorId]]]:
        needed = prune(self)
        steps = zip(needed.nodes, last_uses(needed), strict=True)
        return [(node, dying) for node, dying in steps if not isinstance(node.op, Leaf)]

    @functools.cached_property
    def _arrays(self) -> dict[TensorId, Array]:
        arrays = {}
        for out in (node.outputs[0] for node in self.nodes):
            if out.id in self.constants:
                data = np.frombuffer(self.constants[out.id], to_numpy(out.dtype)).reshape(out.shape)
                arrays[out.id] = host.upload(data, get_device(self.device))
        return arrays

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != len(self.inputs):
            raise DTypeError(f"this program takes {len(self.inputs)} inputs; got {len(inputs)}")
        for position, (x, leaf) in enumerate(zip(inputs, self.inputs, strict=True)):
            expected = leaf.shape, leaf.dtype, self.device
            dispatch.check_type(f"input {position} of this program", x, expected)


def on_device(graph: Graph, device: str) -> CallableGraph:
    name = get_device(device).name
    return CallableGraph(
        graph.nodes, graph.inputs, graph.outputs, graph.constants, graph.result, name
    )


def load_graph(path: str | os.PathLike[str], device: str = "cpu") -> CallableGraph:
    """Reads what `program.save` wrote. It checks the file, and executes nothing from it."""
    return on_device(read_graph(path, OPS), device)
