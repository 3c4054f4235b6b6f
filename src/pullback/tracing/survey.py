"""Finding all the Python state that a function can read while it is traced.

Each of the user's functions is noted as it first starts, before it can change anything. From the
function and its arguments the survey follows the cells and globals of those that have started, the
attributes whose names stand in their code, and all that containers hold.
"""

from __future__ import annotations

import collections
import functools
import gc
import io
import operator
import sys
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pullback.autodiff.live import LiveDict, Stateful
from pullback.autodiff.varying import Varying
from pullback.dtypes import DType
from pullback.tensors.core import Tensor
from pullback.tracing.guards import ABSENT, SCALARS, Place
from pullback.tracing.hazards import Hazards
from pullback.tracing.namespaces import ANY_NAME, Judge, Namespace, judge_attributes, judge_library
from pullback.tracing.reach import Author, Reach, author_of, reach_of

_LEAVES = Tensor, DType, np.generic, np.dtype, np.ufunc, slice, types.CodeType
_PRINTERS = ("logging", "rich", "threading", "tqdm", "_pytest")
"""Packages whose objects change as they print or wait, which no result depends on."""
_WRAPPED = "__func__", "__self__", "__wrapped__", "fget", "fset", "func", "args", "keywords"
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, staticmethod,
             classmethod, property, functools.partial, functools.partialmethod,
             functools.cached_property)  # fmt: skip
_COPIED_BYTES = 1 << 16
"""A larger array is known by its checksum."""


