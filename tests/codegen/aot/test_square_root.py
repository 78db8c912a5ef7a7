import ctypes
import re

import numpy as np
import pytest

from qnn.codegen import llvm
from qnn.codegen.aot import square_root
from qnn.codegen.target import host


@pytest.mark.parametrize(("bits", "c_type"), [(32, ctypes.c_float), (64, ctypes.c_double)])
def test_roots_are_rounded_as_ieee_754_says(bits, c_type):
    text = re.sub(r"internal (\w+) @sqrtf?", r"\1 @root", square_root.definition(bits))
    code = llvm.object_code(text, host.machine_for(host.resolve("generic")))
    library = llvm.Library(code, ["root"])
    root = ctypes.CFUNCTYPE(c_type, c_type)(library.addresses["root"])

    real, whole = np.dtype(f"float{bits}"), np.dtype(f"uint{bits}")
    patterns = np.random.default_rng(0).integers(0, 2**bits, 5000, whole)
    subnormal = patterns >> np.arange(5000).astype(whole) % bits
    edges = np.array([0, -0.0, 1, 2, 4, 9, np.inf, -np.inf, np.nan, np.finfo(real).max], real)
    below = np.nextafter(edges, real.type(0))
    x = np.concatenate([patterns.view(real), subnormal.view(real), edges, below])
    with np.errstate(invalid="ignore"):
        found, expected = np.array([root(each) for each in x.tolist()], real), np.sqrt(x)
    np.testing.assert_array_equal(found, expected)
    assert np.signbit(root(-0.0))
