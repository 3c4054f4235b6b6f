"""Running one op on buffers that the caller owns, with no tape.

Describe the op with one of the `Args` classes, `select` a plan for it, and `run` that.
"""

from pullback.plans.convolution import (
    ConvArgs,
    ConvBackwardArgs,
    ConvTransposeArgs,
    ConvTransposeBackwardArgs,
)
from pullback.plans.plan import Plan, select
from pullback.plans.sampling import GridSampleArgs, GridSampleBackwardArgs

__all__ = [
    "ConvArgs",
    "ConvBackwardArgs",
    "ConvTransposeArgs",
    "ConvTransposeBackwardArgs",
    "GridSampleArgs",
    "GridSampleBackwardArgs",
    "Plan",
    "select",
]
