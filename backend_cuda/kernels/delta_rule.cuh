// One token of the gated delta rule, for one row of the state. 16 lanes share a row of up to WIDTH keys.
#include "reduce.cuh"

template <int WIDTH> struct DeltaRow {
  static constexpr int LANES = 16, OWN = ceil_div(WIDTH, 4 * LANES) * 4, PADDED = OWN * LANES;
  float state[OWN];

  // The key behind state[i]. Lanes take four at a time, which are one vector in memory.
  static DEVICE int key(int i) { return i / 4 * 4 * LANES + threadIdx.x % LANES * 4 + i % 4; }

  // Update the row and return its output. q and k are zero past WIDTH.
  DEVICE float step(const float (&q)[OWN], const float (&k)[OWN], const float (&decay)[OWN], float v, float beta) {
    float recalled = 0, out = 0;
    UNROLL for (int i = 0; i < OWN; ++i) recalled = fmaf(state[i] *= decay[i], k[i], recalled);
    const float change = (v - warp_reduce<LANES>(recalled, Sum{})) * beta;
    UNROLL for (int i = 0; i < OWN; ++i) out = fmaf(state[i] = fmaf(k[i], change, state[i]), q[i], out);
    return warp_reduce<LANES>(out, Sum{});
  }
};
