"""The arguments of the plans for grid sampling."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from pullback.dtypes import Number
from pullback.functional.sampling import read_op
from pullback.ops.sampling import GridSample, GridSampleBackward
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.plans.arguments import Args, Buffer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _SamplingArgs(Args):
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool | None = None
    fill: Number = 0.0
    normalized: bool = True

    def _options(self) -> tuple[Any, ...]:
        return self.mode, self.padding_mode, self.align_corners, self.fill, self.normalized


@dataclasses.dataclass(frozen=True, eq=False)
class GridSampleArgs(_SamplingArgs):
    """Writes `pb.grid_sample(input, grid)` to `out`. It takes the same options, as keywords."""

    input: Buffer
    grid: Buffer
    out: Buffer

    _inputs = ("input", "grid")
    _outputs = ("out",)

    def _plan(self, p: PlanBuilder, buffers: Mapping[str, Operand]) -> Mapping[str, Operand]:
        op = read_op("GridSampleArgs", GridSample, *self._options())
        return {"out": p.apply(op, buffers["input"], buffers["grid"])}


@dataclasses.dataclass(frozen=True, eq=False)
class GridSampleBackwardArgs(_SamplingArgs):
    """Overwrites `dinput` and `dgrid` with `pb.grid_sample_backward`'s results. None skips one."""

    dout: Buffer
    input: Buffer
    grid: Buffer
    dinput: Buffer | None = None
    dgrid: Buffer | None = None

    _inputs = ("dout", "input", "grid")
    _outputs = _optional = ("dinput", "dgrid")

    def _plan(self, p: PlanBuilder, buffers: Mapping[str, Operand]) -> Mapping[str, Operand]:
        op = read_op("GridSampleBackwardArgs", GridSampleBackward, *self._options())
        inputs = [buffers[name] for name in self._inputs]
        op.output_types(*inputs)
        op = msgspec.structs.replace(
            op, input_grad="dinput" in buffers, grid_grad="dgrid" in buffers
        )
        if not op.present_outputs:
            return {}
        return dict(zip(op.present_outputs, p.outputs(op, *inputs), strict=True))
