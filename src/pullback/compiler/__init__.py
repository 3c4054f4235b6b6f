"""From ops to launches that run.

`passes` turns a graph into a quicker graph. `lowering` plans an op or a graph, `program` places the
launches in memory, and `runner` runs them. Eager ops take the last three steps too. `joins` puts
the parts of a `Cat` in place, and `reuse` finds the inputs that a program may write over. `store`
keeps compiled programs on disk, under the keys that `keys` makes before any of this.
"""

from pullback.compiler import source  # noqa: F401 - it must see the files as pullback is imported.
