"""The pass that finds weighted sums of samples, so that the samples are never stored.

It knows `(samples * weights).sum(points)`, and what autodiff makes of that: the sum over the
channels of `samples * values`, and the sampler's gradients for `values * weights`. There, weights
are alike for all channels, and values for all the points of a sum.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from pullback.compiler.passes.lifetimes import readers_of
from pullback.compiler.passes.rewriting import Rewriter
from pullback.graph import Graph, Node, Shape, TensorIr
from pullback.ops.arithmetic import Mul
from pullback.ops.creation import Full
from pullback.ops.movement import Expand, Permute, Reshape, undoing
from pullback.ops.reduction import Sum
from pullback.ops.sampling import GridSample, GridSampleBackward, Sampling
from pullback.ops.weighted import LONGEST_AXIS, MOST_ROWS, TableProducts, TableSample, TableSplat

_LEAST_CHANNELS = 3
"""One channel on a smooth grid is sampled six times as quickly by the plain kernel."""
_MOST_POINTS = 256
"""In a sum, which one crew adds up in turn."""


class _Use(NamedTuple):
    """A node to replace. Its factors are as they were before they were broadcast."""

    node: Node
    sampler: Node
    weights: TensorIr | None
    values: TensorIr | None


def fuse_weighted_sums(graph: Graph) -> Graph:
    found = {use.node: sums for sums in _find(graph) for use in sums.uses}
    if not found:
        return graph
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node in found:
            made = zip(found[node].rewrite(rewriter, node), node.outputs, strict=True)
            rewriter.replace(node, *(rewriter.apply(Reshape(old.shape), x) for x, old in made))
        else:
            rewriter.keep(node)
    return rewriter.finish()


def unstored_samples(graph: Graph) -> set[TensorIr]:
    """Those that the pass would do without."""
    samplers = (use.sampler for sums in _find(graph) for use in sums.uses)
    return {node.outputs[0] for node in samplers if isinstance(node.op, GridSample)}


def _find(graph: Graph) -> Iterator[_Sums]:
    """The uses of each image and grid, if none of them needs the samples themselves."""
    samplers = [node for node in graph.nodes if _is_plain(node)]
    if not samplers:
        return
    makers, readers = {x: node for node in graph.nodes for x in node.outputs}, readers_of(graph)
    groups = collections.defaultdict[object, list[_Use | None]](list)
    for node in samplers:
        uses = groups[_options(node), node.inputs[-2:]]
        if isinstance(node.op, GridSampleBackward):
            uses += filter(None, [_as_gradient(makers, node)])
            continue
        for product in readers[node.outputs[0]]:
            totals = readers[product.outputs[0]] if product else [None]
            uses += [_as_sum(makers, node, product, total) for total in totals]
    for uses in groups.values():
        if uses and None not in uses and (sums := _Sums([*filter(None, uses)])).fits():
            yield sums


def _options(node: Node) -> tuple[str, str, bool]:
    assert isinstance(node.op, Sampling)
    return node.op.coordinates, node.op.padding_mode, node.op.align_corners


def _samples_of(sampler: Node) -> TensorIr:
    return sampler.outputs[0] if isinstance(sampler.op, GridSample) else sampler.inputs[0]


def _is_plain(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Sampling) or len(node.inputs) != op.input_names.index("grid") + 1:
        return False
    image, samples = node.inputs[-2].shape, _samples_of(node).shape
    return (
        (op.mode, op.fill, op.propagate_nan) == ("linear", 0, True)
        and op.padding_mode in ("zeros", "border")
        and op.coordinates != "displacement"
        and image[0] == samples[0] > 0
        and _repays_packing(image, samples)
        and max(image[2:]) <= LONGEST_AXIS
        and prod(samples[2:]) <= MOST_ROWS // 8
    )


def _repays_packing(image: Shape, samples: Shape) -> bool:
    """The weighted ops read the channels of a pixel together, so they first put those last."""
    return image[1] >= _LEAST_CHANNELS and 2 * prod(samples) >= prod(image)


def _factors(
    makers: dict[TensorIr, Node], product: Node | None, samples: TensorIr
) -> list[TensorIr]:
    """Those of a product that is like the samples, or else none."""
    if product is None or not isinstance(product.op, Mul):
        return []
    if product.outputs[0].shape != samples.shape or {x.dtype for x in product.inputs} != {
        samples.dtype
    }:
        return []
    return [makers[x].inputs[0] if isinstance(makers[x].op, Expand) else x for x in product.inputs]


def _padded(x: TensorIr, rank: int) -> Shape:
    return (1,) * (rank - len(x.shape)) + x.shape


def _as_sum(
    makers: dict[TensorIr, Node], sampler: Node, product: Node | None, total: Node | None
) -> _Use | None:
    (samples,) = sampler.outputs
    others = [x for x in _factors(makers, product, samples) if x != samples]
    if len(others) != 1 or total is None or not isinstance(total.op, Sum):
        return None
    if 1 in total.op.axes:
        return _Use(total, sampler, None, others[0])
    is_weighted = _padded(others[0], len(samples.shape))[1] == 1
    is_over_points = min(total.op.axes, default=0) >= 2
    return _Use(total, sampler, others[0], None) if is_weighted and is_over_points else None


def _as_gradient(makers: dict[TensorIr, Node], node: Node) -> _Use | None:
    dout = node.inputs[0]
    factors = _factors(makers, makers[dout], dout)
    weights = [x for x in factors if _padded(x, len(dout.shape))[1] == 1]
    if not weights:
        return None
    factors.remove(chosen := max(weights, key=lambda x: prod(x.shape)))
    return _Use(node, node, chosen, factors[0])


class _Form(NamedTuple):
    """How a tensor of the sampler's becomes one of a weighted op's."""

    shape: Shape
    order: Shape
    becomes: Shape

    def enter(self, rewriter: Rewriter, x: TensorIr) -> TensorIr:
        x = rewriter.resolve(x)
        padded = Reshape(_padded(x, len(self.shape)))
        for op in (padded, Expand(self.shape), Permute(self.order), Reshape(self.becomes)):
            x = rewriter.apply(op, x)
        return x

    def leave(self, rewriter: Rewriter, x: TensorIr) -> TensorIr:
        x = rewriter.apply(Reshape(tuple(self.shape[axis] for axis in self.order)), x)
        return rewriter.apply(undoing(self.order), x)


class _Sums:
    """The uses of one image and grid."""

    def __init__(self, uses: Sequence[_Use]) -> None:
        self.uses, sampler = uses, uses[0].sampler
        (self._image, self._grid), self._shape = sampler.inputs[-2:], _samples_of(sampler).shape
        self._axes = min(map(self._summed_axes, uses), key=len)
        batch, channels, *_ = shape = self._shape
        kept = [axis for axis in range(2, len(shape)) if axis not in self._axes]
        queries, self._count = (prod(shape[axis] for axis in x) for x in (kept, self._axes))
        order, each = (0, *kept, *self._axes, 1), (batch, queries, 1, self._count)
        values = tuple(1 if axis in self._axes else size for axis, size in enumerate(shape))
        spatial, rank = self._image.shape[2:], len(shape) - 2
        self._values = _Form(values, order, (batch, queries, 1, channels))
        self._weights = _Form((batch, 1, *shape[2:]), order, each)
        by_point = (0, *(axis - 1 for axis in order[1:-1]), rank + 1)
        self._points = _Form(self._grid.shape, by_point, (*each, rank))
        by_pixel = (0, *range(2, rank + 2), 1)
        self._table = _Form(self._image.shape, by_pixel, (batch, prod(spatial), 1, channels))
        self._options: Any = ((spatial,), (self._count,), *_options(sampler))
        self._products: dict[object, Sequence[TensorIr]] = {}

    def _summed_axes(self, use: _Use) -> Shape:
        if use.values is None:
            return tuple(use.node.op.options["axes"])
        sizes = _padded(use.values, len(self._shape))
        return tuple(axis for axis in range(2, len(sizes)) if sizes[axis] == 1 < self._shape[axis])

    def fits(self) -> bool:
        """Values may be alike along more axes than a sum has."""
        agree = (
            set(self._axes) <= set(own) if use.values else self._axes == own
            for use, own in zip(self.uses, map(self._summed_axes, self.uses), strict=True)
        )
        return 1 < self._count <= _MOST_POINTS and all(agree)

    def rewrite(self, rewriter: Rewriter, node: Node) -> list[TensorIr]:
        use = next(use for use in self.uses if use.node is node)
        if use.values is None:
            inputs = self._inputs(rewriter, self._image, None, use.weights)
            sums = rewriter.apply(TableSample(*self._options), *inputs)
            return [self._values.leave(rewriter, sums)]
        if use.weights is None:
            products = self._weights.leave(rewriter, self._multiplied(rewriter, use)[0])
            is_whole = node.op.options["axes"] == (1,)
            return [products if is_whole else rewriter.apply(node.op, products)]
        made = []
        if node.op.options["input_grad"]:
            inputs = self._inputs(rewriter, None, use.values, use.weights)
            splatted = rewriter.apply(TableSplat(*self._options), *inputs)
            made.append(self._table.leave(rewriter, splatted))
        if node.op.options["grid_grad"]:
            made.append(self._points.leave(rewriter, self._multiplied(rewriter, use)[-1]))
        return made

    def _inputs(self, rewriter: Rewriter, *factors: TensorIr | None) -> list[TensorIr]:
        """From the image, the values and the weights, each of which may be left out."""
        forms = self._table, self._values, self._weights, self._points
        pairs = zip(forms, (*factors, self._grid), strict=True)
        return [form.enter(rewriter, x) for form, x in pairs if x]

    def _multiplied(self, rewriter: Rewriter, use: _Use) -> Sequence[TensorIr]:
        """The weights' gradient and the grid's come from one op, if its inputs are ready."""
        if use not in self._products:
            peers = [x for x in self.uses if x.values == use.values and x not in self._products]
            plain = [x for x in peers if x.weights is None]
            sloped = [use] if use.weights else [
                x for x in peers
                if x.weights and x.node.op.options["grid_grad"]
                and rewriter.resolve(x.weights).id in rewriter.producers
            ][:1]  # fmt: skip
            weights = (
                sloped[0].weights if sloped else rewriter.apply(Full((), 0, self._image.dtype))
            )
            op = replace(TableProducts(*self._options), products=bool(plain), slopes=bool(sloped))
            made = rewriter.add(op, *self._inputs(rewriter, self._image, use.values, weights))
            self._products.update(dict.fromkeys(plain + sloped, made))
        return self._products[use]
