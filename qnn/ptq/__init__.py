"""Post-training quantization: profile a float graph once, then quantize it in any way."""

from qnn.ptq.factors import scaling_factors
from qnn.ptq.profiles import Profile
from qnn.ptq.profiling import profile
from qnn.ptq.quantization import quantize

__all__ = ["Profile", "profile", "quantize", "scaling_factors"]
