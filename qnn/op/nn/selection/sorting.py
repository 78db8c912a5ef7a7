"""A stable sort of rows in n log n steps, out of primitives that work on whole tensors."""

from qnn import dtypes
from qnn.dtypes import INT32, INT64
from qnn.ir import Size, Value, dims
from qnn.op.builder import Builder

#: Runs of this many keys are sorted by counting, before any are merged.
_RUN = 16
#: A merge is cut into pieces of this many results, each of which finds its start by bisection.
#: That takes fewer steps than the piece does, so a pass stays linear.
_PIECE = 2 * _RUN
_LAST = dtypes.qmax(INT64)

_Step = tuple[list[Value], list[Value]]


def ordered_keys(b: Builder, x: Value) -> Value:
    """int32 or int64 that compare as x does. NaNs are equal, and greater than all numbers."""
    if x.dtype.itemsize < 4 or x.dtype.kind == "i":
        return b.cast(x, INT64 if x.dtype == INT64 else INT32)
    bits = b.bitcast(x, INT32 if x.dtype.itemsize == 4 else INT64)
    low, high = dtypes.int_range(bits.dtype)
    if x.dtype.kind == "u":
        return bits ^ low
    return b.select(b.ne(x, x), high, b.select(b.lt(bits, 0), low - bits, bits))


def sorting_order(b: Builder, keys: Value) -> Value:
    """The int32 indices that put each row of an int32 or int64 matrix in rising order."""
    if keys.dtype == INT64:
        order = sorting_order(b, b.cast(keys, INT32) ^ dtypes.int_range(INT32)[0])
        upper = along_rows(b, b.cast(keys >> 32, INT32), order)
        return along_rows(b, order, sorting_order(b, upper))
    rows, size = keys.shape
    # With its index in the low half, each key differs from all others.
    packed = b.cast(keys, INT64) << 32 | b.iota(size, INT64)
    if isinstance(size, int) and size <= _PIECE:
        return b.cast(_by_counting(b, packed), INT32)
    padded = (size + _PIECE - 1) // _PIECE * _PIECE
    packed = b.pad(packed, [(0, 0), (0, padded - size)], _LAST)
    runs = b.reshape(
        _by_counting(b, b.reshape(packed, (rows * padded // _RUN, _RUN))), packed.shape
    )
    passes = _doublings(size, _RUN)

    def merge(carries: list[Value], steps: list[Value], _: list[Value]) -> _Step:
        return [_merged(b, carries[0], _RUN << steps[0], passes)], []

    (merged,), _ = b.scan(merge, [runs], [b.iota(passes)])
    return b.cast(b.slice(merged, 1, 0, size), INT32)


def along_rows(b: Builder, x: Value, indices: Value) -> Value:
    """The elements of each row of a matrix at the indices in the same row of another."""
    rows, size = x.shape
    starts = b.reshape(b.iota(rows) * b.size(size, INT32), (rows, 1))
    return b.gather(b.reshape(x, (rows * size,)), starts + indices, 0)


def _doublings(size: Size, start: int) -> Size:
    """How often `start` must double to reach `size`."""
    ends = (start << shift for shift in range(32 - start.bit_length()))
    return sum(dims.minimum(dims.maximum(size - end, 0), 1) for end in ends)


def _by_counting(b: Builder, keys: Value) -> Value:
    """Sort short rows. A key goes to the place that the number of smaller keys says."""
    rows, size = keys.shape
    columns = b.transpose(keys, (1, 0))
    each = b.reshape(columns, (size, 1, rows))
    places = b.reduce("sum", b.cast(b.lt(each, columns), INT32), [0])
    here = b.eq(b.reshape(places, each.shape), b.reshape(b.iota(size), (size, 1)))
    found = b.reduce("min", b.select(here, each, _LAST), [0])
    return b.transpose(b.reshape(found, columns.shape), (1, 0))


def _merged(b: Builder, runs: Value, width: Value, passes: Size) -> Value:
    """Merge each two neighbouring runs of `width` keys. A row's last run may be short."""
    rows, size = runs.shape
    pieces, end = size // _PIECE, b.size(size, INT32)
    own = b.iota(pieces) * _PIECE
    first = own & (0 - 2 * width)
    origins = b.reshape(b.iota(rows) * end, (rows, 1))
    ends = [first, b.min(first + width, end), first + b.min(2 * width, end - first), own]
    first, middle, last, own = (b.reshape(origins + each, (rows * pieces,)) for each in ends)
    given = [b.pad(b.reshape(runs, (rows * size,)), [(0, 1)], _LAST), middle, last]

    def takes_left(left: Value, right: Value, given: list[Value]) -> tuple[Value, Value]:
        keys, middle, last = given[:3]
        one, other = (
            b.select(b.lt(at, stop), b.gather(keys, b.max(at, 0), 0), _LAST)
            for at, stop in ((left, middle), (right, last))
        )
        return b.le(one, other) & b.lt(left, middle), b.min(one, other)

    def bisect(carries: list[Value], _: list[Value], given: list[Value]) -> _Step:
        low, high = carries
        probe = low + (high - low >> 1)
        more = takes_left(probe, given[3] - probe - 1, given)[0] & b.lt(low, high)
        return [b.select(more, probe + 1, low), b.select(more, high, probe)], []

    def take(carries: list[Value], _: list[Value], given: list[Value]) -> _Step:
        is_left, key = takes_left(carries[0], carries[1], given)
        step = b.cast(is_left, INT32)
        return [carries[0] + step, carries[1] + 1 - step], [key]

    # A piece's places in the two runs add up to this.
    total = own + middle
    bounds = [b.max(first, total - last), b.min(own, middle)]
    (left, _), _ = b.scan(bisect, bounds, [], [*given, total], length=passes + _RUN.bit_length())
    _, (keys,) = b.scan(take, [left, total - left], [], given, length=_PIECE)
    return b.reshape(b.transpose(keys, (1, 0)), runs.shape)
