"""float16 by integer arithmetic, for processors with no instruction for it. The bits are F16C's."""

from embank_kernels.dtypes import FLOAT32, INT32, UINT16, UINT32
from embank_kernels.jit.values import Value, select

_DROPPED_BITS = 13  # of the fraction
_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY = 0x7F800000, 0x7C00
_QUIET, _HALF_QUIET = 0x400000, 0x200
_LEAST_NORMAL, _HALF_LEAST_NORMAL = 0x38800000, 0x400  # 2**-14
_TOO_LARGE = 0x47800000  # 2**16. Just below it, rounding carries into infinity by itself.
_ONE_HALF = 0x3F000000


def to_bits(single: Value) -> Value:
    """A float32, rounded to nearest even, as the bits of a float16."""
    bits = single.view(UINT32)
    size = bits & 0x7FFFFFFF
    kept = size >> _DROPPED_BITS
    normal = (size - _REBIAS + 0xFFF + (kept & 1)) >> _DROPPED_BITS
    # The last place of 0.5 is that of a denormal float16, so the addition does the rounding.
    denormal = (size.view(FLOAT32) + 0.5).view(UINT32) - _ONE_HALF
    half = select(size < _LEAST_NORMAL, denormal, normal)
    half = select(size >= _TOO_LARGE, _HALF_INFINITY, half)
    half = select(size > _INFINITY, (kept & 0x3FF) | (_HALF_INFINITY | _HALF_QUIET), half)
    return (half | ((bits >> 16) & 0x8000)).to(UINT16)


def from_bits(stored: Value) -> Value:
    """The bits of a float16, as a float32."""
    half = stored.to(UINT32)
    size = half & 0x7FFF
    moved = size << _DROPPED_BITS
    denormal = (size.view(INT32).to(FLOAT32) * 2.0**-24).view(UINT32)
    bits = select(size < _HALF_LEAST_NORMAL, denormal, moved + _REBIAS)
    bits = select(size >= _HALF_INFINITY, moved | _INFINITY, bits)
    bits = select(size > _HALF_INFINITY, bits | _QUIET, bits)
    return (bits | ((half & 0x8000) << 16)).view(FLOAT32)
