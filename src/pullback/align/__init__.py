"""Dense alignment of two images, built on pullback's public API alone."""

from pullback.align.registration import Alignment, align

__all__ = ["Alignment", "align"]
