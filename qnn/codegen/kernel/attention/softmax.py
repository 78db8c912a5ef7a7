"""The arithmetic of attention's softmax, on vectors whose width is the same on every target."""

import math

import attrs

from qnn.codegen.llvm.text import Function, Vec, like
from qnn.codegen.target import Isa
from qnn.codegen.target.isa import FloatUnit
from qnn.dtypes import FLOAT32, INT32

#: Lane i of a row's total adds the weights of the keys i, i + LANES and so on.
LANES = 16

#: 2^r for |r| <= 1/2, to 1e-7: a minimax fit, lowest degree first.
_POWER = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151305, 0.00132647273)
#: Weights under 2^-64 become zero, so that no product of one is subnormal and slow.
_LEAST_POWER = 64
#: Adding this rounds a small number to a whole one, and leaves that plus 64 in the low bits.
_ROUNDER = 1.5 * 2**23 + _LEAST_POWER


@attrs.frozen
class Softmax:
    fn: Function
    isa: Isa
    #: Whether a multiply-add rounds once even where that must be emulated.
    is_portable: bool

    def multiply_add(self, x: Vec, y: Vec, z: Vec) -> Vec:
        if self.is_portable or isinstance(self.isa, FloatUnit):
            return self.isa.fma(self.fn, x, y, z)
        return self.fn.binary("fadd", self.fn.binary("fmul", x, y), z)

    def exp(self, x: Vec) -> Vec:
        """For x <= 0. It is exactly 1 at 0, and passes NaN on."""
        fn, to_base_2 = self.fn, like(x, 1 / math.log(2))
        x = fn.maximum(x, like(x, -_LEAST_POWER * math.log(2)))
        rounded = self.multiply_add(x, to_base_2, like(x, _ROUNDER))
        r = self.multiply_add(x, to_base_2, fn.binary("fsub", like(x, _ROUNDER), rounded))
        # The low bits, as an exponent, are 2^(n + 64 - 127). The polynomial makes up for that.
        total, *rest = (like(x, each * 2.0 ** (127 - _LEAST_POWER)) for each in _POWER[::-1])
        for coefficient in rest:
            total = self.multiply_add(total, r, coefficient)
        power = fn.bitcast(fn.binary("shl", fn.bitcast(rounded, INT32), 23), FLOAT32)
        return fn.binary("fmul", total, power)

    def capped(self, x: Vec, cap: float) -> Vec:
        """cap * tanh(x / cap)."""
        fn, one = self.fn, like(x, 1)
        t = fn.binary("fmul", fn.intrinsic("fabs", x), 1 / cap)
        decay, square = self.exp(fn.binary("fmul", t, -2)), fn.binary("fmul", t, t)
        tanh = fn.binary("fdiv", fn.binary("fsub", one, decay), fn.binary("fadd", one, decay))
        # Near 0 that difference loses its digits, and the series has them.
        series = like(x, -17 / 315)
        for coefficient in (2 / 15, -1 / 3, 1):
            series = self.multiply_add(series, square, like(x, coefficient))
        tanh = fn.select(fn.compare("olt", t, 0.2), fn.binary("fmul", series, t), tanh)
        return fn.intrinsic("copysign", fn.binary("fmul", tanh, cap), x)
