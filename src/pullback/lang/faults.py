"""What a kernel can find wrong with the values that it is given; see `Builder.require`.

A fault goes by the function that the user called. Its code, which a kernel leaves in its device's
flag, is its place in the table, counted from 1.
"""

from pullback.errors import DomainError, IndexingError, PullbackError, ZeroDivisorError

_INDEX = IndexingError, "an index is out of range: it is negative, or past the end of its axis"
_CLASS = IndexingError, "a class is out of range: it is negative, or not below the count of classes"
_TARGET = IndexingError, f"{_CLASS[1]}, and is not ignore_index"
_BOX = IndexingError, "a box's batch index is out of range: it must be the number of an image"
_DIVISOR = ZeroDivisorError, "an integer is divided by 0"

_FAULTS: dict[str, tuple[type[PullbackError], str]] = {
    "indexing": (IndexingError, "an index is out of range: it is past either end of its axis"),
    "gather": _INDEX,
    "index_select": _INDEX,
    "scatter_add": _INDEX,
    "index_add": _INDEX,
    "embedding": (IndexingError, "an index is out of range: it must be a row of the weight"),
    "one_hot": _CLASS,
    "cross_entropy": _TARGET,
    "nll_loss": _TARGET,
    "roi_align": _BOX,
    "roi_pool": _BOX,
    "binary_cross_entropy": (DomainError, "the input and the target must lie between 0 and 1"),
    "div": _DIVISOR,
    "floor_divide": _DIVISOR,
    "remainder": _DIVISOR,
    "scatter": _INDEX,
    "scatter_reduce": _INDEX,
    "linalg": (DomainError, "a matrix is singular, so it has no inverse"),
    "quantile": (DomainError, "q must lie between 0 and 1"),
    "multinomial": (DomainError, "weights must be finite and not negative, with a sum above 0"),
}


def fault_code(caller: str) -> int:
    return list(_FAULTS).index(caller) + 1


def fault_caller(code: int) -> str:
    return list(_FAULTS)[code - 1]


def fault_error(caller: str, note: str = "") -> PullbackError:
    kind, rule = _FAULTS[caller]
    error = kind()
    error.args = (f"{caller}: {rule}{note}",)  # Not to be named after a later call that finds it.
    return error
