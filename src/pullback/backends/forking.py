"""Putting a back end right in a forked child, which has none of its parent's threads."""

import os
from collections.abc import Callable


def after_fork(reset: Callable[[], None]) -> None:
    """Runs `reset` in each forked child, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
