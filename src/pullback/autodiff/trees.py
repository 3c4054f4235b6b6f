"""Results that nest tensors in tuples, lists and dicts."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

_CONTAINERS = tuple, list, dict


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function` applied to all else but None."""
    if not isinstance(tree, _CONTAINERS):
        return None if tree is None else function(tree)
    if not isinstance(tree, dict):
        build = getattr(tree, "_make", type(tree))
        return build([map_leaves(function, item) for item in tree])
    mapped = copy.copy(tree)  # A subclass keeps its type, and such things as its default.
    for key, item in tree.items():
        mapped[key] = map_leaves(function, item)
    return mapped


def leaves(tree: Any) -> list[Any]:
    """All that `map_leaves` would visit."""
    if isinstance(tree, _CONTAINERS):
        items = dict.values(tree) if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [] if tree is None else [tree]


def rebuilt(tree: Any, items: Iterable[Any]) -> Any:
    """The same containers, with `items` in place of their leaves."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), tree)
