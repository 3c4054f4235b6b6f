"""Tensors that have lost their place in a module, so that traces which hold them are stale."""

from collections.abc import Iterable

from pullback.tensors.core import Tensor


class _Replacements:
    def __init__(self) -> None:
        self.count = 0
        # By id. An entry that outlives its tensor is older than any trace of the next with that id.
        self._when: dict[int, int] = {}

    def note(self, tensors: Iterable[Tensor]) -> None:
        self._when.update(dict.fromkeys(map(id, tensors), self.count + 1))
        self.count += 1

    def any_since(self, count: int, ids: Iterable[int]) -> bool:
        return any(self._when.get(key, 0) > count for key in ids)


replacements = _Replacements()
