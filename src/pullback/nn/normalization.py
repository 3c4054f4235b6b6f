"""Norm layers."""

from typing import Any, ClassVar

from pullback.autodiff import dispatch
from pullback.dtypes import DType, int64, widened
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import Ints, read_int, read_ints
from pullback.functional.creation import zeros
from pullback.functional.normalization import batch_norm, group_norm, instance_norm, layer_norm
from pullback.graph import Shape
from pullback.nn import init
from pullback.nn.linear import new_parameter
from pullback.nn.module import Module
from pullback.tensors.core import Tensor

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm",
]  # fmt: skip


class _Norm(Module):
    def __init__(
        self, shape: Shape, affine: bool, bias: bool, device: str | None, dtype: DType | None
    ) -> None:
        self.weight = new_parameter(shape, device, dtype) if affine else None
        self.bias = new_parameter(shape, device, dtype) if affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the state again."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    """`pb.layer_norm`."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = read_ints("LayerNorm", "normalized_shape", normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_Norm):
    """`pb.group_norm`."""

    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        groups, channels = read_ints("GroupNorm", "the counts", (num_groups, num_channels))
        if groups < 1 or channels % groups:
            raise OptionError(
                f"GroupNorm: num_groups must divide {channels} channels; got {groups}"
            )
        self.num_groups, self.num_channels, self.eps, self.affine = groups, channels, eps, affine
        super().__init__((channels,), affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _ChannelNorm(_Norm):
    """A norm of each channel, which may keep running statistics for use in evaluation."""

    _ranks: ClassVar[tuple[int, ...]]
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _optional_state = ("num_batches_tracked",)

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = read_int(type(self).__name__, "num_features", num_features)
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.track_running_stats = track_running_stats
        floats = ((num_features,), dtype)
        types = {"running_mean": floats, "running_var": floats, "num_batches_tracked": ((), int64)}
        for name, (shape, kind) in types.items():
            held = zeros(shape, dtype=kind, device=device) if track_running_stats else None
            self.register_buffer(name, held)
        super().__init__((num_features,), affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        """Forgets the batches that it has seen."""
        if self.running_mean is not None:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Initialises the state again."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_rank(self, input: Tensor) -> None:
        dispatch.check_tensor(type(self).__name__, input)
        if input.ndim not in self._ranks:
            raise ShapeError(
                f"{type(self).__name__}: the input must have {' or '.join(map(str, self._ranks))} "
                f"axes; got shape {input.shape}"
            )


class _BatchNorm(_ChannelNorm):
    """A `momentum` of None keeps the plain average of all batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        training, tracks, momentum = self.training, self.track_running_stats, self.momentum
        has_statistics = self.running_mean is not None
        mean, var = (
            (self.running_mean, self.running_var) if tracks or not training else (None, None)
        )
        count = self.num_batches_tracked + 1 if training and tracks and has_statistics else None
        rate: Any = momentum or 0.0
        if momentum is None and count is not None:
            rate = 1.0 / count.to(widened(self.running_mean.dtype))
        uses_batch = training or not has_statistics
        out = batch_norm(input, mean, var, self.weight, self.bias, uses_batch, rate, self.eps)
        if count is not None:
            self.num_batches_tracked.assign(count)
        return out


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*options, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_rank(input)
        if input.ndim == self._ranks[0]:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        training, tracks, momentum = self.training, self.track_running_stats, self.momentum
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        return instance_norm(input, *state, training or not tracks, momentum or 0.0, self.eps)


class BatchNorm1d(_BatchNorm):
    """`pb.batch_norm` of (N, C) or (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`pb.batch_norm` of (N, C, H, W)."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`pb.batch_norm` of (N, C, D, H, W)."""

    _ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    """`pb.instance_norm` of (C, L) or (N, C, L)."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`pb.instance_norm` of (C, H, W) or (N, C, H, W)."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`pb.instance_norm` of (C, D, H, W) or (N, C, D, H, W)."""

    _ranks = (4, 5)
