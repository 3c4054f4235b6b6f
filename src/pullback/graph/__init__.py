"""The graph IR: a flat list of nodes over tensor ids. Plain data, with no devices or memory."""

from pullback.graph.graph import Graph, Leaf, Result
from pullback.graph.op import Node, NumericOp, Op
from pullback.graph.tensor_ir import Shape, TensorId, TensorIr, TensorType, Typed

__all__ = [
    "Graph",
    "Leaf",
    "Node",
    "NumericOp",
    "Op",
    "Result",
    "Shape",
    "TensorId",
    "TensorIr",
    "TensorType",
    "Typed",
]
