"""From a range of real numbers to a QType, under each schema."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import INT8, INT16, UINT8, UINT16, Array, DType
from qnn.ir import QType

SCHEMAS = ("asymmetric", "symmetric", "symmetric_with_uint8", "symmetric_with_power2_scale")
PRECISIONS = {"int8": INT8, "int16": INT16}

# The product of two scales must still be a normal float32.
_LEAST_SCALE = 2.0**-60


@attrs.frozen
class Schema:
    """Chooses scales and zero points. Scales are float32 numbers, as model files store them."""

    name: str
    dtype: DType
    #: TFLite's 16x8 types: int16 activations are symmetric, and weights are always int8.
    byte_weights: bool = False

    def activation(self, low: ArrayLike, high: ArrayLike, axis: int | None = None) -> QType:
        """The type that covers `low` to `high`, and zero. With an `axis`, they are arrays."""
        low, high = np.minimum(low, 0.0, dtype=float), np.maximum(high, 0.0, dtype=float)
        least, most = dtypes.int_range(self.dtype)
        if self.name == "asymmetric" and not (self.byte_weights and self.dtype == INT16):
            scale = self.usable((high - low) / (most - least))
            return QType(
                self.dtype, scale, np.clip(np.rint(least - low / scale), least, most), axis
            )
        if self.name == "symmetric_with_uint8" and not low.any():
            unsigned = UINT8 if self.dtype == INT8 else UINT16
            return QType(unsigned, self.usable(high / dtypes.qmax(unsigned)), 0, axis)
        return QType(self.dtype, self.usable(np.maximum(-low, high) / most), 0, axis)

    def probabilities(self) -> QType:
        """The type for 0 to 1. Softmax kernels want the reciprocal of its scale to be whole."""
        qtype = self.activation(0.0, 0.99)
        return QType(qtype.dtype, np.exp2(np.ceil(np.log2(qtype.scale))), qtype.zero_point)

    def weights(self, peak: ArrayLike, floor: ArrayLike, axis: int | None) -> QType:
        """The symmetric type for weights up to `peak` in size, with no scale under `floor`."""
        dtype = INT8 if self.byte_weights else self.dtype
        scale = self.usable(np.asarray(peak, float) / dtypes.qmax(dtype))
        raised = self.usable(np.maximum(scale, floor))
        return QType(dtype, raised, 0, axis)

    def usable(self, scale: Array) -> Array:
        """Round scales as the schema asks. A channel that is all zero takes its neighbours'."""
        alive = scale > 0
        fallback = scale.max() if alive.any() else 1 / dtypes.qmax(self.dtype)
        scale = np.maximum(np.where(alive, scale, fallback), _LEAST_SCALE)
        if self.name == "symmetric_with_power2_scale":
            scale = np.exp2(np.ceil(np.log2(scale)))
        return np.asarray(scale.astype(np.float32), float)
