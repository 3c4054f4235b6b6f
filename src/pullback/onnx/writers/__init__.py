"""The ONNX form of each op. `writer` says how these functions are called."""

from pullback.onnx.writers import (  # noqa: F401 - they register their functions.
    elementwise,
    layers,
    matrices,
    movement,
    resampling,
    sampling,
    scans,
    weighted,
)
from pullback.onnx.writers.writer import Writer

__all__ = ["Writer"]
