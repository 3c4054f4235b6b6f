"""Integers that compare as values sort: NaN is the highest, and the two zeros are equal."""

from pullback import lang
from pullback.dtypes import DType, int32, int64, integer_range
from pullback.lang import Value


def key_dtype(dtype: DType) -> DType:
    return int64 if dtype.itemsize == 8 else int32


def key_of(x: Value) -> Value:
    dtype = key_dtype(x.dtype)
    if not x.dtype.is_floating_point:
        return x.to(dtype)
    bits, highest = x.bitcast(dtype), integer_range(dtype)[1]
    return lang.where(lang.isnan(x), highest, lang.where(bits < 0, -(bits & highest), bits))


def value_of(key: Value, dtype: DType) -> Value:
    """The reverse of `key_of`, for a value of the register type `dtype`."""
    if not dtype.is_floating_point:
        return key.to(dtype)
    return lang.where(key < 0, -key | integer_range(key.dtype)[0], key).bitcast(dtype)


def turned(x: Value) -> Value:
    """Reverses the order, and undoes itself. NaN stays NaN, and so the highest."""
    return -x if x.dtype.is_floating_point else ~x
