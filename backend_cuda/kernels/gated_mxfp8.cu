// A gated activation, or its two gradients, quantized to MXFP8. A thread takes 8 values per step, so four share a scale.
//
// Parameters: X; ACTIVATION; THREADS; STEPS; the macro RESULTS, 1 for the activation and 2 for the gradients.
#include "fp8.cuh"
#include "reduce.cuh"

enum { SWIGLU, GEGLU, CLAMPED_SWIGLU };

// The forward arithmetic has the order and the roundings of MLX's own ops, so that the codes are the same.
DEVICE float sigmoid(float x) {
  // One Newton step is all that `1 / large` does for a normal result, but it branches first.
  const float large = 1 + expf(fabsf(x)), guess = __fdividef(1, large);
  const float small = guess ? fmaf(guess, fmaf(-large, guess, 1), guess) : 0.0f;
  return x < 0 ? small : 1 - small;
}

DEVICE void evaluate(float gate, float up, float cotangent, float limit, float (&results)[RESULTS]) {
  float value, slope;  // The function of the gate, and its derivative.
  bool up_is_free = true;
  if constexpr (ACTIVATION == GEGLU) {
    constexpr float OUTER = 0.7978845608028654f, CUBIC = 0.044715f;
    const float t = tanhf(__fmul_rn(OUTER, gate + __fmul_rn(CUBIC, gate * gate * gate)));
    value = 0.5f * gate * (1 + t);
    slope = 0.5f * (1 + t) + 0.5f * gate * (1 - t * t) * OUTER * (1 + 3 * CUBIC * gate * gate);
  } else {
    const bool gate_is_free = ACTIVATION == SWIGLU || !(gate >= limit);
    if constexpr (ACTIVATION == CLAMPED_SWIGLU) {
      up_is_free = !(fabsf(up) >= limit);
      gate = gate_is_free ? gate : limit, up = (up_is_free ? up : copysignf(limit, up)) + 1;
    }
    const float z = ACTIVATION == SWIGLU ? gate : __fmul_rn(1.702f, gate), s = sigmoid(z);
    value = gate * s;
    slope = gate_is_free ? s + z * s * (1 - s) : 0.0f;
  }
  if constexpr (RESULTS == 2) results[0] = cotangent * up * slope;
  results[RESULTS - 1] = RESULTS == 1 ? value * up : up_is_free ? cotangent * value : 0.0f;
}

DEVICE Vector<X, 8> load_unit(const X* from, u64 unit) {
  if (is_aligned(from, 16)) return reinterpret_cast<const Vector<X, 8>*>(from)[unit];
  Vector<X, 8> values;
  UNROLL for (int i = 0; i < 8; ++i) values.at[i] = from[8 * unit + i];
  return values;
}

using Codes = Vector<u32, 2>;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const X* __restrict__ gate, const X* __restrict__ up,
#if RESULTS == 2
    const X* __restrict__ cotangent, Codes* __restrict__ gate_codes, u8* __restrict__ gate_scales,
#endif
    Codes* __restrict__ codes, u8* __restrict__ scales, int rows, int width, float limit) {
#if RESULTS == 1
  const X* cotangent = up;
  Codes* gate_codes = codes;
  u8* gate_scales = scales;
#endif
  const u64 units = u64(rows) * width / 8;
  const u64 first = u64(blockIdx.z * gridDim.y + blockIdx.y) * THREADS * STEPS + threadIdx.x;
  Vector<X, 8> inputs[STEPS][RESULTS + 1];
  UNROLL for (int i = 0; i < STEPS * (RESULTS + 1); ++i) {
    const int step = i % STEPS, operand = i / STEPS;
    const X* from = operand == 0 ? gate : operand == 1 ? up : cotangent;
    inputs[step][operand] = load_unit(from, math::min(first + step * THREADS, units - 1));
  }
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const auto& in = inputs[step];
    const u64 unit = first + step * THREADS;
    float values[8][RESULTS];
    UNROLL for (int i = 0; i < 8; ++i) evaluate(in[0].at[i], in[1].at[i], in[RESULTS].at[i], limit, values[i]);
    UNROLL for (int r = 0; r < RESULTS; ++r) {
      float largest = 0;
      UNROLL for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i][r] = X(values[i][r])));
      // The least power of two that brings the largest value within 448 = 1.75 x 2^8.
      const int exponent = math::max(int((__float_as_uint(warp_reduce<4>(largest, Max{})) + 0x1fffff) >> 23) - 8, 0);
      const float inverse = __uint_as_float((254 - exponent) << 23);
      Codes packed = {};
      UNROLL for (int i = 0; i < 8; i += 2) {
        packed.at[i / 4] |= to_e4m3(values[i][r] * inverse, values[i + 1][r] * inverse) << 8 * (i % 4);
      }
      if (unit < units) (r ? codes : gate_codes)[unit] = packed;
      if (unit < units && threadIdx.x % 4 == 0) (r ? scales : gate_scales)[unit / 4] = exponent;
    }
  }
}
