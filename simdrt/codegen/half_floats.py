"""Conversions between float32 vectors and the raw bits of float16, bfloat16 and float8."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from simdrt.codegen.structs import BF16, F16, WIDTH
from simdrt.codegen.targets import is_x86
from simdrt.codegen.tiles import FLOATS, INT8, INT16, INTS, compile_target

HALVES, SHORTS = ir.VectorType(ir.HalfType(), WIDTH), ir.VectorType(INT16, WIDTH)
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000  # of float32 bits
REBIAS = 127 - 15  # float32's exponent bias less float16's


def _ints(value: int) -> Value:
    return INTS([value] * WIDTH)


def _floats(value: float) -> Value:
    return FLOATS([value] * WIDTH)


def _has_f16_instructions() -> bool:
    # Without them LLVM would call its own run-time library, which a loaded kernel lacks.
    return not is_x86() or "f16c" in compile_target().features


def _shift_right_rounding(builder: IRBuilder, bits: Value, count: int) -> Value:
    """bits / 2**count, to nearest with ties to even."""
    odd = builder.and_(builder.lshr(bits, _ints(count)), _ints(1))
    almost_half = _ints((1 << (count - 1)) - 1)
    return builder.lshr(builder.add(builder.add(bits, almost_half), odd), _ints(count))


def widen_bf16(builder: IRBuilder, bits: Value) -> Value:
    """A bfloat16 is the top half of a float32."""
    return builder.bitcast(builder.shl(builder.zext(bits, INTS), _ints(16)), FLOATS)


def narrow_bf16(builder: IRBuilder, x: Value) -> Value:
    """For any x but NaN."""
    return builder.trunc(_shift_right_rounding(builder, builder.bitcast(x, INTS), 16), SHORTS)


def widen_f16(builder: IRBuilder, bits: Value) -> Value:
    if _has_f16_instructions():
        return builder.fpext(builder.bitcast(bits, HALVES), FLOATS)
    bits = builder.zext(bits, INTS)
    magnitude = builder.and_(bits, _ints(0x7FFF))
    moved = builder.shl(magnitude, _ints(13))
    subnormal = builder.fmul(builder.sitofp(magnitude, FLOATS), _floats(2.0**-24))
    out = builder.add(moved, _ints(REBIAS << 23))
    is_subnormal = builder.icmp_signed("<", magnitude, _ints(0x0400))
    out = builder.select(is_subnormal, builder.bitcast(subnormal, INTS), out)
    is_finite = builder.icmp_signed("<", magnitude, _ints(0x7C00))
    out = builder.select(is_finite, out, builder.or_(moved, _ints(INFINITY)))
    sign = builder.shl(builder.xor(bits, magnitude), _ints(16))
    return builder.bitcast(builder.or_(out, sign), FLOATS)


def widen_f8(builder: IRBuilder, x: Value) -> Value:
    """E4M3 as a float16, whose subnormals are as quick as the rest. Its bias divides by 256."""
    shorts = builder.sext(builder.trunc(x, ir.VectorType(INT8, WIDTH)), SHORTS)
    bits = builder.and_(builder.shl(shorts, SHORTS([7] * WIDTH)), SHORTS([~0x4000] * WIDTH))
    return widen_f16(builder, bits)


def narrow_f16(builder: IRBuilder, x: Value) -> Value:
    if _has_f16_instructions():
        return builder.bitcast(builder.fptrunc(x, HALVES), SHORTS)
    bits = builder.bitcast(x, INTS)
    magnitude = builder.and_(bits, _ints(MAGNITUDE))

    def below(exponent: int) -> Value:
        return builder.icmp_signed("<", magnitude, _ints((127 + exponent) << 23))

    # Floats near 0.5 are 2**-24 apart, as float16's subnormals are, so this sum rounds to one.
    subnormal = builder.fadd(builder.bitcast(magnitude, FLOATS), _floats(0.5))
    normal = _shift_right_rounding(builder, builder.sub(magnitude, _ints(REBIAS << 23)), 13)
    is_nan = builder.icmp_signed(">", magnitude, _ints(INFINITY))
    out = builder.select(is_nan, _ints(0x7E00), _ints(0x7C00))
    out = builder.select(below(16), normal, out)
    out = builder.select(below(-14), builder.bitcast(subnormal, INTS), out)
    sign = builder.lshr(builder.xor(bits, magnitude), _ints(16))
    return builder.trunc(builder.or_(out, sign), SHORTS)


CONVERSIONS = {F16: (widen_f16, narrow_f16), BF16: (widen_bf16, narrow_bf16)}
