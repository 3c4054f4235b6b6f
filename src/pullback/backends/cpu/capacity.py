"""How much memory the system would still give this process."""

import contextlib
import os
import re
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def free_bytes() -> int | None:
    """Asking for more would not fail: the system overcommits, and later kills the process."""
    bounds = [_number(path, r"^(\d+)") for path in _CONTAINER_LIMITS]
    bounds.append(_number("/proc/self/limits", r"^Max address space\s+(\d+)"))
    bounds.append(_number("/proc/meminfo", r"^MemAvailable:\s+(\d+)", 1024))
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no `sysconf`.
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((bound for bound in bounds if bound is not None), default=None)


def _number(path: str, pattern: str, unit: int = 1) -> int | None:
    try:
        found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return None if found is None else int(found[1]) * unit
