"""Turns what a caller passes into dense arrays of the inputs' own dtypes."""

from collections.abc import Mapping, Sequence

import numpy as np

from qnn import dtypes
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Value
from qnn.resources import refusing_when_memory_ends


def in_order(inputs: Sequence[Value], named: Mapping[str, object]) -> list[object]:
    """Return the entries of `named` in the order of `inputs`."""
    if not isinstance(named, Mapping):
        raise InputError(f"run takes a dict of arrays by name, not a {type(named).__name__}")
    if len(named) != len(inputs) or not all(value.name in named for value in inputs):
        raise InputError(f"got the inputs {list(named)}; the model takes {_describe(inputs)}")
    return [named[value.name] for value in inputs]


def as_arrays(inputs: Sequence[Value], given: Sequence[object]) -> list[Array]:
    """Return one aligned, row-major array for each input. Shapes are not checked."""
    if len(given) == 1 and isinstance(given[0], Mapping):
        raise InputError("got a dict; pass arrays in input order, or call model.run with the dict")
    if len(given) != len(inputs):
        count = "1 input" if len(given) == 1 else f"{len(given)} inputs"
        raise InputError(f"got {count}; the model takes {len(inputs)}: {_describe(inputs)}")
    return [_as_array(value, each) for value, each in zip(inputs, given, strict=True)]


def _describe(inputs: Sequence[Value]) -> str:
    return ", ".join(f"{value.name!r} ({value.dtype} {value.shape})" for value in inputs) or "none"


def _as_array(value: Value, given: object) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {value.name!r} is not an array: {error}") from None
    if array.dtype != value.dtype:
        with refusing_when_memory_ends():
            array = _convert(value, array, given)
    if not (array.flags.c_contiguous and array.flags.aligned):
        with refusing_when_memory_ends():
            array = array.copy()
    # Equal dtypes can be different objects, as C's long and long long are.
    return array if array.dtype is value.dtype else array.view(value.dtype)


def _convert(value: Value, array: Array, given: object) -> Array:
    found, wanted = array.dtype, value.dtype
    if found.kind not in "biuf":
        kind = f"has the dtype {found}" if array is given else f"is a {type(given).__name__}"
        raise InputError(f"input {value.name!r} {kind}; expected an array of {wanted}")
    # Python's own numbers have no dtype that could be the wrong one.
    untyped = type(given) in (list, tuple, range, int)
    if wanted.kind == "f":
        convertible = found.kind == "f" or untyped
    elif untyped and wanted.kind in "iu" and found.kind in "iu":
        _require_in_range(value, array)
        convertible = True
    else:
        convertible = found.newbyteorder("=") == wanted or (untyped and array.size == 0)
    if not convertible:
        raise InputError(
            f"input {value.name!r} has the dtype {found.name}; expected {wanted}. "
            + _advice(value, array)
        )
    with np.errstate(over="ignore"):
        return array.astype(wanted, order="C")


def _require_in_range(value: Value, array: Array) -> None:
    low, high = dtypes.int_range(value.dtype)
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise InputError(
            f"input {value.name!r} holds {outside[0]}; {value.dtype} takes {low} to {high}"
        )


def _advice(value: Value, array: Array) -> str:
    qtype, cast = value.qtype, f"astype(np.{value.dtype})"
    if array.dtype.kind != "f" or value.dtype.kind == "b":
        return f"If the values are right as they are, convert them with x.{cast}"
    if qtype is None:
        return f"It has no scale to quantize by; convert whole numbers with x.{cast}"
    method = "the input's qtype.from_real(x)"
    if qtype.channels is not None:
        return f"Quantize real values first, with {method}"
    low, high = dtypes.int_range(value.dtype)
    return (
        f"Quantize real values first, with scale {qtype.scale:.9g} and zero point "
        f"{qtype.zero_point}: np.clip(np.round(x / scale) + zero_point, {low}, {high}).{cast}, "
        f"or {method}"
    )


def as_seed(seed: object, is_random: bool) -> Array:
    """The state that a seed gives a model's random operators."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise InputError(f"seed is {seed!r}; expected an integer from 0 to 2**64 - 1")
    if not is_random:
        raise InputError("seed is given, but the model draws no random numbers")
    return np.array(seed, np.uint64).view(np.int64)
