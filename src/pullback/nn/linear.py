"""Layers that multiply by a weight, or look rows up in one."""

import math
from typing import Self

from pullback.autodiff import dispatch
from pullback.dtypes import DType
from pullback.errors import ShapeError
from pullback.functional.activations import prelu
from pullback.functional.creation import arange, zeros
from pullback.functional.embedding import embedding, read_padding_index
from pullback.functional.linear import linear
from pullback.graph import Shape
from pullback.nn import init
from pullback.nn.module import Module, Parameter
from pullback.tensors.core import Tensor

__all__ = ["Embedding", "Linear", "PReLU"]


def new_parameter(shape: Shape, device: str | None, dtype: DType | None) -> Parameter:
    return Parameter(zeros(shape, device=device, dtype=dtype))


class Affine(Module):
    """A weight and perhaps a bias, both uniform within 1 / √(inputs to one result)."""

    def __init__(
        self, shape: Shape, biases: int | None, device: str | None, dtype: DType | None
    ) -> None:
        self.weight = new_parameter(shape, device, dtype)
        self.bias = None if biases is None else new_parameter((biases,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the weights again."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class Linear(Affine):
    """`pb.linear`, with a weight of shape (out_features, in_features)."""

    _shown = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), out_features if bias else None, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Embedding(Module):
    """`pb.embedding`, with normal rows. The row `padding_idx` starts as 0, and is not trained."""

    _shown = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DType | None = None,
        _weight: Tensor | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        if padding_idx is not None:
            padding_idx = read_padding_index("Embedding", padding_idx, num_embeddings)
        self.padding_idx = padding_idx
        if _weight is None:
            self.weight = new_parameter((num_embeddings, embedding_dim), device, dtype)
            self.reset_parameters()
        else:
            self.weight = Parameter(_weight)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """A layer with these rows, which are trained only if not `freeze`."""
        dispatch.check_tensor("Embedding", embeddings)
        if embeddings.ndim != 2:
            raise ShapeError(f"Embedding: needs a table of 2 axes; got shape {embeddings.shape}")
        rows, width = embeddings.shape
        return cls(rows, width, padding_idx, _weight=embeddings).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Initialises the weights again."""
        weight = init.normal_(self.weight)
        if self.padding_idx is not None:
            is_padding = arange(len(weight), device=weight.device) == self.padding_idx
            weight.assign(weight.masked_fill(is_padding.unsqueeze(1), 0.0))

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)


class PReLU(Module):
    """`pb.prelu`, with one slope or one for each channel."""

    _shown = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the weights again."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)
