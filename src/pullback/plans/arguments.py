"""What the `Args` classes share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

Buffer = Any
"""A pullback tensor, or any array with `__dlpack__`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Args:
    """An op's buffers and options. The fields that neither tuple names are the options."""

    _inputs: ClassVar[tuple[str, ...]]
    _outputs: ClassVar[tuple[str, ...]]
    _optional: ClassVar[tuple[str, ...]] = ()
    """The buffers that may be None."""

    def _plan(self, p: PlanBuilder, buffers: Mapping[str, Operand]) -> Mapping[str, Operand]:
        """Plans the op from the buffers that are present, and returns each present output.

        The outputs among `buffers` are there only for their types; the plan makes the returned
        operands land in them.
        """
        raise NotImplementedError
