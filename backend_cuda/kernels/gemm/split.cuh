// Write floats as f16 parts for the tensor cores: value = scale * (high + low), with one power-of-two scale per row.
// One part holds a bf16 exactly, which is how sm_75 multiplies them. Two keep 22 bits of a float32.
#include "reduce.cuh"

DEVICE float finite_magnitude(float value) { return fabsf(value) <= 3.4028235e38f ? fabsf(value) : 0.0f; }

DEVICE float inverse_of_power(float power) { return __uint_as_float((254 << 23) - __float_as_uint(power)); }

struct Splitter {
  int exponent;  // Biased. It brings the row's largest value to between 2^14 and 2^15.
  DEVICE explicit Splitter(float largest) : exponent(math::max(int(__float_as_uint(largest) >> 23) - 14, 1)) {}
  DEVICE float scale() const { return __uint_as_float(exponent << 23); }

  // Store the parts `pitch` apart.
  template <int COUNT> DEVICE void store(float value, f16* to, int pitch) const {
    value *= inverse_of_power(scale());
    const f16 high = value;
    to[0] = high;
    if constexpr (COUNT == 2) to[pitch] = finite_magnitude(value) > 0 ? value - high : 0.0f;
  }

  // The same for two parts of N neighbours, as vectors.
  template <int N> DEVICE void store_run(const Vector<float, N>& values, f16* to, int pitch) const {
    Vector<f16, N> parts[2];
    UNROLL for (int i = 0; i < N; ++i) {
      f16 own[2];
      store<2>(values.at[i], own, 1);
      UNROLL for (int part = 0; part < 2; ++part) parts[part].at[i] = own[part];
    }
    UNROLL for (int part = 0; part < 2; ++part) *reinterpret_cast<Vector<f16, N>*>(to + part * pitch) = parts[part];
  }
};
