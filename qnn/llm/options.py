"""Checks of the numbers that callers pass."""

import math
import numbers

import numpy as np

from qnn.dtypes import Array
from qnn.errors import InputError


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or not least <= (number := int(value)) <= most:  # type: ignore[call-overload]
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}; expected an integer {limits}")
    return int(number)


def real_number(name: str, value: object, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most or math.isinf(value):
        limits = "that is not negative" if most == math.inf else f"from 0 to {most}"
        raise InputError(f"{name} is {value!r}; expected a number {limits}")
    return float(value)


def token_ids(tokens: object, vocabulary: int) -> Array:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"the tokens are {repr(tokens)[:60]}; expected a list of integers")
    if (outside := (ids < 0) | (ids >= vocabulary)).any():
        raise InputError(f"there is no token {ids[outside][0]}; ids go from 0 to {vocabulary - 1}")
    return ids.astype(np.int32)
