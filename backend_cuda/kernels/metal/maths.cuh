// Metal's maths, for scalars and vectors. `fast::` is as exact as `precise::`, which Metal allows.
#include "metal/vectors.cuh"

namespace msl::metal {

// Each body sees its arguments as W: float for every real type, else the integer type T in which they meet.
#define METAL_FUNCTION(name, Result, Wide, parameters, ...)                                                       \
  template <class... A, inner::Numeric<A...> = 0> constexpr auto name(A... arguments) {                           \
    using T = inner::Meeting<A...>;                                                                               \
    using R = conditional_t<is_floating_point_v<T>, T, float>;                                                    \
    using W = Wide;                                                                                               \
    return inner::lift([](auto... each) { return Result([] parameters { return __VA_ARGS__; }(W(T(each))...)); }, \
                       arguments...);                                                                             \
  }
#define METAL_WIDE conditional_t<is_floating_point_v<T>, float, T>
#define METAL_REAL(name, parameters, ...) METAL_FUNCTION(name, R, float, parameters, __VA_ARGS__)
#define METAL_ANY(name, parameters, ...) METAL_FUNCTION(name, T, METAL_WIDE, parameters, __VA_ARGS__)
#define METAL_TEST(name, parameters, ...) METAL_FUNCTION(name, bool, float, parameters, __VA_ARGS__)
#define METAL_C1(name) METAL_REAL(name, (W x), ::name##f(x))
#define METAL_C2(name) METAL_REAL(name, (W x, W y), ::name##f(x, y))

METAL_C1(acos) METAL_C1(acosh) METAL_C1(asin) METAL_C1(asinh) METAL_C1(atan) METAL_C1(atanh) METAL_C1(ceil)
METAL_C1(cos) METAL_C1(cosh) METAL_C1(cospi) METAL_C1(exp) METAL_C1(exp2) METAL_C1(exp10) METAL_C1(fabs)
METAL_C1(floor) METAL_C1(log) METAL_C1(log2) METAL_C1(log10) METAL_C1(log1p) METAL_C1(rint) METAL_C1(round)
METAL_C1(rsqrt) METAL_C1(sin) METAL_C1(sinh) METAL_C1(sinpi) METAL_C1(sqrt) METAL_C1(tan) METAL_C1(tanh)
METAL_C1(trunc) METAL_C2(atan2) METAL_C2(copysign) METAL_C2(fdim) METAL_C2(fmax) METAL_C2(fmin) METAL_C2(fmod)
METAL_C2(pow)

namespace inner {

// A NaN loses, as in fmax and fmin.
template <class T> constexpr T larger(T x, T y) {
  if constexpr (same<T, float>) if (!__builtin_is_constant_evaluated()) return ::fmaxf(x, y);
  return math::max(x, y);
}
template <class T> constexpr T smaller(T x, T y) {
  if constexpr (same<T, float>) if (!__builtin_is_constant_evaluated()) return ::fminf(x, y);
  return math::min(x, y);
}
template <class T> constexpr T magnitude(T x) {
  if constexpr (same<T, float>) return as_type<float>(as_type<u32>(x) & 0x7fffffff);
  else return x < 0 ? -x : x;
}
template <class T> constexpr u64 bits_of(T x) { return u64(x) & ~0ull >> (64 - 8 * sizeof(T)); }

}  // namespace inner

METAL_ANY(abs, (W x), inner::magnitude(x))
METAL_ANY(max, (W x, W y), inner::larger(x, y))
METAL_ANY(min, (W x, W y), inner::smaller(x, y))
METAL_ANY(max3, (W x, W y, W z), max(max(x, y), z))
METAL_ANY(min3, (W x, W y, W z), min(min(x, y), z))
METAL_ANY(median3, (W x, W y, W z), max(min(x, y), min(max(x, y), z)))
METAL_ANY(clamp, (W x, W low, W high), min(max(x, low), high))

METAL_REAL(fma, (W x, W y, W z), ::fmaf(x, y, z))
METAL_REAL(fmax3, (W x, W y, W z), max3(x, y, z))
METAL_REAL(fmin3, (W x, W y, W z), min3(x, y, z))
METAL_REAL(divide, (W x, W y), x / y)
METAL_REAL(powr, (W x, W y), x < 0 ? NAN : ::powf(x, y))
METAL_REAL(tanpi, (W x), sinpi(x) / cospi(x))
METAL_REAL(fract, (W x), min(x - floor(x), 1 - numeric_limits<R>::epsilon() / 2.f))
METAL_REAL(saturate, (W x), clamp(x, 0.f, 1.f))
METAL_REAL(sign, (W x), x > 0 ? 1.f : x < 0 ? -1.f : x == 0 ? x : 0.f)
METAL_REAL(mix, (W x, W y, W share), x + (y - x) * share)
METAL_REAL(step, (W edge, W x), x < edge ? 0.f : 1.f)
METAL_REAL(smoothstep, (W low, W high, W x), (x = saturate((x - low) / (high - low)), x * x * (3 - 2 * x)))

METAL_TEST(isnan, (W x), x != x)
METAL_TEST(isinf, (W x), abs(x) == INFINITY)
METAL_TEST(isfinite, (W x), abs(x) < INFINITY)
METAL_TEST(isnormal, (W x), isfinite(x) && abs(x) >= numeric_limits<R>::min())
METAL_TEST(signbit, (W x), as_type<int>(x) < 0)

METAL_ANY(absdiff, (W x, W y), x > y ? x - y : y - x)
METAL_ANY(popcount, (W x), __popcll(inner::bits_of(x)))
METAL_ANY(clz, (W x), __clzll(inner::bits_of(x)) - (64 - 8 * sizeof(W)))
METAL_ANY(ctz, (W x), popcount(W(~x & (x - 1))))
METAL_ANY(reverse_bits, (W x), __brevll(x) >> (64 - 8 * sizeof(W)))
METAL_ANY(rotate, (W x, W by),
          (by &= 8 * sizeof(W) - 1, by ? inner::bits_of(x) << by | inner::bits_of(x) >> (8 * sizeof(W) - by) : x))
METAL_ANY(mulhi, (W x, W y),
          enable_if_t<sizeof(W) <= 4, conditional_t<is_signed_v<W>, i64, u64>>(x) * y >> 8 * sizeof(W))

#undef METAL_FUNCTION
#undef METAL_WIDE
#undef METAL_REAL
#undef METAL_ANY
#undef METAL_TEST
#undef METAL_C1
#undef METAL_C2

template <class A> constexpr auto extract_bits(A x, u32 offset, u32 count) {
  using T = inner::Element<A>;
  using Wide = conditional_t<is_signed_v<T>, i64, u64>;
  return inner::lift([=](T x) { return T(count ? Wide(u64(x) << (64 - offset - count)) >> (64 - count) : 0); }, x);
}
template <class A> constexpr A insert_bits(A base, inner::Exactly<A> field, u32 offset, u32 count) {
  const auto mask = inner::Element<A>(count ? ~0ull >> (64 - count) << offset : 0);
  return (base & ~mask) | (field << offset & mask);
}

template <class A, class K, inner::Numeric<A, K> = 0> auto ldexp(A x, K exponent) {
  return inner::lift([](auto x, int exponent) { return decltype(x)(::ldexpf(x, exponent)); }, x, exponent);
}
template <class A, inner::Numeric<A> = 0> auto ilogb(A x) {
  return inner::lift([](float x) { return ::ilogbf(x); }, x);
}
template <class T> T frexp(T x, int& exponent) { return T(::frexpf(x, &exponent)); }
template <class A> A modf(A x, A& whole) { return whole = trunc(x), copysign(select(x - whole, A(0), isinf(x)), x); }
template <class A> A sincos(A x, A& cosine) { return cosine = cos(x), sin(x); }

template <class A, class B, class C, inner::Numeric<A, B, C> = 0> constexpr auto select(A no, B yes, C test) {
  using T = inner::Meeting<A, B>;
  return inner::lift([](auto no, auto yes, bool test) { return test ? T(yes) : T(no); }, no, yes, test);
}
template <class A, inner::Numeric<A> = 0> constexpr bool any(A tests) {
  bool result = false;
  UNROLL for (int i = 0; i < math::max(1, inner::widest<A>()); ++i) result |= bool(inner::component(tests, i));
  return result;
}
template <class A, inner::Numeric<A> = 0> constexpr bool all(A tests) { return !any(!tests); }

template <class T, int N, bool P, bool Q> constexpr T dot(vec<T, N, P> a, vec<T, N, Q> b) {
  float sum = float(a[0]) * float(b[0]);
  UNROLL for (int i = 1; i < N; ++i) sum += float(a[i]) * float(b[i]);
  return sum;
}
template <class A, inner::Vectorial<A> = 0> auto length_squared(A a) { return dot(a, a); }
template <class A, inner::Vectorial<A> = 0> auto length(A a) { return sqrt(dot(a, a)); }
template <class A, inner::Vectorial<A> = 0> auto normalize(A a) { return a * rsqrt(dot(a, a)); }
template <class A, class B, inner::Vectorial<A, B> = 0> auto distance(A a, B b) { return length(a - b); }
template <class A, class B, inner::Vectorial<A, B> = 0> auto distance_squared(A a, B b) {
  return length_squared(a - b);
}
template <class T, bool P, bool Q> vec<T, 3> cross(vec<T, 3, P> a, vec<T, 3, Q> b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

namespace fast { using namespace metal; }
namespace precise { using namespace metal; }

}  // namespace msl::metal
