// Find where a count or a weight is reached among ordered keys, a byte at a time, with nothing sorted.
#include "reduce.cuh"

// It lies in shared memory. Lanes add into COPIES of it, which are in different banks.
template <u32 BLOCK, u32 COPIES> struct Histogram {
  static constexpr u32 BINS = 256;
  u32 copies[BINS][COPIES], totals[BINS], chosen_bin, before_chosen;

  DEVICE void clear() {
    for (u32 i = threadIdx.x; i < BINS * COPIES; i += BLOCK) copies[i / COPIES][i % COPIES] = 0;
    __syncthreads();
  }

  DEVICE void add(u32 key, int shift, u32 weight) { atomicAdd(&copies[key >> shift & 255][threadIdx.x % COPIES], weight); }

  // Return the first bin at which the sum reaches `wanted`, or else the last. Take what precedes it off `wanted`.
  // The copies are left empty.
  DEVICE u32 choose_bin(u32& wanted) {
    const u32 lane = threadIdx.x % 32;
    __syncthreads();
    for (u32 bin = threadIdx.x / COPIES; bin < BINS; bin += BLOCK / COPIES) {
      const u32 total = warp_reduce<COPIES>(copies[bin][lane % COPIES], Sum{});
      copies[bin][lane % COPIES] = 0;
      if (lane % COPIES == 0) totals[bin] = total;
    }
    __syncthreads();
    if (threadIdx.x < 32) {  // Each lane looks at a run of bins.
      constexpr u32 RUN = BINS / 32;
      u32 own = 0;
      for (u32 i = 0; i < RUN; ++i) own += totals[lane * RUN + i];
      u32 before = sum_of_earlier_lanes(own);
      if (before < wanted && (before + own >= wanted || lane == 31)) {
        u32 bin = lane * RUN;
        while (bin < BINS - 1 && before + totals[bin] < wanted) before += totals[bin++];
        chosen_bin = bin, before_chosen = before;
      }
    }
    __syncthreads();
    wanted -= before_chosen;
    return chosen_bin;
  }

  static DEVICE u32 sum_of_earlier_lanes(u32 own) {
    const u32 lane = threadIdx.x % 32;
    u32 sum = own;
    UNROLL for (u32 step = 1; step < 32; step *= 2) {
      const u32 earlier = __shfl_sync(ALL_LANES, sum, (lane - step) % 32);
      sum += lane >= step ? earlier : 0;
    }
    return sum - own;
  }
};
