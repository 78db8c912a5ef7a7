"""What float and quantized pools share."""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Op, Shape, Tensor, dims
from qnn.op.support import window


@attrs.frozen
class PoolGeometry(Op):
    """A window of `size` over NHWC data. `padding` is top, left, bottom, right."""

    size: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)

    def result_shape(self, x: Tensor) -> Shape:
        image = window.output_size(
            x.shape[1:3], self.size, self.strides, self.dilation, self.padding
        )
        return (x.shape[0], *image, x.shape[3])

    def padded_taps(self, x: Array, padding: Shape, fill: float) -> list[Array]:
        widths = [dims.static(pair) for pair in window.pad_widths(padding)]
        padded = np.pad(x, widths, constant_values=fill)
        return [seen for _, _, seen in window.taps(padded, self.size, self.strides, self.dilation)]
