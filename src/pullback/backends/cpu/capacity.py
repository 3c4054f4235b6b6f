"""How much memory the system would still give this process."""

import re
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def free_bytes() -> int:
    """Asking for more would not fail: the system overcommits, and later kills the process."""
    import psutil

    bounds = [_number(path, r"^(\d+)") for path in _CONTAINER_LIMITS]
    bounds.append(_number("/proc/self/limits", r"^Max address space\s+(\d+)"))
    return min([int(psutil.virtual_memory().available), *filter(None, bounds)])


def _number(path: str, pattern: str) -> int | None:
    try:
        found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return None if found is None else int(found[1])
