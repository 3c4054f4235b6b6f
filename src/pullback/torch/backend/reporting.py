"""What the back end has done with each graph."""

import collections
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")


class Summary(NamedTuple):
    parts: int
    taken: collections.Counter[str]
    """For each function, the nodes that went to pullback."""
    declined: collections.Counter[tuple[str, str]]
    """For each function and reason, the nodes that stayed in PyTorch."""
    refusals: collections.Counter[str]
    """For each reason, the calls of a part that PyTorch ran after all, at other sizes."""


SUMMARIES: collections.deque[Summary] = collections.deque(maxlen=1024)


def _total(counters: Iterable[collections.Counter[_T]]) -> collections.Counter[_T]:
    return sum(counters, collections.Counter())


def compile_report() -> str:
    """What ran where in the graphs that `backend="pullback"` has compiled so far, and why."""
    summaries, lines = [*SUMMARIES], []
    taken = _total(x.taken for x in summaries)
    declined, refusals = (
        _total(x.declined for x in summaries),
        _total(x.refusals for x in summaries),
    )
    parts = sum(summary.parts for summary in summaries)
    lines.append(
        f"graphs: {len(summaries)}; parts: {parts}; "
        f"calls to pullback: {taken.total()}; to PyTorch: {declined.total()}"
    )
    places = [(name, "pullback", count) for name, count in taken.items()]
    places += [(name, f"PyTorch ({why})", count) for (name, why), count in declined.items()]
    lines += [f"{name}: {count} to {place}" for name, place, count in sorted(places)]
    lines += [f"a whole part: {count} to PyTorch ({why})" for why, count in refusals.items()]
    return "\n".join(lines)
