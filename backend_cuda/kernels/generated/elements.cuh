// What generated code calls for single values. Floats of every width are held as float, rounded after each op.
//
// A value that several phases compute must come out the same in each, so products are never fused with sums.
#include "formats.cuh"
#include "reduce.cuh"

struct Min {
  template <class T> DEVICE T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};
struct Prod {
  template <class T> DEVICE T operator()(T a, T b) const { return a * b; }
};

template <class T> DEVICE T multiply(T a, T b) { return a * b; }
DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
template <class T> DEVICE T sign(T x) { return (x > 0) - (x < 0); }

DEVICE float logaddexp(float a, float b) {
  const float high = Max{}(a, b), low = Min{}(a, b);
  return isinf(high) || isinf(low) ? high : high + log1pf(expf(low - high));
}

// The result has the divisor's sign.
template <class T> DEVICE T modulo(T a, T b) {
  T rest;
  if constexpr (same<T, float>) {
    rest = fmodf(a, b);
  } else {
    rest = b ? a % b : 0;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> DEVICE T power(T base, T exponent) {
  T result = exponent >= 0;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}
DEVICE float power(float base, float exponent) { return powf(base, exponent); }

// Negative indices count from the end, and the rest are clamped.
template <class T> DEVICE u32 wrap(T index, u32 size) {
  return math::min(math::max(i64(index) + (index < 0 ? size : 0), 0ll), size - 1ll);
}
DEVICE u32 clamp(int index, int last) { return math::min(math::max(index, 0), last); }

template <int N, class T> DEVICE Vector<T, N> load(const T* from) { return *reinterpret_cast<const Vector<T, N>*>(from); }
