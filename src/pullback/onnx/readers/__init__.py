"""What each of ONNX's ops means in pullback's functions. `registry` says how a reader is called."""

from pullback.onnx.readers import (  # noqa: F401 - they register their readers.
    elementwise,
    indexing,
    layers,
    pooling,
    reduction,
    regions,
    resizing,
    shaping,
)
from pullback.onnx.readers.registry import READERS

EXPANDED = frozenset([
    "Attention", "CenterCropPad", "GeGLU", "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss", "RMSNormalization", "RotaryEmbedding", "Shrink",
    "SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish", "ThresholdedRelu",
])  # fmt: skip
"""The ops that run as ONNX's own definitions of them in other ops."""

__all__ = ["EXPANDED", "READERS"]
