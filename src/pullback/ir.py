"""The graph IR: its types, and a class for each op that may stand in a graph.

>>> import itertools, pullback as pb
>>> from pullback import ir
>>> ids = itertools.count(1)
>>> x = ir.TensorIr(ir.TensorId(0), (2, 3), pb.float32)
>>> print(ir.Scale(0.5).create(x, new_id=lambda: ir.TensorId(next(ids))))
%1: float32[2, 3] = Scale(factor=0.5) %0
"""

from pullback.graph import Graph, Leaf, Node, Op, TensorId, TensorIr
from pullback.ops import OPS
from pullback.ops.activations import *  # noqa: F403
from pullback.ops.arithmetic import *  # noqa: F403
from pullback.ops.assignment import *  # noqa: F403
from pullback.ops.checks import *  # noqa: F403
from pullback.ops.convolution import *  # noqa: F403
from pullback.ops.creation import *  # noqa: F403
from pullback.ops.elementwise import *  # noqa: F403
from pullback.ops.gathering import *  # noqa: F403
from pullback.ops.linalg import *  # noqa: F403
from pullback.ops.logic import *  # noqa: F403
from pullback.ops.losses import *  # noqa: F403
from pullback.ops.matmul import *  # noqa: F403
from pullback.ops.movement import *  # noqa: F403
from pullback.ops.normalization import *  # noqa: F403
from pullback.ops.ordering import *  # noqa: F403
from pullback.ops.pooling import *  # noqa: F403
from pullback.ops.reduction import *  # noqa: F403
from pullback.ops.regions import *  # noqa: F403
from pullback.ops.resampling import *  # noqa: F403
from pullback.ops.sampling import *  # noqa: F403
from pullback.ops.scans import *  # noqa: F403
from pullback.ops.softmax import *  # noqa: F403
from pullback.ops.squares import *  # noqa: F403
from pullback.ops.training import *  # noqa: F403
from pullback.ops.unary import *  # noqa: F403
from pullback.ops.weighted import *  # noqa: F403

__all__ = ["Graph", "Leaf", "Node", "Op", "TensorId", "TensorIr"]
__all__ += sorted(OPS.keys() - set(__all__))
