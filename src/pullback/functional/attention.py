"""Attention."""

import math

from pullback.autodiff import dispatch
from pullback.dtypes import bfloat16, bool_, float16, float32
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import read_flag
from pullback.functional.arithmetic import mul
from pullback.functional.autocast import lowered
from pullback.functional.creation import arange
from pullback.functional.dropout import dropout
from pullback.functional.linear import matmul
from pullback.functional.logic import where
from pullback.ops.matmul import MixedMatmul
from pullback.ops.softmax import Softmax
from pullback.tensors.core import Tensor

__all__ = ["scaled_dot_product_attention"]

_WHERE = "scaled_dot_product_attention"
_HALVES = (float16, bfloat16)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.mT · scale + mask) @ value, for (..., L, E), (..., S, E), (..., S, V).

    A bool `attn_mask` is True where a query may look, and a float one is added. A query that may
    look nowhere gives 0. With `enable_gqa`, a head of keys serves several heads of queries.
    The scores and weights of half types are float32.
    """
    dispatch.check_tensor(_WHERE, query, key, value)
    is_causal = read_flag(_WHERE, "is_causal", is_causal)
    enable_gqa = read_flag(_WHERE, "enable_gqa", enable_gqa)
    query, key, value = lowered(query, key, value)
    _check_shapes(query, key, value, 3 if enable_gqa else 2)
    if not (query.dtype is key.dtype is value.dtype and query.dtype.is_floating_point):
        raise DTypeError(
            f"{_WHERE}: query, key and value must have one float dtype; "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else dispatch.as_number(_WHERE, scale)
    scores = _masked(_scores(query, key, scale), attn_mask, is_causal)
    weights = dropout(dispatch.apply(Softmax((scores.ndim - 1,), safe=True), scores), dropout_p)
    if value.dtype in _HALVES:
        return dispatch.apply(MixedMatmul(value.dtype, value.dtype), weights, value)
    return weights @ value


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, least_rank: int) -> None:
    has_axes = min(query.ndim, key.ndim, value.ndim) >= least_rank
    if not has_axes or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(
            f"{_WHERE}: query, key and value must be (..., L, E), (..., S, E) and (..., S, V), "
            f"with {least_rank} axes or more; got {query.shape}, {key.shape} and {value.shape}"
        )


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    own = x.shape[-3]
    if own == 0 or heads % own:
        raise ShapeError(f"{_WHERE}: {own} heads of keys cannot serve {heads} heads of queries")
    return x.repeat_interleave(heads // own, -3)


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Scaling the query is less work, but a half type would round it."""
    if query.dtype in _HALVES:
        return mul(dispatch.apply(MixedMatmul(query.dtype, float32), query, key.mT), scale)
    return matmul(mul(query, scale), key.mT)


def _masked(scores: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    if is_causal:
        if mask is not None:
            raise OptionError(f"{_WHERE}: give attn_mask or is_causal, not both")
        rows, columns = (arange(size, device=scores.device) for size in scores.shape[-2:])
        mask = rows.unsqueeze(1) >= columns
    if mask is None:
        return scores
    dispatch.check_tensor(_WHERE, mask)
    if not (mask.dtype is bool_ or mask.dtype.is_floating_point):
        raise DTypeError(f"{_WHERE}: attn_mask must be bool or floats; got {mask.dtype}")
    masked = where(mask, scores, -math.inf) if mask.dtype is bool_ else scores + mask
    if masked.shape != scores.shape:
        raise ShapeError(f"{_WHERE}: attn_mask must broadcast to {scores.shape}; got {mask.shape}")
    return masked.to(scores.dtype)
