// Round floats to E4M3: to the nearest, with ties to even, saturating.
#include "types.cuh"

// Adding 2^20 times the value's power of two leaves only three bits of its mantissa.
DEVICE u32 to_e4m3(float value) {
  const float magnitude = fminf(fabsf(value), 448.0f);
  const u32 power = math::max(__float_as_uint(magnitude) & 0x7f800000, 121u << 23), adder = power + (20 << 23);
  const u32 code = __float_as_uint(magnitude + __uint_as_float(adder)) - adder + (power >> 20) - 121 * 8;
  return value != value ? 0x7f : code | (__float_as_uint(value) >> 24 & 0x80);
}

// Two codes, the first in the low byte.
DEVICE u32 to_e4m3(float first, float second) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 890
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(second), "f"(first));
  return both;
#else
  return to_e4m3(first) | to_e4m3(second) << 8;
#endif
}
