"""Modules that only hold others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from pullback.errors import DTypeError, IndexingError
from pullback.functional.arguments import read_int
from pullback.nn.module import Module, Parameter
from pullback.tensors.core import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]

_T = TypeVar("_T")
_Pairs = Mapping[str, _T] | Iterable[tuple[str, _T]]


class _Container(Module, Generic[_T]):
    _kind: ClassVar[type] = Module

    def _items(self) -> dict[str, _T]:
        return dict(self._own(self._kind))

    def _put(self, name: str, item: _T) -> None:
        if item is None:  # It would not be listed, and later items would move up.
            raise DTypeError(
                f"{type(self).__name__}: cannot hold None; use nn.Identity() or skip it"
            )
        is_plain = self._kind is Parameter and type(item) is Tensor
        self._register(name, Parameter(item) if is_plain else item, self._kind)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._items())


class _List(_Container[_T]):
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
        return type(self)().extend(list(self)[index])

    def __setitem__(self, index: int, item: _T) -> None:
        self._put(self._name_at(index), item)

    def append(self, item: _T, /) -> Self:
        """Adds an item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[_T], /) -> Self:
        """Adds items at the end."""
        number = len(self)
        for item in list(items):
            while str(number) in vars(self):  # A slice of a Sequential keeps its numbers.
                number += 1
            self._put(str(number), item)
        return self

    __iadd__ = extend


class _Modules(_List[Module]):
    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def insert(self, index: int, module: Module) -> Self:
        """Puts a module before position `index`, and numbers all of them again."""
        *modules, module = self.append(module)  # Appending checks it.
        modules.insert(index, module)
        self._renumber(modules)
        return self

    def _renumber(self, modules: list[Module]) -> None:
        for name in self._items():
            delattr(self, name)
        self.extend(modules)


class _Dict(_Container[_T]):
    def update(self, items: _Pairs[_T], /) -> None:
        """Sets items from a dict, or from pairs of a name and an item."""
        for name, item in dict(items).items():
            self._put(name, item)

    def __getitem__(self, name: str) -> _T:
        return self._items()[name]

    def __setitem__(self, name: str, item: _T) -> None:
        self._put(name, item)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, key: str) -> _T:
        """Removes an item, and returns it."""
        item = self[key]
        delattr(self, key)
        return item

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def keys(self) -> Iterable[str]:
        """The names, in order."""
        return self._items().keys()

    def values(self) -> Iterable[_T]:
        """The items, in order."""
        return self._items().values()

    def items(self) -> Iterable[tuple[str, _T]]:
        """Each name with its item."""
        return self._items().items()


class Sequential(_Modules):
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
        """Gives each module the result of the one before."""
        for module in self:
            input = module(input)
        return input


class ModuleList(_Modules):
    """A list whose modules count as parts of the module that holds it."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict[Module]):
    """A dict whose modules count as parts of the module that holds it."""

    def __init__(self, modules: _Pairs[Module] | None = None) -> None:
        self.update(() if modules is None else modules)


class ParameterList(_List[Tensor]):
    """A list of parameters. Plain tensors become parameters."""

    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class ParameterDict(_Dict[Tensor]):
    """A dict of parameters. Plain tensors become parameters."""

    _kind = Parameter

    def __init__(self, parameters: _Pairs[Tensor] | None = None) -> None:
        self.update(() if parameters is None else parameters)
