"""The key of a stored program: a hash of all that the passes, planners and compilers can see.

Where that cannot be named for certain there is no key, and the program is not stored.
"""

import dataclasses
import functools
import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite
import msgspec
import numpy as np

from pullback.backends import Device, Layout
from pullback.backends.cache import key_of
from pullback.compiler.source import source_hash
from pullback.dtypes import DType
from pullback.graph import Graph, Op

_PLAIN = frozenset([type(None), bool, int, float, str, bytes, DType])


def graph_key(graph: Graph, replaced: Mapping[int, int]) -> str | None:
    """Of its ops, how they are joined, its constants, and which results replace which inputs."""
    try:
        nodes = [
            (
                _describe(node.op),
                [int(x.id) for x in node.inputs],
                [(int(x.id), x.shape, x.dtype) for x in node.outputs],
            )
            for node in graph.nodes
        ]
        ends = [[int(x.id) for x in values] for values in (graph.inputs, graph.outputs)]
        constants = [(int(key), data) for key, data in graph.constants.items()]
        return key_of(msgspec.msgpack.encode((nodes, ends, constants, replaced)))
    except (TypeError, OverflowError):
        return None


def _describe(value: Any) -> object:
    """An op or an option as plain data. Encoding it directly would lose the classes of ops."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Op):
        return {_own_name(type(value)): _describe(msgspec.structs.astuple(value))}
    if isinstance(value, tuple):
        return [x if type(x) in _PLAIN else _describe(x) for x in value]
    raise TypeError(f"{type(value)} is not plain data")


@functools.lru_cache(1024)
def _own_name(kind: type[Op]) -> str:
    module = sys.modules.get(kind.__module__)
    if not kind.__module__.startswith("pullback.") or getattr(module, kind.__name__, 0) is not kind:
        raise TypeError(f"the hash of our source does not cover {kind}")
    return f"{kind.__module__}.{kind.__name__}"


def program_key(graph: str | None, device: Device, layouts: Sequence[Layout]) -> str | None:
    """Of the graph with this key, compiled for `device` and inputs of these layouts."""
    if graph is None or (source := source_hash()) is None:
        return None
    model = device.compiler, dataclasses.astuple(device.target), device.dtypes
    inputs = [(x.dtype, x.shape, x.strides, x.aligned) for x in layouts]
    return key_of(msgspec.msgpack.encode((source, _host(), model, graph, inputs)))


@functools.cache
def _host() -> object:
    """A GPU's constants too are folded on the CPU. This names it without loading LLVM."""
    versions = sys.version, np.__version__, llvmlite.__version__, platform.libc_ver()
    return versions, platform.machine(), np.show_config("dicts").get("SIMD Extensions")
