// Rotary positions for x [tokens, heads, WIDTH]. A block computes one token's angles once, for all its heads.
// Parameters: X; WIDTH; DIMS, how many are rotated; TRADITIONAL pairing; THREADS.
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const X* __restrict__ x, const float* __restrict__ periods, X* __restrict__ out, int length, int heads,
           int offset, float scale, float log2_base) {
  constexpr u32 HALF = DIMS / 2, PAIRS = WIDTH / 2;
  __shared__ Vector<float, 2> turns[HALF];
  for (u32 i = threadIdx.x; i < HALF; i += THREADS) {
    const float frequency = log2_base ? exp2f(-float(i) / HALF * log2_base) : 1.0f / periods[i];
    const float angle = scale * (offset + int(blockIdx.x % length)) * frequency;
    turns[i] = {cosf(angle), sinf(angle)};
  }
  __syncthreads();
  const u64 start = u64(blockIdx.x) * heads * WIDTH;
  x += start, out += start;
  _Pragma("unroll 8") for (u32 at = threadIdx.x; at < heads * PAIRS; at += THREADS) {
    const u32 i = at % PAIRS;
    const bool adjacent = TRADITIONAL || i >= HALF;
    const u32 first = adjacent ? 2 * at : 2 * at - i, second = first + (adjacent ? 1 : HALF);
    const float a = x[first], b = x[second];
    const auto turn = turns[math::min(i, HALF - 1)];
    out[first] = i < HALF ? a * turn.at[0] - b * turn.at[1] : a;
    out[second] = i < HALF ? a * turn.at[1] + b * turn.at[0] : b;
  }
}
