"""How much of the host this process may use."""

import functools
import os
import re


@functools.cache
def usable_cores() -> int:
    """Within the process's affinity, and its container's CPU quota."""
    try:
        from joblib import cpu_count
    except RuntimeError:  # The main thread has ended, and no executor can be imported any more.
        return os.cpu_count() or 1
    return int(cpu_count())


def default_threads() -> int:
    """One for each usable core, or fewer if `OMP_NUM_THREADS` says so, as launchers of jobs do."""
    # It may be a list, with a count for each level of nesting. Like OpenMP, this ignores nonsense.
    asked = re.fullmatch(r"\s*0*([1-9][0-9]{0,8})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return min(int(asked[1]), usable_cores()) if asked else usable_cores()
