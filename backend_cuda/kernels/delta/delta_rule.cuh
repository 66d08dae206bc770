// One token of the gated delta rule, for COUNT rows of the state. 16 lanes share each row of up to WIDTH keys.
#include "reduce.cuh"

template <int WIDTH, int COUNT> struct DeltaRows {
  static constexpr int LANES = 16, OWN = ceil_div(WIDTH, 4 * LANES) * 4, PADDED = OWN * LANES;
  float state[COUNT][OWN];

  // The key behind state[...][i]. Lanes take four at a time, which are one vector in memory.
  static DEVICE int key(int i) { return i / 4 * 4 * LANES + threadIdx.x % LANES * 4 + i % 4; }

  // Update the rows. Each row's output is the sum of `out` over its lanes. q and k are zero past WIDTH.
  DEVICE void step(const float (&q)[OWN], const float (&k)[OWN], const float (&decay)[OWN], const float (&v)[COUNT],
                   float beta, float* out) {
    float recalled[COUNT];
    UNROLL for (int r = 0; r < COUNT; ++r) {
      float halves[2] = {};
      UNROLL for (int i = 0; i < OWN; ++i) halves[i % 2] = fmaf(state[r][i] *= decay[i], k[i], halves[i % 2]);
      recalled[r] = halves[0] + halves[1];
    }
    // Shuffles issue in order, so the rows take turns: the next token waits for this sum.
    UNROLL for (int step = LANES / 2; step; step /= 2) {
      UNROLL for (int r = 0; r < COUNT; ++r) recalled[r] += __shfl_xor_sync(ALL_LANES, recalled[r], step);
    }
    UNROLL for (int r = 0; r < COUNT; ++r) {
      const float change = (v[r] - recalled[r]) * beta;
      out[r] = 0;
      UNROLL for (int i = 0; i < OWN; ++i) out[r] = fmaf(state[r][i] = fmaf(k[i], change, state[r][i]), q[i], out[r]);
    }
  }
};
