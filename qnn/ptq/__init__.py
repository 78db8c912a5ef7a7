"""Post-training quantization: profile a float graph once, then quantize it in any way."""

from qnn.ptq.accuracy.comparison import Comparison, compare
from qnn.ptq.doubts import QuantizationWarning
from qnn.ptq.dynamic import quantize_dynamic
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.profiler.profiling import profile
from qnn.ptq.quantizer.factors import scaling_factors
from qnn.ptq.quantizer.quantization import quantize
from qnn.ptq.source.to_float import to_float

__all__ = [
    "Comparison",
    "Profile",
    "QuantizationWarning",
    "compare",
    "profile",
    "quantize",
    "quantize_dynamic",
    "scaling_factors",
    "to_float",
]
