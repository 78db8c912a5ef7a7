"""The geometry of a window that slides over the height and width of an NHWC tensor."""

from collections.abc import Iterator, Sequence

from qnn.dtypes import Array
from qnn.errors import GraphError
from qnn.ir import Shape, Size, dims
from qnn.op.support.checks import require


def output_size(
    image: Sequence[Size],
    window: Sequence[Size],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[Size] = (0, 0, 0, 0),
) -> Shape:
    """Return (height, width) of the result. `padding` is top, left, bottom, right."""
    for role, pair in (("the window", window), ("strides", strides), ("dilation", dilation)):
        positive = all(dims.may_be_at_most(1, size) for size in pair)
        require(len(pair) == 2 and positive, role, tuple(pair), "two positive integers")
    usable = len(padding) == 4 and all(dims.may_be_at_most(0, p) for p in padding)
    require(usable, "padding", tuple(padding), "top, left, bottom, right, none negative")
    sizes = []
    for axis in range(2):
        padded = image[axis] + padding[axis] + padding[axis + 2]
        span = (window[axis] - 1) * dilation[axis] + 1
        slack = padded - span
        if not dims.may_be_at_most(span, padded):
            side = ("height", "width")[axis]
            raise GraphError(f"the window spans {span}, but the padded {side} of x is {padded}")
        sizes.append(slack // strides[axis] + 1)
    return tuple(sizes)


def same_padding(
    image: Sequence[Size], window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Shape:
    """The padding that gives ceil(size / stride) outputs, with the odd cell last."""
    totals = []
    for size, taps, stride, gap in zip(image, window, strides, dilation, strict=True):
        outputs = (size + stride - 1) // stride
        totals.append(dims.maximum((outputs - 1) * stride + (taps - 1) * gap + 1 - size, 0))
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))


def padding_name(
    image: Sequence[Size],
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[Size],
) -> str | None:
    """Which of VALID and SAME gives the same windows as `padding`, if either does."""
    size = output_size(image, window, strides, dilation, padding)
    axes = zip(image, size, window, strides, dilation, strict=True)
    # No window reaches past the image if the last one starts in time.
    spare = [old - (new - 1) * step - (taps - 1) * gap - 1 for old, new, taps, step, gap in axes]
    if not any(padding) or (
        not any(padding[:2]) and all(isinstance(n, int) and n >= 0 for n in spare)
    ):
        return "VALID"
    same = same_padding(image, window, strides, dilation)
    alike = same[:2] == tuple(padding[:2])
    return "SAME" if alike and output_size(image, window, strides, dilation, same) == size else None


def pad_widths(padding: Sequence[Size]) -> tuple[tuple[Size, Size], ...]:
    """Turn top, left, bottom, right into a (before, after) pair for each NHWC axis."""
    top, left, bottom, right = padding
    return ((0, 0), (top, bottom), (left, right), (0, 0))


def taps(
    x: Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[int, int, Array]]:
    """Yield each tap's row and column, and what it sees of `x` at every output position."""
    height, width = dims.static(output_size(x.shape[1:3], window, strides, dilation))
    for row in range(window[0]):
        for column in range(window[1]):
            seen = x[:, row * dilation[0] :: strides[0], column * dilation[1] :: strides[1]]
            yield row, column, seen[:, :height, :width]
