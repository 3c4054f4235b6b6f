"""Reading and writing ONNX models."""

from pullback.errors import MissingExtraError

try:
    import onnx as _onnx  # noqa: F401
except ImportError as error:
    raise MissingExtraError.of("onnx", "pb.onnx", error) from None

from pullback.onnx.exporting import export
from pullback.onnx.loading import load

__all__ = ["export", "load"]
