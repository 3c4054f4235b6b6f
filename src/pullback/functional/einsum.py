"""Einstein's sums, as views, sums and matrix products."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback.autodiff import dispatch, views
from pullback.autodiff.fusing import fused
from pullback.dtypes import promote_all, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import read_int
from pullback.functional.autocast import lowered
from pullback.functional.linear import matmul
from pullback.graph import Shape
from pullback.tensors.core import Tensor

__all__ = ["einsum"]

Names = tuple[str, ...]
"""Of axes: letters, and for those of an ellipsis their distance from its end."""

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    x: Tensor
    names: Names


def einsum(*args: Any) -> Tensor:
    """The sum of products that an equation states, as in `einsum("bij,bjk->bik", a, b)`.

    Of three or more operands, the two with the smallest product are always joined first.
    """
    equation, operands = _read(args)
    if len(operands) > 1:
        return _contracted(equation, *lowered(*operands))
    (term,), result, sizes = _parse(equation, (operands[0].shape,))
    return _arranged(_distinct(operands[0], term, sizes), result)


@fused
def _contracted(equation: str, *operands: Tensor) -> Tensor:
    terms, result, sizes = _parse(equation, tuple(x.shape for x in operands))
    dtype = promote_all(x.dtype for x in operands)
    factors = [_distinct(x.to(dtype), term, sizes) for x, term in zip(operands, terms, strict=True)]
    while len(factors) > 1:
        first, second = _cheapest([names for _, names in factors], result, sizes)
        b, a = factors.pop(second), factors.pop(first)
        later = {*result, *(name for _, names in factors for name in names)}
        factors.append(_product(a, b, later, sizes))
    return views.arranged(_arranged(factors[0], result).to(dtype))


def _read(args: Sequence[Any]) -> tuple[str, Sequence[Tensor]]:
    if args and isinstance(args[0], str):
        is_listed = len(args) == 2 and isinstance(args[1], list | tuple)
        equation, operands = args[0], args[1] if is_listed else args[1:]
    else:  # Each operand is followed by its axes as numbers, and the result's come last.
        operands = args[: len(args) // 2 * 2 : 2]
        equation = ",".join(map(_spelt, args[1::2]))
        equation += f"->{_spelt(args[-1])}" if len(args) % 2 else ""
    if not operands:
        raise DTypeError("einsum: takes an equation and at least one tensor")
    dispatch.check_tensor("einsum", *operands)
    return equation, operands


def _spelt(axes: Any) -> str:
    if not isinstance(axes, list | tuple):
        raise DTypeError("einsum: takes an equation first, or a list of axes after each tensor")
    numbers = [at if at is Ellipsis else read_int("einsum", "an axis", at) for at in axes]
    if not all(at is Ellipsis or 0 <= at < len(_LETTERS) for at in numbers):
        raise OptionError(f"einsum: axes are numbered from 0 to {len(_LETTERS) - 1}; got {axes}")
    return "".join("..." if at is Ellipsis else _LETTERS[at] for at in numbers)


@functools.lru_cache(1024)
def _parse(equation: str, shapes: tuple[Shape, ...]) -> tuple[list[Names], Names, dict[str, int]]:
    """The names of each operand's axes and of the result's, and the size that each name has."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.split(",")
    misfit = ShapeError(f"einsum: {equation!r} does not fit the shapes {list(shapes)}")
    if len(written) != len(shapes):
        raise misfit
    terms = [
        _names(equation, term, len(shape)) for term, shape in zip(written, shapes, strict=True)
    ]
    sizes: dict[str, int] = {}
    for names, shape in zip(terms, shapes, strict=True):
        if len(names) != len(shape) or len({*names}) != len({*zip(names, shape, strict=True)}):
            raise misfit
        for name, size in zip(names, shape, strict=True):
            if size != 1 and sizes.get(name, 1) not in (1, size):
                raise misfit
            sizes[name] = size if size != 1 else sizes.get(name, 1)
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    spread = sum(name.isdigit() for name in sizes)
    result = _names(equation, right, len(right.replace("...", "")) + spread)
    if len({*result}) < len(result) or not sizes.keys() >= {*result}:
        raise OptionError(f"einsum: the result of {equation!r} must name axes of the inputs, once")
    return terms, result, sizes


def _names(equation: str, term: str, rank: int) -> Names:
    if not (match := _TERM.fullmatch(term)):
        raise OptionError(f"einsum: {equation!r} may have only letters and one ... in each term")
    before, ellipsis, after = match.groups()
    spread = range(rank - len(before + after) if ellipsis else 0)
    return (*before, *map(str, reversed(spread)), *after)


def _distinct(x: Tensor, names: Names, sizes: dict[str, int]) -> _Factor:
    """With a diagonal for each name that repeats, and without the axes that broadcast."""
    while len({*names}) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        pair = [at for at, other in enumerate(names) if other == name][:2]
        x = x.movedim(pair, (-2, -1))
        x = x.view((*x.shape[:-2], x.shape[-1] ** 2))[..., :: x.shape[-1] + 1]
        names = (*(other for at, other in enumerate(names) if at not in pair), name)
    kept = tuple(name for name, size in zip(names, x.shape, strict=True) if size == sizes[name])
    return _Factor(x if kept == names else x.reshape([sizes[name] for name in kept]), kept)


def _cheapest(terms: list[Names], result: Names, sizes: dict[str, int]) -> tuple[int, int]:
    uses = collections.Counter(itertools.chain(result, *terms))

    def size(pair: tuple[int, int]) -> int:
        own = collections.Counter(terms[pair[0]] + terms[pair[1]])
        return prod(sizes[name] for name, count in own.items() if count < uses[name])

    return min(itertools.combinations(range(len(terms)), 2), key=size) if terms[2:] else (0, 1)


def _arranged(factor: _Factor, wanted: Names) -> Tensor:
    """With the axes `wanted`, summed over its others."""
    x, names = factor
    if dropped := [at for at, name in enumerate(names) if name not in wanted]:
        x, names = x.sum(dropped), tuple(name for name in names if name in wanted)
    return x if names == wanted else x.permute([names.index(name) for name in wanted])


def _product(a: _Factor, b: _Factor, later: Collection[str], sizes: dict[str, int]) -> _Factor:
    batch = tuple(name for name in a.names if name in b.names and name in later)
    summed = tuple(name for name in a.names if name in b.names and name not in later)
    rows = tuple(name for name in a.names if name not in b.names and name in later)
    columns = tuple(name for name in b.names if name not in a.names and name in later)
    if summed and not (rows or columns):  # Dot products, which need no operand rearranged.
        x, y = (_arranged(factor, batch + summed) for factor in (a, b))
        sums = (x.to(widened(x.dtype)) * y).sum([*range(len(batch), x.ndim)])
        return _Factor(sums.to(a.x.dtype), batch)
    leading = [sizes[name] for name in batch]

    def matrices(factor: _Factor, *sides: Names) -> Tensor:
        shape = (*leading, *(prod(sizes[name] for name in side) for side in sides))
        x = _arranged(factor, batch + sides[0] + sides[1]).to(factor.x.dtype)
        return x if x.shape == shape else x.reshape(shape)

    left, right = matrices(a, rows, summed), matrices(b, summed, columns)
    if not summed:
        out = left * right
    elif left.is_floating_point():
        out = matmul(left, right)
    else:
        out = (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2).to(left.dtype)
    names = batch + rows + columns
    shape = tuple(sizes[name] for name in names)
    return _Factor(out if out.shape == shape else out.reshape(shape), names)
