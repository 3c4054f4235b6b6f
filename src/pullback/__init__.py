"""pullback: reproducible, fast derivatives through images and volumes."""
# ruff: noqa: F403 - Each module of `functional` lists its public names in its own `__all__`.

import importlib as _importlib
import inspect as _inspect
import typing as _typing

from pullback import dtypes as _dtypes
from pullback import ir as ir
from pullback.autodiff.forward import jvp as jvp
from pullback.autodiff.mode import enable_grad as enable_grad
from pullback.autodiff.mode import is_grad_enabled as is_grad_enabled
from pullback.autodiff.mode import no_grad as no_grad
from pullback.autodiff.reverse import grad as grad
from pullback.errors import PullbackError as PullbackError
from pullback.functional import methods as _methods
from pullback.functional.activations import *
from pullback.functional.arguments import with_numpy_names as _with_numpy_names
from pullback.functional.arithmetic import *
from pullback.functional.attention import *
from pullback.functional.autocast import *
from pullback.functional.conversion import *
from pullback.functional.convolution import *
from pullback.functional.creation import *
from pullback.functional.deformable import *
from pullback.functional.dropout import *
from pullback.functional.einsum import *
from pullback.functional.embedding import *
from pullback.functional.gathering import *
from pullback.functional.indexing import *
from pullback.functional.linear import *
from pullback.functional.logic import *
from pullback.functional.lookups import *
from pullback.functional.losses import *
from pullback.functional.matrices import *
from pullback.functional.normalization import *
from pullback.functional.ordering import *
from pullback.functional.patches import *
from pullback.functional.pooling import *
from pullback.functional.random import *
from pullback.functional.reduction import *
from pullback.functional.regions import *
from pullback.functional.resampling import *
from pullback.functional.runtime import *
from pullback.functional.sampling import *
from pullback.functional.scattering import *
from pullback.functional.shaping import *
from pullback.functional.similarity import *
from pullback.functional.splatting import *
from pullback.functional.splines import *
from pullback.functional.typed import *
from pullback.functional.unary import *
from pullback.tensors import advice as _advice
from pullback.tensors.core import Tensor as Tensor

__version__ = "0.1.0"

_methods.attach()
globals().update({k: _with_numpy_names(v) for k, v in globals().items() if _inspect.isfunction(v)})

dtype: _typing.TypeAlias = _dtypes.DType
bool, uint8, int32, int64 = _dtypes.bool_, _dtypes.uint8, _dtypes.int32, _dtypes.int64
float16, bfloat16 = _dtypes.float16, _dtypes.bfloat16
float32, float64 = _dtypes.float32, _dtypes.float64

# The rest is imported on first use, so that `import pullback` stays quick.
if _typing.TYPE_CHECKING:
    from pullback import align as align
    from pullback import autograd as autograd
    from pullback import distributed as distributed
    from pullback import distributions as distributions
    from pullback import func as func
    from pullback import linalg as linalg
    from pullback import nn as nn
    from pullback import onnx as onnx
    from pullback import optim as optim
    from pullback import plans as plans
    from pullback import torch as torch
    from pullback.storage import load as load
    from pullback.storage import save as save
    from pullback.tracing.callable_graph import load_graph as load_graph
    from pullback.tracing.checkpointing import checkpoint as checkpoint
    from pullback.tracing.jitted import jit as jit
    from pullback.tracing.profiling import profile as profile
    from pullback.tracing.trace import trace as trace
else:
    _MODULES = ("autograd", "distributions", "func", "ir", "linalg", "nn", "optim", "plans")
    _EXTRAS = ("align", "distributed", "onnx", "torch")  # Not in `__all__`, as they may be missing.
    _FUNCTIONS = {
        "checkpoint": "tracing.checkpointing",
        "jit": "tracing.jitted",
        "load": "storage",
        "load_graph": "tracing.callable_graph",
        "profile": "tracing.profiling",
        "save": "storage",
        "trace": "tracing.trace",
    }
    _imported = [k for k, v in globals().items() if k[0] != "_" and not _inspect.ismodule(v)]
    __all__ = sorted([*_imported, *_MODULES, *_FUNCTIONS])

    def __getattr__(name):
        if name in _FUNCTIONS:
            module = _importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}")
            return globals().setdefault(name, getattr(module, name))
        if name in _MODULES + _EXTRAS:
            return _importlib.import_module(f"{__name__}.{name}")
        raise _advice.missing("pullback", name, _advice.PACKAGE)

    def __dir__():
        return [*__all__, "__version__"]
