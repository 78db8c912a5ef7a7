"""A stable sort of rows in n log n steps, out of primitives that work on whole tensors."""

from qnn import dtypes
from qnn.dtypes import INT32, INT64
from qnn.ir import Shape, Size, Value, dims
from qnn.op.builder import Builder

#: Runs of this many keys are sorted by counting, before any are merged.
_RUN = 16
#: A merge is cut into pieces of this many results, each of which finds its start by bisection.
#: That takes fewer steps than the piece does, so a pass stays linear.
_PIECE = 2 * _RUN
_MOST_IN_GROUP = 16
_MOST_FOLDS = 2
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


def sorting_order(b: Builder, keys: Value, count: Size) -> Value:
    """The int32 indices of the `count` least of each row of int32 or int64, in rising order."""
    size = keys.shape[1]
    if keys.dtype == INT64:
        order = sorting_order(b, b.cast(keys, INT32) ^ dtypes.int_range(INT32)[0], size)
        upper = along_rows(b, b.cast(keys >> 32, INT32), order)
        return along_rows(b, order, sorting_order(b, upper, count))
    # With its index in the low half, each key differs from all others.
    return b.cast(_least(b, b.cast(keys, INT64) << 32 | b.iota(size, INT64), count, ()), INT32)


def _least(b: Builder, keys: Value, count: Size, folds: Shape) -> Value:
    """The least of k groups' least keys are in those groups, so few others need to be sorted.

    A group is a column of the row, once that is folded. It has been already, to the widths `folds`.
    """
    rows, size = keys.shape
    depth = dims.minimum(dims.maximum(size // (8 * dims.maximum(count, 1)), 1), _MOST_IN_GROUP)
    if depth != 1 and count != size and len(folds) < _MOST_FOLDS:
        width = (size + depth - 1) // depth
        keys = b.pad(keys, [(0, 0), (0, depth * width - size)], _LAST)
        heads = b.reduce("min", b.reshape(keys, (rows, depth, width)), [1])
        folds = (*folds, width)
        columns = b.cast(_least(b, b.reshape(heads, (rows, width)), count, folds), INT32)
        for each in (b.size(fold, INT32) for fold in folds):
            columns = columns - columns / each * each
        members = b.reshape(columns, (rows, count, 1)) + b.iota(depth) * b.size(width, INT32)
        keys = along_rows(b, keys, b.reshape(members, (rows, count * depth)))
    return b.slice(_sorted(b, keys), 1, 0, count)


def _sorted(b: Builder, packed: Value) -> Value:
    rows, size = packed.shape
    if isinstance(size, int) and size <= _PIECE:
        return _by_counting(b, packed)
    padded = (size + _PIECE - 1) // _PIECE * _PIECE
    packed = b.pad(packed, [(0, 0), (0, padded - size)], _LAST)
    runs = b.reshape(
        _by_counting(b, b.reshape(packed, (rows * padded // _RUN, _RUN))), packed.shape
    )
    passes = _doublings(size, _RUN)

    def merge(carries: list[Value], steps: list[Value], _: list[Value]) -> _Step:
        return [_merged(b, carries[0], _RUN << steps[0], passes)], []

    (merged,), _ = b.scan(merge, [runs], [b.iota(passes)])
    return merged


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
    smaller = b.cast(b.lt(b.reshape(columns, (size, 1, rows)), columns), INT32)
    places = b.reduce("sum", smaller, [0]) + b.iota(rows) * b.size(size, INT32)
    # Only the padding has equal keys, and it stays where it is not written over.
    flat = (rows * size,)
    found = b.broadcast(b.const(_LAST, INT64), flat)
    return b.reshape(
        b.scatter(found, b.reshape(places, flat), b.reshape(columns, flat), 0), keys.shape
    )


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

    def read(keys: Value, at: Value, stop: Value) -> Value:
        """Past its end, a run has the greatest key."""
        return b.gather(keys, b.select(b.lt(at, stop), at, b.size(rows * size, INT32)), 0)

    def bisect(carries: list[Value], _: list[Value], given: list[Value]) -> _Step:
        (low, high), (keys, middle, last, total) = carries, given
        probe = low + (high - low >> 1)
        other = read(keys, total - probe - 1, last)
        more = b.le(read(keys, probe, middle), other) & b.lt(low, high)
        return [b.select(more, probe + 1, low), b.select(more, high, probe)], []

    def take(carries: list[Value], _: list[Value], given: list[Value]) -> _Step:
        (left, right, one, other), (keys, middle, last) = carries, given
        is_left = b.le(one, other)
        left, right = left + b.cast(is_left, INT32), right + b.cast(is_left ^ True, INT32)
        new = read(keys, b.select(is_left, left, right), b.select(is_left, middle, last))
        heads = b.select(is_left, new, one), b.select(is_left, other, new)
        return [left, right, *heads], [b.min(one, other)]

    # A piece's places in the two runs add up to this.
    total = own + middle
    bounds = [b.max(first, total - last), b.min(own, middle)]
    (left, _), _ = b.scan(bisect, bounds, [], [*given, total], length=passes + _RUN.bit_length())
    heads = read(given[0], left, middle), read(given[0], total - left, last)
    _, (keys,) = b.scan(take, [left, total - left, *heads], [], given, length=_PIECE)
    return b.reshape(b.transpose(keys, (1, 0)), runs.shape)
