"""Stored tensors read as the onnx package reads them."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from qnn.errors import ModelError
from qnn.frontend.onnx.file.constants import read_tensor

_TYPES = (
    *("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16, 32, 64)),
)


def stored(name, shape, raw):
    code, random = getattr(TensorProto, name), np.random.default_rng(0)
    if "INT" in name:
        bits, signed = int(name.lstrip("UINT")), not name.startswith("U")
        low, wide = -(2 ** (bits - 1)) * signed, np.int64 if signed else np.uint64
        values = random.integers(low, low + 2**bits, shape, wide)
    else:
        values = random.normal(size=shape).round(0 if name == "BOOL" else 5)
    array = np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(code))
    if raw:
        return numpy_helper.from_array(array, "t")
    return helper.make_tensor("t", code, shape, array.reshape(-1))


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("name", _TYPES)
def test_every_type_and_field(name, raw):
    for shape in [(), (0, 2), (3, 7)]:
        tensor = stored(name, shape, raw)
        array = read_tensor(tensor, None)
        assert array.shape == shape
        assert array.tolist() == numpy_helper.to_array(tensor).astype(array.dtype).tolist()
    tensor.dims[0] = 4
    with pytest.raises(ModelError, match="does not fill"):
        read_tensor(tensor, None)
