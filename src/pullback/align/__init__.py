"""Aligning two images or volumes, built on pullback's public API alone."""

from pullback.align.field import Field, load_field
from pullback.align.registration import Alignment, align

__all__ = ["Alignment", "Field", "align", "load_field"]
