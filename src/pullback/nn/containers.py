"""Modules that only hold others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from pullback.autodiff import live
from pullback.errors import IndexingError
from pullback.functional.arguments import read_int
from pullback.nn.module import Module, Parameter
from pullback.tensors.core import Tensor

_T = TypeVar("_T")


class _Container(Module, Generic[_T]):
    _kind: ClassVar[type] = Module

    def _items(self) -> dict[str, _T]:
        live.choice(self._read_revision)
        return dict(self._own(self._kind))

    def _put(self, name: str, item: _T) -> None:
        is_plain = self._kind is Parameter and type(item) is Tensor
        self._register(name, Parameter(item) if is_plain else item, self._kind)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._items())


class _List(_Container[_T]):
    def __init__(self, items: Iterable[_T] | None = None) -> None:
        self.extend(() if items is None else items)

    def __iter__(self) -> Iterator[_T]:
        return iter(self._items().values())

    def _name_at(self, index: int) -> str:
        names, position = list(self._items()), read_int(type(self).__name__, "an index", index)
        if not -len(names) <= position < len(names):
            raise IndexingError(f"{type(self).__name__}: no index {index} in {len(names)} items")
        return names[position]

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> "_List[_T]": ...
    def __getitem__(self, index: int | slice) -> "_T | _List[_T]":
        if isinstance(index, slice):
            return self._sliced(index)
        return self._items()[self._name_at(index)]

    def _sliced(self, index: slice) -> "_List[_T]":
        return type(self)(list(self)[index])

    def __setitem__(self, index: int, item: _T) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def _renumber(self, items: list[_T]) -> None:
        for name in self._items():
            delattr(self, name)
        self.extend(items)

    def append(self, item: _T) -> Self:
        return self.extend([item])

    def extend(self, items: Iterable[_T]) -> Self:
        number = len(self)
        for item in list(items):
            while str(number) in vars(self):  # A slice of a Sequential keeps its numbers.
                number += 1
            self._put(str(number), item)
        return self

    __iadd__ = extend

    def insert(self, index: int, item: _T) -> Self:
        *items, item = self.append(item)  # Appending checks it.
        items.insert(index, item)
        self._renumber(items)
        return self


class _Dict(_Container[_T]):
    def __init__(self, items: Mapping[str, _T] | Iterable[tuple[str, _T]] | None = None) -> None:
        self.update(() if items is None else items)

    def update(self, items: Mapping[str, _T] | Iterable[tuple[str, _T]]) -> None:
        for name, item in dict(items).items():
            self._put(name, item)

    def __getitem__(self, name: str) -> _T:
        return self._items()[name]

    def __setitem__(self, name: str, item: _T) -> None:
        self._put(name, item)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> _T:
        item = self[name]
        delattr(self, name)
        return item

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def keys(self) -> Iterable[str]:
        return self._items().keys()

    def values(self) -> Iterable[_T]:
        return self._items().values()

    def items(self) -> Iterable[tuple[str, _T]]:
        return self._items().items()


class Sequential(_List[Module]):
    """Modules that run one after another. They come one by one, or in one dict that names them."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def _sliced(self, index: slice) -> "Sequential":
        return Sequential(dict(list(self._items().items())[index]))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List[Module]):
    """A list whose modules count as parts of the module that holds it."""


class ModuleDict(_Dict[Module]):
    """A dict whose modules count as parts of the module that holds it."""


class ParameterList(_List[Tensor]):
    """A list of parameters. Plain tensors become parameters."""

    _kind = Parameter


class ParameterDict(_Dict[Tensor]):
    """A dict of parameters. Plain tensors become parameters."""

    _kind = Parameter
