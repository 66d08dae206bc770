// Metal's scalar types. Arithmetic on half and bfloat rounds after each operation, and outranks every integer.
#include "ptx.cuh"
#include "metal/traits.cuh"

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#endif

namespace msl {

using uchar = u8;
using ushort = u16;
using uint = u32;
using ulong = unsigned long;
using int8_t = i8;
using int16_t = i16;
using int32_t = int;
using int64_t = long;
using uint8_t = u8;
using uint16_t = u16;
using uint32_t = u32;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;
using intptr_t = long;
using uintptr_t = ulong;
using half = metal::inner::Half<f16>;
using bfloat = metal::inner::Half<bf16>;

namespace metal::inner {

template <class T> constexpr bool is_number = is_arithmetic_v<T> || __is_enum(T);

// The type of `a + b`.
template <class A, class B> constexpr auto common(A a, B b) {
  if constexpr (same<A, B>) return a;
  else if constexpr (is_half<A> && !is_floating_point_v<B>) return a;
  else if constexpr (is_half<B> && !is_floating_point_v<A>) return b;
  else if constexpr (is_half<A> || is_half<B>) return 0.f;
  else return a + b;
}
template <class A, class... Rest> struct CommonOf { using type = A; };
template <class A, class B, class... Rest>
struct CommonOf<A, B, Rest...> : CommonOf<decltype(common(A(), B())), Rest...> {};
template <class... A> using Common = typename CommonOf<A...>::type;

// Conversions for constants, where no instruction can run.
constexpr u16 round_bits(u32 bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}
constexpr u16 constant_f16(float value) {
  const u32 bits = as_type<u32>(value), size = bits & 0x7fffffff, sign = bits >> 31 << 15;
  if (size >= 0x477ff000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (size < 0x38800000) return sign | (as_type<u32>(as_type<float>(size) + 0.5f) & 0x7ff);
  return sign | round_bits(size - 0x38000000, 13);
}
constexpr float constant_float(u16 bits) {
  const u32 size = bits & 0x7fff;
  const float value =
      size < 0x400 ? size * 0x1p-24f : as_type<float>((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000));
  return bits >> 15 ? -value : value;
}

template <class Bits> struct Half {
  u16 bits;

  Half() = default;
  template <class T, enable_if_t<is_number<T>, int> = 0> constexpr Half(T value) : bits(encode(float(value))) {}
  // Whatever else converts to float, such as a user's 8-bit float.
  template <class T, enable_if_t<__is_class(T) && !is_half<T> && !__is_base_of(Half, T), int> = 0,
            class = decltype(static_cast<T*>(nullptr)->operator float())>
  constexpr explicit Half(T value) : Half(value.operator float()) {}

  constexpr operator float() const {
    if constexpr (same<Bits, bf16>) return as_type<float>(u32(bits) << 16);
    else return __builtin_is_constant_evaluated() ? constant_float(bits) : f16_to_float(bits);
  }
  constexpr Half operator+() const { return *this; }
  constexpr Half operator-() const { return as_type<Half>(u16(bits ^ 0x8000)); }

 private:
  static constexpr u16 encode(float value) {
    if (!__builtin_is_constant_evaluated()) return same<Bits, f16> ? float_to_f16(value) : float_to_bf16(value);
    if (same<Bits, f16>) return constant_f16(value);
    return (as_type<u32>(value) & 0x7fffffff) > 0x7f800000 ? 0x7fff : round_bits(as_type<u32>(value), 16);
  }
};

template <class A, class B>
using WithHalf = Common<enable_if_t<(is_half<A> || is_half<B>) && is_number<A> && is_number<B>, A>,
                        enable_if_t<is_number<B>, B>>;

#define METAL_COMPARISON(op)                                                                   \
  template <class A, class B, class C = WithHalf<A, B>> constexpr bool operator op(A a, B b) { \
    return float(C(a)) op float(C(b));                                                         \
  }
#define METAL_ARITHMETIC(op)                                                                      \
  template <class A, class B, class C = WithHalf<A, B>> constexpr C operator op(A a, B b) {       \
    return float(C(a)) op float(C(b));                                                            \
  }                                                                                               \
  template <class A, class B, class = WithHalf<A, B>> constexpr A& operator op##=(A& a, B b) {    \
    return a = A(a op b);                                                                         \
  }
METAL_ARITHMETIC(+) METAL_ARITHMETIC(-) METAL_ARITHMETIC(*) METAL_ARITHMETIC(/)
METAL_COMPARISON(==) METAL_COMPARISON(!=)
METAL_COMPARISON(<) METAL_COMPARISON(<=) METAL_COMPARISON(>) METAL_COMPARISON(>=)
#undef METAL_COMPARISON
#undef METAL_ARITHMETIC

// C++ finds `c ? half : float` ambiguous, since each converts to the other. As `c ? Arm{} = a : Arm{} = b`, a half
// becomes a Ranked, which converts only upwards: from integers, and to float.
template <class H> struct Ranked {
  H value;
  constexpr explicit Ranked(H value) : value(value) {}
  template <class T, enable_if_t<is_integral_v<T>, int> = 0> constexpr Ranked(T value) : value(value) {}
  template <class T, enable_if_t<is_floating_point_v<T>, int> = 0> constexpr operator T() const { return T(value); }
};
struct Arm {
  template <class T> constexpr auto operator=(T value) const {
    if constexpr (is_half<T>) return Ranked<T>(value);
    else return value;
  }
};
// `Chosen{} = c ? ...` turns a Ranked result back into a half. The result is const, so that writing to it fails.
struct Chosen {
  template <class T> constexpr const T operator=(T value) const { return value; }
  template <class H> constexpr const H operator=(Ranked<H> ranked) const { return ranked.value; }
};

template <class T, u32 MAX, u32 MIN, u32 EPSILON, u32 INFINITE, int DIGITS> struct FloatLimits {
  using Bits = conditional_t<sizeof(T) == 2, u16, u32>;
  enum : bool { has_infinity = true, is_signed = true, is_integer = false };
  enum : int { digits = DIGITS };
  static constexpr T max() { return as_type<T>(Bits(MAX)); }
  static constexpr T min() { return as_type<T>(Bits(MIN)); }
  static constexpr T lowest() { return -max(); }
  static constexpr T epsilon() { return as_type<T>(Bits(EPSILON)); }
  static constexpr T denorm_min() { return as_type<T>(Bits(1)); }
  static constexpr T infinity() { return as_type<T>(Bits(INFINITE)); }
  static constexpr T quiet_NaN() { return as_type<T>(Bits(INFINITE | MIN / 2)); }
};

}  // namespace metal::inner

namespace metal {

template <class T> struct numeric_limits {
  static constexpr bool has_infinity = false, is_signed = is_signed_v<T>, is_integer = true;
  static constexpr int digits = same<T, bool> ? 1 : 8 * sizeof(T) - is_signed;
  static constexpr T max() { return T(~0ull >> (64 - digits)); }
  static constexpr T min() { return is_signed ? -max() - 1 : 0; }
  static constexpr T lowest() { return min(); }
  static constexpr T infinity() { return 0; }
};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <>
struct numeric_limits<float> : inner::FloatLimits<float, 0x7f7fffff, 0x800000, 0x34000000, 0x7f800000, 24> {};
template <> struct numeric_limits<half> : inner::FloatLimits<half, 0x7bff, 0x400, 0x1400, 0x7c00, 11> {};
template <> struct numeric_limits<bfloat> : inner::FloatLimits<bfloat, 0x7f7f, 0x80, 0x3c00, 0x7f80, 8> {};

}  // namespace metal
}  // namespace msl
