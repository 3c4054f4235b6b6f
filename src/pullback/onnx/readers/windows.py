"""The attributes that convolutions and pools share."""

from dataclasses import dataclass

from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import read_choice
from pullback.graph import Shape
from pullback.onnx.readers.registry import Ints
from pullback.rounding import ceil_div

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Windows:
    """A kernel that slides over spatial axes of `sizes`."""

    sizes: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pairs

    @staticmethod
    def of(
        shape: Shape,
        kernel_shape: list[int] | Shape,
        strides: Ints = None,
        dilations: Ints = None,
        pads: Ints = None,
        auto_pad: str = "NOTSET",
    ) -> "Windows":
        sizes, rank = shape[2:], len(kernel_shape)
        if len(sizes) != rank:
            raise ShapeError(f"a kernel of {rank} axes needs an input of {rank + 2}; got {shape}")
        steps, spacing = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
        pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
        if [len(steps), len(spacing), len(pads)] != [rank, rank, 2 * rank] or min(steps) < 1:
            raise OptionError(
                f"strides {steps}, dilations {spacing} and pads {pads} do not suit {rank} axes"
            )
        pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
        windows = Windows(sizes, tuple(kernel_shape), steps, spacing, pairs)
        read_choice("ONNX", "auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        if auto_pad.startswith("SAME"):
            axes = zip(sizes, steps, windows.spans, strict=True)
            totals = [max((ceil_div(n, step) - 1) * step + span - n, 0) for n, step, span in axes]
            return Windows(sizes, windows.kernel, steps, spacing, halved(totals, auto_pad))
        return windows

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def overhang(self, ceil_mode: int) -> Pairs:
        """The further padding with which rounding down gives the windows of `ceil_mode`."""
        extras = []
        for size, span, stride, pair in zip(
            self.sizes, self.spans, self.strides, self.pads, strict=True
        ):
            room = size + sum(pair) - span
            last = min(ceil_div(room, stride), (size + pair[0] - 1) // stride)
            extras.append((0, last * stride - room if ceil_mode else 0))
        return tuple(extras)


def halved(totals: list[int], auto_pad: str) -> Pairs:
    """Each total as padding before and after. Only SAME_UPPER puts an odd one out at the end."""
    pairs = [(total // 2, total - total // 2) for total in totals]
    return tuple(pairs if auto_pad == "SAME_UPPER" else [(b, a) for a, b in pairs])
