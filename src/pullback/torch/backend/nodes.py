"""What a node of Dynamo's graph is, and what its example tells of memory."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pullback.autodiff.trees import leaves
from pullback.torch.private import example_of

Storage = int
"""Stands for some memory. It is valid while the graph's examples are alive."""

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name}")
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()
} | {operator.setitem}
_USES_BATCH = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


def is_call(node: Node) -> bool:
    return node.op.startswith("call_")  # type: ignore[no-any-return]


def run(node: Node, look_up: Callable[[Node], Any]) -> Any:
    """Makes its call as it stands."""
    args, kwargs = map_arg((node.args, node.kwargs), look_up)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def name_of(node: Node) -> str:
    """That of its function, method or attribute."""
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target))


def changes_mode(graph: Graph) -> bool:
    """Whether a node that moved might meet another state of autocast or of the tape."""
    return any(name_of(node) in ("_enter_autocast", "_set_grad_enabled") for node in graph.nodes)


def tensors_of(node: Node) -> list[Tensor]:
    return [x for x in leaves(example_of(node)) if isinstance(x, Tensor)]


def storages_of(*nodes: Node) -> set[Storage]:
    return {id(x.untyped_storage()) for node in nodes for x in tensors_of(node)}


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """None unless it is written in Python and names all its arguments."""
    if inspect.isfunction(function):
        signature = inspect.signature(function)
        if all(
            x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
            for x in signature.parameters.values()
        ):
            return signature
    return None


def named_arguments(node: Node, *, defaults: bool = True) -> dict[str, Any] | None:
    """By name, if its function tells the names. Without `defaults`, only those that differ."""
    if (signature := _signature(node.target)) is None:
        return None
    with contextlib.suppress(TypeError):
        bound = signature.bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        pairs = zip(bound.arguments.items(), signature.parameters.values(), strict=True)
        return {name: x for (name, x), given in pairs if defaults or not _is_same(x, given.default)}
    return None


def _is_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and bool(a == b)


def written_by(node: Node) -> Node | None:
    """The tensor that it is known to change in place. That is also what it returns, if anything."""
    if not is_call(node):
        return None
    name, named = name_of(node), named_arguments(node)
    first = next(iter(named.values() if named else node.args), None)
    is_named_so = name.endswith("_") and not name.endswith("__") and not hasattr(operator, name)
    is_in_place = is_named_so or node.target in _IN_PLACE_OPERATORS or name == "__setitem__"
    if (is_in_place or (named and named.get("inplace") is True)) and isinstance(first, Node):
        return first if isinstance(example_of(first), Tensor) else None
    return None


def statistics_of(node: Node) -> list[Node]:
    """The running statistics that it updates. PyTorch does not count that as a write."""
    named = named_arguments(node) if node.target in _USES_BATCH else None
    if not (named and named[_USES_BATCH[node.target]]):
        return []
    return [x for x in (named["running_mean"], named["running_var"]) if x is not None]


def is_view(node: Node) -> bool:
    """Whether all that it gives lies in the memory of its inputs, which it does not change."""
    own = storages_of(node)
    return bool(own) and own <= storages_of(*node.all_input_nodes) and not written_by(node)