class Survey:
    """The places that a trace can read, with what they held before it."""

    def __init__(self, own: Collection[int]) -> None:
        """`own` has the ids of the copies of containers that the trace is given."""
        self.places: list[Place] = []
        self.unguarded: list[Place] = []
        """Those in copies, which matter only if the trace changes them."""
        self.namespaces: list[tuple[Namespace, object]] = []
        """Each with its owner."""
        self.containers: list[tuple[str, Any, Any]] = []
        """Each with its label, and a copy from before the trace."""
        self.hazards = Hazards()
        self.own = own
        self._seen: dict[int, tuple[object, str]] = {}
        self._pending: list[tuple[object, str]] = []
        self._attributes = {"forward"}
        self._started: set[types.CodeType] = set()
        self._idle: dict[types.CodeType, list[types.FunctionType]] = collections.defaultdict(list)
        self._globals: dict[int, tuple[Namespace, set[str]]] = {}
        self._known_code: set[types.CodeType] = set()
        """That of the functions that have been found, or that one which has started can define."""
        self._slotted: list[tuple[object, str, set[str]]] = []
        self._authors: dict[int, tuple[Author, object]] = {}

    def add(self, value: object, label: str) -> None:
        self._pending.append((value, label))
        self._walk()

    def author(self, namespace: Mapping[str, Any]) -> Author:
        if id(namespace) not in self._authors:
            self._authors[id(namespace)] = author_of(namespace), namespace
        return self._authors[id(namespace)][0]

    def label_of(self, value: object) -> str | None:
        """None unless it is from outside the trace."""
        return self._seen.get(id(value), (None, None))[1]

    def note(self, frame: types.FrameType, author: Author) -> None:
        """A function has started."""
        code = frame.f_code
        if code in self._started:
            return
        if author is Author.LIBRARY and not self._works_on_state(frame):
            return
        self._started.add(code)
        reach = reach_of(code)
        is_open = author is Author.USER and reach.has_any_attribute
        new = (reach.attributes - {ANY_NAME}).union([ANY_NAME] * is_open) - self._attributes
        self._attributes |= new
        if author is Author.USER:
            self._note_globals(frame.f_globals, reach)
            self._note_closures(code)
        if new:
            for namespace, owner in [*self.namespaces]:
                if namespace.prefix:
                    self._take(namespace, owner)
            for slotted in self._slotted:
                self._take_slots(*slotted)
        self._walk()

    def _works_on_state(self, frame: types.FrameType) -> bool:
        """Whether it is a method of an object from outside."""
        code = frame.f_code
        return bool(code.co_argcount and self.label_of(frame.f_locals.get(code.co_varnames[0])))

    def mentions(self, name: str) -> bool:
        return name in self._attributes or any(name in x for _, x in self._globals.values())

    def matters(self, place: Place) -> bool:
        """A special method, such as `__repr__`, counts only if it has run."""
        is_special = place.label.endswith("__") and isinstance(place.value, types.FunctionType)
        return not is_special or place.value.__code__ in self._started

    # The walk.

    def _walk(self) -> None:
        while self._pending:
            value, label = self._pending.pop()
            kind = type(value)
            if kind in SCALARS or kind is Varying or issubclass(kind, _LEAVES):
                continue
            if id(value) not in self._seen and str(kind.__module__).split(".")[0] not in _PRINTERS:
                self._seen[id(value)] = value, label
                self._visit(value, label)

    def _visit(self, value: Any, label: str) -> None:
        if self.hazards.note(value, label) or isinstance(value, io.IOBase):
            return
        if isinstance(value, np.ndarray):
            self._place(value, label, functools.partial(_fingerprint, value))
        elif isinstance(value, types.ModuleType):
            self._visit_module(value, label)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, _WRAPPERS):
            self._pending += [(getattr(value, name, None), label) for name in _WRAPPED]
        else:
            self._visit_items(value, label)
            self._visit_attributes(value, label)

    def _visit_items(self, value: Any, label: str) -> None:
        if isinstance(value, tuple | frozenset):
            self._pending += [(item, f"{label}[{at}]") for at, item in enumerate(value)]
        elif isinstance(value, set | bytearray):
            self._place(value, label, functools.partial(tuple, value))
            self._pending += [(item, f"an item of {label}") for item in value]
        elif isinstance(value, dict):
            self._visit_dict(value, label)
        elif isinstance(value, list | collections.deque):
            self._note_container(value, label, [*value])
            for at in range(len(value)):
                self._item(value, at, f"{label}[{at}]")
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, label)
        elif hasattr(type(value), "__dlpack__") and hasattr(type(value), "_version"):
            self._place(value, label, functools.partial(getattr, value, "_version"))  # PyTorch's.

    def _visit_dict(self, value: dict[Any, Any], label: str) -> None:
        self._note_container(value, label, dict(dict.items(value)))
        for key in [*dict.keys(value)]:
            if not (isinstance(value, LiveDict) and value.is_live(key)):
                self._item(value, key, f"{label}[{repr(key) if type(key) in SCALARS else '...'}]")
                self._pending.append((key, f"a key of {label}"))
        if isinstance(value, collections.OrderedDict):
            self._place(value, label, functools.partial(tuple, value))

    def _note_container(self, value: Any, label: str, copy: Any) -> None:
        if not isinstance(value, LiveDict):  # Its new options are the script's to add.
            self.containers.append((label, value, copy))
            self._place(value, label, functools.partial(len, value), is_size=True)

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        if self.author(function.__globals__) is not Author.USER:  # It may wrap one of the user's.
            cells = (_contents(cell) for cell in function.__closure__ or ())
            self._pending += [(x, label) for x in cells if callable(x)]
            return
        self._known_code.add(function.__code__)
        if function.__code__ in self._started:
            self._note_closure(function)
        else:
            self._idle[function.__code__].append(function)

    def _note_closures(self, code: types.CodeType) -> None:
        """Those of the functions that have this code."""
        self._known_code.update(x for x in code.co_consts if isinstance(x, types.CodeType))
        if code.co_freevars and code not in self._known_code:  # It came by a way that is hidden.
            self._idle[code] += [x for x in gc.get_referrers(code) if type(x) is types.FunctionType]
        for function in self._idle.pop(code, ()):
            self._note_closure(function)

    def _note_closure(self, function: types.FunctionType) -> None:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for name, cell in zip(names, cells, strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell, name
                if _contents(cell) is not ABSENT:
                    self._attribute(cell, "cell_contents", name)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pending += [(x, f"a default of {function.__name__}") for x in defaults]

    def _note_globals(self, names: dict[str, Any], reach: Reach) -> None:
        if id(names) not in self._globals:
            named = set[str]()
            self._globals[id(names)] = self._open("", names, lambda name, _: name in named), named
        namespace, wanted = self._globals[id(names)]
        wanted |= reach.globals
        self._take(namespace, None)
        self._pending += [(sys.modules.get(name), name) for name in reach.imports]

    def _visit_module(self, module: types.ModuleType, label: str) -> None:
        author = self.author(vars(module))
        if author is Author.USER:
            self._open(f"{label}.", vars(module), judge_attributes(module, self._attributes))
        elif author is Author.LIBRARY and module is not sys:
            self._open(f"{label}.", vars(module), judge_library(self._attributes))

    def _visit_class(self, kind: type) -> None:
        self._pending += [(base, base.__name__) for base in kind.__bases__]
        module = sys.modules.get(kind.__module__)
        if module is None or self.author(vars(module)) is Author.USER:
            self._open(
                f"{kind.__name__}.", vars(kind), judge_attributes(kind, self._attributes), kind
            )

    def _visit_attributes(self, value: Any, label: str) -> None:
        self._pending.append((type(value), type(value).__name__))
        if type(names := _own_names(value)) is dict:
            self._open(f"{label}.", names, judge_attributes(value, self._attributes), value)
        slots = {
            name
            for base in type(value).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }
        if slots:
            self._slotted.append((value, label, slots))
            self._take_slots(value, label, slots)

    def _open(self, prefix: str, names: Any, is_read: Judge, owner: object = None) -> Namespace:
        namespace = Namespace(prefix, names, is_read)
        self.namespaces.append((namespace, owner))
        if not isinstance(owner, types.FunctionType):  # They are many, and gain no attributes.
            size = self._place(owner, prefix[:-1], functools.partial(len, names), is_size=True)
            size.is_harmless = lambda: not namespace.added()
        self._take(namespace, owner)
        return namespace

    def _take(self, namespace: Namespace, owner: object) -> None:
        for name in namespace.take():
            label = f"{namespace.prefix}{name}"
            if isinstance(owner, type):
                read = functools.partial(namespace.names.get, name, ABSENT)
                self._place(owner, label, read, name, functools.partial(setattr, owner, name))
            else:
                place = self._item(namespace.names, name, label, owner)
                place.is_buffer = isinstance(owner, Stateful) and owner._is_buffer(name)

    def _take_slots(self, value: object, label: str, slots: set[str]) -> None:
        for name in [x for x in slots if ANY_NAME in self._attributes or x in self._attributes]:
            slots.remove(name)
            self._attribute(value, name, f"{label}.{name}")

    # Places.

    def _item(self, holder: Any, key: Any, label: str, owner: object = None) -> Place:
        if isinstance(holder, dict):  # A subclass's own methods might add the key, or be live.
            read = functools.partial(dict.get, holder, key, ABSENT)
            write = functools.partial(dict.__setitem__, holder, key)
        else:
            read = functools.partial(operator.getitem, holder, key)
            write = functools.partial(operator.setitem, holder, key)
        return self._place(holder, label, read, key, write, owner)

    def _attribute(self, holder: object, name: str, label: str) -> None:
        read = functools.partial(getattr, holder, name, ABSENT)
        self._place(holder, label, read, name, functools.partial(object.__setattr__, holder, name))

    def _place(
        self,
        holder: object,
        label: str,
        read: Callable[[], Any],
        key: Any = None,
        write: Callable[[Any], None] | None = None,
        owner: object = None,
        is_size: bool = False,
    ) -> Place:
        place = Place(label, read, read(), write and (id(holder), key), write, is_size)
        is_own = id(holder) in self.own or id(owner) in self.own
        (self.unguarded if is_own else self.places).append(place)
        if write is not None:
            self._pending.append((place.value, label))
        return place


def _own_names(value: object) -> object:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _fingerprint(array: np.ndarray[Any, Any]) -> object:
    if array.nbytes <= _COPIED_BYTES or array.dtype.hasobject:
        return array.tobytes()
    if isinstance(array, np.memmap) and not array.flags.writeable:  # It may be far larger than RAM.
        return None
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8))  # type: ignore[arg-type]
