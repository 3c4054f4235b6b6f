"""How large an image may be. Readers check the header's figures before they decode anything."""

import math
from collections.abc import Sequence

MEGAPIXELS = 100.0


def check_size(shape: Sequence[int], channels: int, megapixels: float) -> None:
    """Up to four channels count as one pixel."""
    size = math.prod(map(int, shape)) * max(channels / 4, 1) / 1e6
    if size > megapixels:
        raise ValueError(
            f"its {' × '.join(map(str, shape))} pixels"
            f"{f' of {channels} channels' if channels > 4 else ''} come to {size:.6g} megapixels, "
            f"past the limit of {megapixels:g}; shrink it, or raise --max-megapixels"
        )
