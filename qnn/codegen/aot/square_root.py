"""Square roots in integer arithmetic, for CPUs on which LLVM would call the C library for them."""

import re

import numpy as np

# One bit of the root per turn, and one more to round by. A root is never halfway between floats.
_TEMPLATE = """
define internal {real} @{name}({real} %x) nounwind {{
entry:
  %bits = bitcast {real} %x to {int}
  %less_one = sub {int} %bits, 1
  %ordinary = icmp ult {int} %less_one, {largest}
  br i1 %ordinary, label %normalize, label %special
special:
  %in_domain = fcmp oge {real} %x, 0.0
  %same = select i1 %in_domain, {real} %x, {real} 0x7FF8000000000000
  ret {real} %same
normalize:
  %zeros = call {int} @llvm.ctlz.{int}({int} %bits, i1 true)
  %shift = call {int} @llvm.usub.sat.{int}({int} %zeros, {int} {exponent_bits})
  %normal = shl {int} %bits, %shift
  %field = lshr {int} %normal, {fraction_bits}
  %exponent = sub {int} %field, %shift
  %twice_result_exponent = add {int} %exponent, {bias}
  %odd = and {int} %twice_result_exponent, 1
  %fraction = and {int} %normal, {fraction_mask}
  %significand = or {int} %fraction, {one}
  %scale = add {int} %odd, 1
  %radicand = shl {int} %significand, %scale
  br label %digit
digit:
  %rest = phi {int} [ %radicand, %normalize ], [ %rest.next, %digit ]
  %root = phi {int} [ 0, %normalize ], [ %root.next, %digit ]
  %bit = phi {int} [ {two}, %normalize ], [ %bit.next, %digit ]
  %trial = or {int} %root, %bit
  %cost = add {int} %root, %trial
  %fits = icmp ule {int} %cost, %rest
  %reduced = sub {int} %rest, %cost
  %left = select i1 %fits, {int} %reduced, {int} %rest
  %root.next = select i1 %fits, {int} %trial, {int} %root
  %rest.next = shl {int} %left, 1
  %bit.next = lshr {int} %bit, 1
  %more = icmp ne {int} %bit.next, 0
  br i1 %more, label %digit, label %assemble
assemble:
  %nudged = add {int} %root.next, 1
  %rounded = lshr {int} %nudged, 1
  %result_exponent = lshr {int} %twice_result_exponent, 1
  %high = shl {int} %result_exponent, {fraction_bits}
  %low = sub {int} %rounded, {one}
  %result_bits = add {int} %high, %low
  %result = bitcast {int} %result_bits to {real}
  ret {real} %result
}}
"""
_VARIANTS = {32: ("sqrtf", "float"), 64: ("sqrt", "double")}


def definitions_for(llvm_ir: str) -> list[str]:
    """Private functions under libm's names, one for each kind of root that the IR takes."""
    return [
        definition(bits) for bits in _VARIANTS if re.search(rf"@llvm\.sqrt\.\w*f{bits}", llvm_ir)
    ]


def definition(bits: int) -> str:
    name, real = _VARIANTS[bits]
    info = np.finfo(np.dtype(f"float{bits}"))
    one = 1 << info.nmant
    return _TEMPLATE.format(
        name=name,
        real=real,
        int=f"i{bits}",
        largest=(2**info.nexp - 1) * one - 1,
        exponent_bits=info.nexp,
        fraction_bits=info.nmant,
        bias=info.maxexp - 1,
        fraction_mask=one - 1,
        one=one,
        two=2 * one,
    )
