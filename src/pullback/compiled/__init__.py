"""Compiled functions, and the tools around them."""

from pullback.compiled.checkpointing import checkpoint
from pullback.compiled.jitted import jit
from pullback.compiled.profiling import profile

__all__ = ["checkpoint", "jit", "profile"]
