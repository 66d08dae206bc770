// Half-precision values, which convert to and from float.
#include "ptx.cuh"

struct f16 {
  static constexpr int MANTISSA = 10, BIAS = 15;
  u16 bits;
  f16() = default;
  DEVICE f16(float value) : bits(float_to_f16(value)) {}
  DEVICE operator float() const { return f16_to_float(bits); }
};

struct bf16 {
  static constexpr int MANTISSA = 7, BIAS = 127;
  u16 bits;
  bf16() = default;
  DEVICE bf16(float value) : bits(float_to_bf16(value)) {}
  DEVICE operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <class T> DEVICE T from_bits(u32 bits) {
  T value;
  if constexpr (same<T, float>) value = __uint_as_float(bits);
  if constexpr (same<T, u8>) value = bits;
  if constexpr (sizeof(T) == 2) value.bits = bits;
  return value;
}

// A "pair" is two values of type H in one register, the first in the low half.
__device__ constexpr u32 twice(u32 bits) { return bits * 0x10001u; }
template <class H> __device__ constexpr u32 pair_of_power(int exponent) {
  return twice((H::BIAS + exponent) << H::MANTISSA);
}
constexpr u32 PAIR_SIGNS = 0x80008000u;
template <class H> DEVICE u32 pair_add(u32 a, u32 b) { return pair_fma<H>(a, pair_of_power<H>(0), b); }
template <class H> DEVICE u32 pair_multiply(u32 a, u32 b) { return pair_fma<H>(a, b, PAIR_SIGNS); }

DEVICE bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<u64>(pointer) % bytes == 0; }
