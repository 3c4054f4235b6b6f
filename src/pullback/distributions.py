"""The normal distribution, as in `torch.distributions`."""

import math
from collections.abc import Sequence

from pullback.autodiff.mode import no_grad
from pullback.errors import OptionError
from pullback.functional.creation import as_tensor
from pullback.functional.random import randn
from pullback.ops.arithmetic import Add
from pullback.ops.elementwise import broadcast_shapes
from pullback.tensors.core import Tensor

__all__ = ["Normal"]


class Normal:
    """Normal distributions, with means `loc` and standard deviations `scale` that broadcast."""

    def __init__(self, loc: Tensor | float, scale: Tensor | float) -> None:
        if not (isinstance(scale, Tensor) or scale > 0):
            raise OptionError(f"Normal: scale must be above 0; got {scale}")
        like = next((x for x in (loc, scale) if isinstance(x, Tensor)), as_tensor(0.0))
        loc, scale = (x if isinstance(x, Tensor) else like.new_full((), x) for x in (loc, scale))
        shape = broadcast_shapes(Add(), [loc.shape, scale.shape])
        self.loc = self.mean = loc.expand(shape)
        self.scale = self.stddev = scale.expand(shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw for each element of `sample_shape`, which has gradients for `loc` and `scale`."""
        shape = (*sample_shape, *self.loc.shape)
        return self.loc + randn(shape, dtype=self.loc.dtype, device=self.loc.device) * self.scale

    @no_grad
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """`rsample`, as a constant."""
        return self.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density."""
        distance = (value - self.loc) / self.scale
        return -0.5 * (distance.square() + math.log(2 * math.pi)) - self.scale.log()
