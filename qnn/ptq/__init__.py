"""Post-training quantization: profile a float graph once, then quantize it in any way."""

from qnn.ptq.comparison import Comparison, compare
from qnn.ptq.factors import scaling_factors
from qnn.ptq.profiles import Profile
from qnn.ptq.profiling import profile
from qnn.ptq.quantization import quantize
from qnn.ptq.restoration import to_float

__all__ = ["Comparison", "Profile", "compare", "profile", "quantize", "scaling_factors", "to_float"]
