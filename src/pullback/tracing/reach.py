"""What a piece of Python code can read, and whose code it is."""

import dis
import enum
import functools
import sysconfig
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUR_APPLICATION = ("pullback.align", "pullback.cli")
_ANY_ATTRIBUTE = frozenset({"getattr", "setattr", "vars", "__dict__", "asdict", "attrgetter"})


class Author(enum.Enum):
    USER = "Its globals, cells and attributes are guarded"
    LIBRARY = "Only the attributes that it reads of the user's objects are guarded"
    ENGINE = "It reads what may change through `autodiff.live`"


def author_of(namespace: Mapping[str, Any]) -> Author:
    """That of the module with these globals. One that is installed but uses us is the user's."""
    name, path = namespace.get("__name__"), namespace.get("__file__")
    if _is_ours(name):
        return Author.USER if str(name).startswith(_OUR_APPLICATION) else Author.ENGINE
    origin = getattr(namespace.get("__spec__"), "origin", None)
    is_installed = isinstance(path, str) and (
        path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path
    )
    if not (is_installed or origin in ("built-in", "frozen")):
        return Author.USER
    return Author.USER if any(map(_comes_from_us, [*namespace.values()])) else Author.LIBRARY


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == "pullback"


def _comes_from_us(value: object) -> bool:
    if type(value) is types.ModuleType:
        return _is_ours(vars(value).get("__name__"))
    return issubclass(type(value), type | types.FunctionType) and _is_ours(value.__module__)


class Reach(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    """Its texts count too, since `getattr`, `hasattr` and `format` take names as text."""
    imports: frozenset[str]
    has_any_attribute: bool


@functools.lru_cache(4096)
def reach_of(code: types.CodeType) -> Reach:
    texts = {x for x in code.co_consts if type(x) is str}
    named, attributes, imports = set[str](), set(texts), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            (named if is_global else attributes).add(instruction.argval)
    named |= texts if "globals" in named else set()
    is_open = not _ANY_ATTRIBUTE.isdisjoint(code.co_names)
    return Reach(frozenset(named), frozenset(attributes), frozenset(imports), is_open)
