"""Passes from graph to graph, then the planning of memory, and replay."""

from pullback.compiler.executable import Executable
from pullback.compiler.lifetimes import last_uses, prune
from pullback.compiler.pipeline import optimise

__all__ = ["Executable", "last_uses", "optimise", "prune"]
