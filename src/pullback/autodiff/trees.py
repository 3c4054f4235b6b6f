"""Results that nest tensors in tuples, lists and dicts."""

import copy
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function` applied to all else but None."""
    if isinstance(tree, tuple | list):
        build = getattr(tree, "_make", type(tree))
        return build([map_leaves(function, item) for item in tree])
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # A subclass keeps its type, and such things as its default.
        for key, item in tree.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    """All that `map_leaves` would visit."""
    if isinstance(tree, tuple | list | dict):
        items = dict.values(tree) if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [] if tree is None else [tree]
