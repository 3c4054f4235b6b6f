"""Finding deformable attention in a graph: samples, a stack, a product and a sum."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

import pullback as pb
from pullback.dtypes import DType, widened
from pullback.torch import private
from pullback.torch.backend import nodes, table
from pullback.torch.backend.nodes import name_of
from pullback.torch.private import example_of


def deformable_attention(
    images: Sequence[Tensor], grids: Sequence[Tensor], weights: Tensor, *_: object
) -> Any:
    """What is matched, for PyTorch to run if pullback refuses it.

    An image is (B, D, H, W), its grid (B, Q, P, 2), and the weights (B, 1, Q, all the P).
    """
    pairs = zip(images, grids, strict=True)
    samples = [F.grid_sample(image, grid, align_corners=False) for image, grid in pairs]
    return (torch.cat(samples, -1) * weights).sum(-1)


def _attend(
    images: Sequence[pb.Tensor],
    grids: Sequence[pb.Tensor],
    weights: pb.Tensor,
    heads: int,
    dtype: DType,
) -> Any:
    """The model has moved its heads into the batch. Moving them back cancels those copies."""
    rows, depth = images[0].shape[:2]
    heads, wide = math.gcd(heads, rows), widened(images[0].dtype)
    batch, queries = rows // heads, weights.shape[2]
    levels = [image.reshape(batch, heads * depth, -1).transpose(1, 2) for image in images]
    value = pb.cat(levels, 1).unflatten(2, (heads, depth))
    grid = pb.cat([x.unflatten(0, (batch, heads)).transpose(1, 2) for x in grids], 3)
    locations = ((grid.to(wide) + 1) / 2).nan_to_num(-1.0, 2.0, -1.0)  # As the samples would be.
    shares = weights.reshape(batch, heads, queries, -1).transpose(1, 2).to(wide)
    shapes, points = [image.shape[2:] for image in images], [x.shape[2] for x in grids]
    out = pb.multi_scale_deformable_attention(value, shapes, locations, shares, points=points)
    return out.to(dtype).transpose(1, 2).reshape(rows, depth, queries)


table.FUNCTIONS[deformable_attention] = _attend


def fuse_attention(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if (found := _match(node)) is None:
            continue
        samples, weights, between = found
        images, grids = ([x.all_input_nodes[at] for x in samples] for at in (0, 1))
        with graph.inserting_after(node):
            fused = graph.call_function(
                deformable_attention, (images, grids, weights, _heads(node), example_of(node).dtype)
            )
        node.replace_all_uses_with(fused, propagate_meta=True)
        for replaced in (node, *between, *samples):
            graph.erase_node(replaced)


def _heads(total: Node) -> int:
    """A guess, from the batch of the view that follows. Any count gives the same values."""
    views = [example_of(x) for x in total.users if name_of(x) in ("view", "reshape")]
    sizes = [x.shape[0] for x in (example_of(total), *views) if x.ndim == 3][:2]
    rows, batch = (
        private.hint_of(n) if isinstance(n, torch.SymInt) else n for n in (sizes * 2)[:2]
    )
    return max(rows // batch, 1) if rows and batch else 1


def _match(total: Node) -> tuple[list[Node], Node, list[Node]] | None:
    """The samples, the weights, and the nodes between them and the sum, from the last."""
    product = _operand(total, ("sum",), (-1, 3))
    if product is None or not _is(product, operator.mul, torch.mul) or product.kwargs:
        return None
    for joined, weights in (product.args, product.args[::-1]):
        stacked = _operand(joined, ("flatten",), (-2, 3))
        if stacked is None:
            samples, between = _operand(joined, ("cat", "concat"), (-1, 3)), [product, joined]
        else:
            samples, between = _operand(stacked, ("stack",), (-2, 3)), [product, joined, stacked]
        if samples and _fits(samples, weights, between, total):
            return [*samples], weights, between
    return None


def _is(node: Any, *targets: object) -> bool:
    return isinstance(node, Node) and node.target in targets


def _operand(node: Any, names: Sequence[str], axes: Sequence[int]) -> Any:
    """The first argument of a call that has one of these names, and only such an axis besides."""
    if not _is(node, *names, *(getattr(torch, name) for name in names)) or not nodes.is_call(node):
        return None
    given = [*node.args, *node.kwargs.values()]
    is_axis = node.kwargs.keys() <= {"dim", "start_dim"} and len(given) == 2
    return given[0] if is_axis and type(given[1]) is int and given[1] in axes else None


def _fits(samples: Any, weights: Any, between: list[Node], total: Node) -> bool:
    if not (isinstance(samples, tuple | list) and all(map(_is_plain_sample, samples))):
        return False
    if len({*samples}) < len(samples) or any(len(x.users) > 1 for x in (*samples, *between)):
        return False
    joined, factor = example_of(between[1]), isinstance(weights, Node) and example_of(weights)
    if not isinstance(factor, Tensor) or not factor.ndim == joined.ndim == 4:
        return False
    # Sizes may be symbols, which a comparison would tie the graph to.
    expected = (joined.shape[0], 1, *joined.shape[2:])
    return [*map(str, factor.shape)] == [*map(str, expected)] and not _has_writes(samples, total)


def _is_plain_sample(node: Any) -> bool:
    named = nodes.named_arguments(node, defaults=False) if _is(node, F.grid_sample) else None
    return named is not None and not any([*named.values()][2:]) and len(node.all_input_nodes) == 2


def _has_writes(samples: Sequence[Node], total: Node) -> bool:
    """Whether anything between them may change an image or a mode, since the samples move down."""
    node = functools.reduce(min, samples)
    while (node := node.next) is not total:
        is_known = table.translation_of(node) or name_of(node) == "size"
        if nodes.written_by(node) or not is_known:
            return True
    return False
